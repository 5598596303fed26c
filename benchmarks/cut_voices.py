"""Cut VoiceShift's voices: one FLAC for each, and takes.tsv with each word's place in it.

    python -m benchmarks.cut_voices RECORDINGS VOICES

RECORDINGS is that folder of the Free Spoken Digit Dataset. espeak-ng must be installed.
"""

import argparse
import io
import subprocess
from pathlib import Path

import numpy as np
import soundfile as sf
import soxr

from benchmarks.voiceshift import WORDS

RATE, HOP, TAKES = 8_000, 80, 25
POOLS = {
    "george": "target",
    "jackson": "target",
    "nicolas": "target",
    "theo": "target",
    "lucas": "test",
    "yweweler": "test",
}
ACCENTS = ["en-us", "en-gb", "en-gb-scotland", "en-gb-x-rp", "en-029", "en-us-nyc", "en-gb-x-gbclan"]
VARIANTS = [
    "m1",
    "m2",
    "m3",
    "m4",
    "m5",
    "m6",
    "m7",
    "m8",
    "f1",
    "f2",
    "f3",
    "f4",
    "klatt",
    "klatt2",
    "klatt3",
    "klatt4",
    "adam",
    "david",
    "edward",
    "john",
    "max",
    "paul",
    "travis",
    "victor",
]


def trimmed(audio):
    """The word: the stretch within 30 dB of the loudest 10 ms, across gaps of up to 150 ms."""
    power = (audio[: len(audio) // HOP * HOP].reshape(-1, HOP) ** 2).mean(1)
    loud = np.flatnonzero(power > power.max() / 1000)
    loud = next(run for run in np.split(loud, np.flatnonzero(np.diff(loud) > 15) + 1) if power.argmax() in run)
    word = audio[loud[0] * HOP : (loud[-1] + 1) * HOP]
    return 0.25 * word / np.abs(word).max()


def spoken(word, variant, rng):
    voice = f"{rng.choice(ACCENTS)}+{variant}"
    command = [
        "espeak-ng",
        "--stdout",
        "-v",
        voice,
        "-s",
        str(rng.integers(130, 220)),
        "-p",
        str(rng.integers(25, 70)),
        word,
    ]
    audio, rate = sf.read(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
    return soxr.resample(audio, rate, RATE)


def takes_of(voice, recordings, rng):
    """Each word, the take's number and its samples."""
    for digit, word in enumerate(WORDS):
        for take in range(TAKES if voice in POOLS else 3):
            if voice in POOLS:
                audio, _ = sf.read(recordings / f"{digit}_{voice}_{take}.wav")
            else:
                audio = spoken(word, voice, rng)
            sound = trimmed(audio - audio.mean())
            if len(sound) <= 0.9 * RATE:  # in a longer one, noise hides where the word ends
                yield word, take, sound


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("voices", type=Path)
    options = parser.parse_args()
    options.voices.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(0), ["voice\tpool\tword\ttake\tfirst\tlast"]
    for voice in [*POOLS, *VARIANTS]:
        name, pieces, first = voice if voice in POOLS else f"espeak-{voice}", [], 0
        for word, take, sound in takes_of(voice, options.recordings, rng):
            pieces.append(sound)
            rows.append(f"{name}\t{POOLS.get(voice, 'source')}\t{word}\t{take}\t{first}\t{first + len(sound)}")
            first += len(sound)
        sf.write(options.voices / f"{name}.flac", np.concatenate(pieces), RATE, subtype="PCM_16")
    (options.voices / "takes.tsv").write_text("\n".join(rows) + "\n")


if __name__ == "__main__":
    main()
