"""A small corpus of made-up sounds in DESED's layout, with a clean domain and a reverberant, noisy one."""

import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import signal

from sedfbda.datasets.soundscapes import Mixing, Soundbank, write_wav
from sedfbda.events import EventsByClip
from sedfbda.files import PathLike, write_text
from sedfbda.formats.desed_layout import DESED_LAYOUTS
from sedfbda.formats.event_tables import desed_table
from sedfbda.formats.table_text import format_table

RATE = 16_000
CLIPS = {"synthetic": 240, "weak": 120, "unlabeled": 240, "validation": 100, "test": 100}
LENGTHS = {"Beep": (0.4, 1.0), "Chirp": (0.4, 0.9), "Rattle": (0.5, 1.4), "Hum": (3.0, 6.0), "Hiss": (3.0, 6.0)}
WHISTLE_HERTZ = {"Bass": 500, "Tenor": 850, "Alto": 1450, "Soprano": 2450}
ACCENT = (1.15, 1.4)  # on the pitch of a target sound. From 1.3, it lies nearer to the next class than to its own


class Sounds(NamedTuple):
    """Classes, and a function that makes one of their sounds from its label, with or without an accent."""

    labels: Collection[str]
    make: Callable[[str, bool, np.random.Generator], np.ndarray]


def _whistle(label: str, has_accent: bool, random: np.random.Generator) -> np.ndarray:
    time = np.arange(random.uniform(0.4, 0.8) * RATE) / RATE
    hertz = WHISTLE_HERTZ[label] * random.uniform(0.97, 1.03) * (random.uniform(*ACCENT) if has_accent else 1)
    warble = 1 + 0.04 * np.sin(2 * np.pi * random.uniform(5, 9) * time)
    return np.sin(2 * np.pi * hertz * warble.cumsum() / RATE)


def _household_sound(label: str, has_accent: bool, random: np.random.Generator) -> np.ndarray:
    time, pitch = np.arange(random.uniform(*LENGTHS[label]) * RATE) / RATE, random.uniform(0.8, 1.25)
    noise = random.standard_normal(len(time))
    if label == "Beep":
        return np.sin(2 * np.pi * 1200 * pitch * time)
    if label == "Chirp":
        return signal.chirp(time, 1800 * pitch, time[-1], 3600 * pitch)
    if label == "Hum":
        return signal.sawtooth(2 * np.pi * 110 * pitch * time)
    band = (500, 1500) if label == "Rattle" else (3500, 6000)
    noise = signal.sosfilt(signal.butter(4, np.multiply(band, pitch), "bandpass", fs=RATE, output="sos"), noise)
    return noise * (1.2 + signal.square(2 * np.pi * 9 * time)) if label == "Rattle" else noise


HOUSEHOLD = Sounds(LENGTHS, _household_sound)  # unlike each other, and the same in both domains
WHISTLES = Sounds(WHISTLE_HERTZ, _whistle)  # told apart only by pitch


def _in_a_room(samples: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """An echo, a dull microphone and a rumble."""
    time = np.arange(RATE // 4) / RATE
    response = np.r_[1, 0.04 * random.standard_normal(len(time)) * np.exp(-time / random.uniform(0.02, 0.06))]
    heard = signal.oaconvolve(samples, response)[: len(samples)]
    heard = signal.sosfilt(signal.butter(1, random.uniform(1500, 5000), fs=RATE, output="sos"), heard)
    rumble = signal.lfilter([1], [1, -0.95], random.standard_normal(len(samples)))
    heard = heard / heard.std() + random.uniform(0.1, 0.4) * rumble / rumble.std()
    return heard * random.uniform(0.1, 0.9) / np.abs(heard).max()


def write_demo_corpus(
    root: PathLike, clips: dict[str, int] = CLIPS, seconds: float = 10.0, sounds: Sounds = HOUSEHOLD
) -> None:
    """Each split has sounds of its own. The last split's table is written last, and marks the corpus complete."""
    for number, (split, count) in enumerate(clips.items()):
        random, events = np.random.default_rng(number), EventsByClip()
        _, audio, table = DESED_LAYOUTS[split][-1 if split == "validation" else 0]
        with tempfile.TemporaryDirectory() as folder:
            for label in sounds.labels:
                for take in range(12):
                    sound = sounds.make(label, split != "synthetic", random)
                    write_wav(Path(folder, label, f"{take}.wav"), 0.9 * sound / np.abs(sound).max(), RATE)
            bank = Soundbank(folder, Mixing(seconds, RATE, max_events=4, snr=(8, 24)))
            for name in (f"{split}_{clip:04d}.wav" for clip in range(count)):
                samples, events[name] = bank.mix(random)
                write_wav(
                    Path(root, "audio", audio, name),
                    samples if split == "synthetic" else _in_a_room(samples, random),
                    RATE,
                )
        write_text(Path(root, "metadata", table), _table(split, events))


def _table(split: str, events: EventsByClip) -> str:
    if split == "unlabeled":
        return format_table([["filename"], *([name] for name in events)])
    if split == "weak":
        tags = [[name, ",".join(sorted({event.label for event in found}))] for name, found in events.items()]
        return format_table([["filename", "event_labels"], *tags])
    return desed_table(events, confidence=False)
