"""Render VoiceShift, a DESED-shaped benchmark: synthesised words as the source, recorded ones as the target.

    python -m benchmarks.voiceshift VOICES OUT

VOICES is a folder from `benchmarks.cut_voices`. The builder is fixed, so that no recipe is tuned by changing the test.
The same seed gives the same corpus.
"""

from __future__ import annotations

import argparse
import csv
from functools import cache
from pathlib import Path

import numpy as np
import soundfile as sf
from scipy import signal

RATE = 16_000
CLIP = 10 * RATE
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
# name: (audio folder, label file, pool, takes, clips)
SPLITS = {
    "synthetic": ("train/synthetic20/soundscapes", "train/synthetic20/soundscapes.tsv", "source", range(3), 600),
    "weak": ("train/weak", "train/weak.tsv", "target", range(15), 200),
    "unlabeled": ("train/unlabel_in_domain", "train/unlabel_in_domain.tsv", "target", range(15), 600),
    "validation": ("validation", "validation/validation.tsv", "target", range(15, 25), 200),
    "eval": ("eval/public", "eval/public.tsv", "test", range(25), 200),
}
Event = tuple[float, float, str]


@cache
def voices(folder: Path, pool: str, takes: range) -> list[dict[str, list[np.ndarray]]]:
    """Each voice's takes, by word, at 8 kHz."""
    with (folder / "takes.tsv").open() as table:
        rows = [
            row for row in csv.DictReader(table, delimiter="\t") if row["pool"] == pool and int(row["take"]) in takes
        ]
    audio = {voice: sf.read(folder / f"{voice}.flac")[0] for voice in sorted({row["voice"] for row in rows})}
    found: dict[str, dict[str, list[np.ndarray]]] = {voice: {word: [] for word in WORDS} for voice in audio}
    for row in rows:
        found[row["voice"]][row["word"]].append(audio[row["voice"]][int(row["first"]) : int(row["last"])])
    return list(found.values())


def noise(rng: np.random.Generator) -> np.ndarray:
    """Steady noise, from nearly white to brown."""
    slope = np.maximum(np.fft.rfftfreq(CLIP, 1 / RATE), 100) ** -rng.uniform(0.2, 1)
    return np.fft.irfft(np.fft.rfft(rng.standard_normal(CLIP)) * slope)


def pick(items: list, rng: np.random.Generator):
    return items[rng.integers(len(items))]


def at_level(audio: np.ndarray, db: float) -> np.ndarray:
    return audio * 10 ** (db / 20) / np.sqrt(np.mean(audio**2))


def render(folder: Path, split: str, prior: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, list[Event]]:
    """One voice says a few of the words, over quiet noise. Every split is mixed the same way."""
    voice, track = pick(voices(folder, *SPLITS[split][2:4]), rng), at_level(noise(rng), 0)
    words = [str(word) for word in rng.choice(WORDS, rng.integers(2, 5), replace=False, p=prior / prior.sum())]
    events, start, snr = [], int(rng.uniform(0, 1.5) * RATE), rng.uniform(10, 26)
    while True:
        word = pick(words, rng)
        sound = signal.resample_poly(pick(voice[word], rng), 40, int(rng.integers(19, 22)))
        if start + len(sound) > CLIP:
            return 10 ** (rng.uniform(-18, -1) / 20) * track / np.abs(track).max(), events
        track[start : start + len(sound)] += at_level(sound, snr + rng.uniform(-3, 3))
        events.append((start / RATE, (start + len(sound)) / RATE, word))
        start += len(sound) + int(rng.uniform(0.4, 1.6) * RATE)


def label_rows(split: str, name: str, events: list[Event]) -> list[str]:
    if split == "unlabeled":
        return [name]
    if split == "weak":
        return [f"{name}\t{','.join(sorted({word for *_, word in events}))}"]
    return [f"{name}\t{onset:.3f}\t{offset:.3f}\t{word}" for onset, offset, word in events]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("voices", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tags", action="store_true", help="add real clips with tags; by default no real label trains")
    parser.add_argument(
        "--skew", type=float, default=1, help="how much commoner the commonest real word is than the rarest"
    )
    args = parser.parse_args()
    skewed = np.random.default_rng(args.seed).permutation(np.geomspace(1, args.skew, len(WORDS)))
    headers = {"unlabeled": "filename", "weak": "filename\tevent_labels"}
    for index, (split, (folder, table, pool, _, clips)) in enumerate(SPLITS.items()):
        if split == "weak" and not args.tags:
            continue
        audio, labels = args.out / "audio" / folder, args.out / "metadata" / table
        audio.mkdir(parents=True, exist_ok=True)
        labels.parent.mkdir(parents=True, exist_ok=True)
        rows = [headers.get(split, "filename\tonset\toffset\tevent_label")]
        for number in range(clips):
            prior = np.ones(len(WORDS)) if pool == "source" else skewed
            track, events = render(args.voices, split, prior, np.random.default_rng([args.seed, index, number]))
            sf.write(audio / f"{split}_{number:05d}.wav", track, RATE, subtype="PCM_16")
            rows += label_rows(split, f"{split}_{number:05d}.wav", events)
        labels.write_text("\n".join(rows) + "\n")
        print(f"{split}: {clips} clips")


if __name__ == "__main__":
    main()
