"""Render HomeShift, a DESED-shaped benchmark, from a soundbank.

    python -m benchmarks.homeshift SOUNDBANK OUT --scale 0.25

The soundbank has the pools source/, target/ and test/. Each has events/<class>/ and backgrounds/, and the last two
also distractors/ and rooms/, all at 16 kHz. Pieces of one recording are named <recording>-<number>.

The builder is fixed, so that no recipe is tuned by changing the test.
The same seed gives the same corpus at any --jobs.
"""

from __future__ import annotations

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import soundfile as sf
from scipy import signal

RATE = 16_000
CLIP = 10 * RATE
FOREGROUND = ["Speech", "Dog", "Dishes", "Baby_cry", "Sneeze"]
BACKGROUND = ["Blender", "Frying", "Running_water", "Microwave", "Chainsaw"]
# name: (audio folder, label file, soundbank pool, clips at scale 1)
SPLITS = {
    "synthetic": ("train/synthetic20/soundscapes", "train/synthetic20/soundscapes.tsv", "source", 2584),
    "weak": ("train/weak", "train/weak.tsv", "target", 1578),
    "unlabeled": ("train/unlabel_in_domain", "train/unlabel_in_domain.tsv", "target", 14412),
    "validation": ("validation", "validation/validation.tsv", "target", 1168),
    "eval": ("eval/public", "eval/public.tsv", "test", 692),
}
Event = tuple[float, float, str]


@cache
def recordings(pool: Path, folder: str) -> list[list[np.ndarray]]:
    """The folder's audio, one list of pieces for each source recording."""
    by_source: dict[str, list[np.ndarray]] = {}
    for path in sorted((pool / folder).iterdir()):
        source = path.stem if folder == "rooms" else path.stem.rsplit("-", 1)[0]
        by_source.setdefault(source, []).append(sf.read(path, dtype="float32")[0])
    return list(by_source.values())


def pick(items: list, rng: np.random.Generator):
    return items[rng.integers(len(items))]


def at_level(audio: np.ndarray, db: float) -> np.ndarray:
    return audio * 10 ** (db / 20) / (np.sqrt(np.mean(audio**2)) + 1e-9)


def vary_speed(audio: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return signal.resample_poly(audio, 20, int(rng.integers(18, 23)))


def sustain(pieces: list[np.ndarray], length: int, rng: np.random.Generator) -> np.ndarray:
    """Cross-fade random excerpts of one recording until they last `length` samples."""
    fade = RATE // 5
    ramp = np.sqrt(np.linspace(0, 1, fade))
    out = np.zeros(fade)
    while len(out) < length + 2 * fade:
        piece = at_level(pick(pieces, rng)[rng.integers(RATE) :], 0)
        out = np.r_[out[:-fade], out[-fade:] * ramp[::-1] + piece[:fade] * ramp, piece[fade:]]
    return out[fade : fade + length]


def add(track: np.ndarray, sound: np.ndarray, start: int) -> int:
    """Mix `sound` in at `start`, with 5 ms fades, and return where it ends."""
    sound = sound[: CLIP - start]
    fades = np.minimum(1, np.minimum(np.arange(len(sound)), np.arange(len(sound))[::-1]) / 80)
    track[start : start + len(sound)] += sound * fades
    return start + len(sound)


def add_class(track: np.ndarray, pool: Path, label: str, snr: float, rng: np.random.Generator) -> list[Event]:
    """One long event of a background class, or a bout of short ones of a foreground class."""
    pieces = pick(recordings(pool, f"events/{label}"), rng)
    if label in BACKGROUND:
        length = min(CLIP, int(rng.uniform(2, 13) * RATE))
        start = int(rng.integers(CLIP - length + 1))
        sound = vary_speed(sustain(pieces, int(length * 1.15), rng), rng)[:length]
        return [(start / RATE, add(track, at_level(sound, snr), start) / RATE, label)]
    events, start = [], int(rng.uniform(0, 6) * RATE)
    for _ in range(rng.integers(1, 6)):
        if start > CLIP - RATE // 2:
            break
        stop = add(track, at_level(vary_speed(pick(pieces, rng), rng), snr + rng.uniform(-3, 3)), start)
        events.append((start / RATE, stop / RATE, label))
        start = stop + int(rng.uniform(0.4, 2.0) * RATE)
    return events


def through_device(audio: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A consumer microphone: band limits, an uneven response and soft clipping."""
    knots = [0, 250, 500, 1000, 2000, 4000, RATE / 2]
    colour = signal.firwin2(129, knots, 10 ** (rng.uniform(-6, 6, len(knots)) / 20), fs=RATE)
    band = signal.butter(2, [rng.uniform(60, 300), rng.uniform(3500, 7500)], "bandpass", fs=RATE, output="sos")
    audio = signal.sosfilt(band, signal.oaconvolve(audio, colour, "same"))
    return np.tanh(rng.uniform(0.3, 2.0) * audio / np.abs(audio).max())


def render(bank: Path, split: str, number: int, seed: int) -> tuple[np.ndarray, list[Event]]:
    """One clip. The source pool is mixed dry; the others pass through a room and a device."""
    rng = np.random.default_rng([seed, list(SPLITS).index(split), number])
    pool = bank / SPLITS[split][2]
    dry = pool.name == "source"
    prior = np.array([1.0 if dry else 3.0] + [1.0] * 9)
    count = rng.choice(4, p=[0, 0.45, 0.4, 0.15] if dry or split == "weak" else [0.02, 0.55, 0.35, 0.08])
    labels = [str(label) for label in rng.choice(FOREGROUND + BACKGROUND, count, replace=False, p=prior / prior.sum())]
    track, events = np.zeros(CLIP), []
    base = rng.uniform(10, 26) if dry else rng.uniform(6, 22)
    for label in labels:
        events += add_class(track, pool, label, base + rng.uniform(-4, 4) - 3 * (label in BACKGROUND), rng)
    if not dry:
        for _ in range(rng.integers(3)):
            sound = pick(pick(recordings(pool, "distractors"), rng), rng)
            add(track, at_level(sound, base - rng.uniform(3, 12)), int(rng.integers(CLIP - RATE)))
        room = pick(recordings(pool, "rooms"), rng)[0]
        wet = signal.oaconvolve(track, room / np.linalg.norm(room))[:CLIP]
        track += rng.uniform(0.3, 0.9) * (wet - track)
    track += sustain(pick(recordings(pool, "backgrounds"), rng), CLIP, rng)
    if not dry:
        track = through_device(track, rng)
    peak = 10 ** (rng.uniform(-12 if dry else -24, -1) / 20)
    return (peak * track / np.abs(track).max()).astype("float32"), sorted(events)


def write_clip(job: tuple[Path, Path, str, int, int]) -> list[Event]:
    path, bank, split, number, seed = job
    audio, events = render(bank, split, number, seed)
    sf.write(path, audio, RATE, subtype="PCM_16")
    return events


def label_rows(split: str, name: str, events: list[Event]) -> list[str]:
    if split == "unlabeled":
        return [name]
    if split == "weak":
        return [f"{name}\t{','.join(sorted({label for *_, label in events}))}"]
    return [f"{name}\t{on:.3f}\t{off:.3f}\t{label}" for on, off, label in events] or [f"{name}\t\t\t"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("soundbank", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--scale", type=float, default=1.0, help="share of DESED's clip counts (1 is 6.5 GB)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=list(SPLITS))
    args = parser.parse_args()
    headers = {"unlabeled": "filename", "weak": "filename\tevent_labels"}
    with ProcessPoolExecutor(args.jobs) as workers:
        for split in args.splits:
            folder, table, _, clips = SPLITS[split]
            audio, labels = args.out / "audio" / folder, args.out / "metadata" / table
            audio.mkdir(parents=True, exist_ok=True)
            labels.parent.mkdir(parents=True, exist_ok=True)
            count = max(1, round(clips * args.scale))
            jobs = [(audio / f"{split}_{n:05d}.wav", args.soundbank, split, n, args.seed) for n in range(count)]
            rows = [headers.get(split, "filename\tonset\toffset\tevent_label")]
            for job, events in zip(jobs, workers.map(write_clip, jobs, chunksize=16), strict=True):
                rows += label_rows(split, job[0].name, events)
            labels.write_text("\n".join(rows) + "\n")
            print(f"{split}: {count} clips")


if __name__ == "__main__":
    main()
