"""The small and the large inputs of `benchmarks.waits`. Each is generated at its first use."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import soundfile

from benchmarks import made_up
from sedfbda.data.demo_corpus import write_demo_corpus

SAMPLE_RATE = 44_100
SPLIT_CLIP_COUNTS = {"synthetic": 16, "weak": 8, "unlabeled": 20, "validation": 8, "test": 8}


class Size(NamedTuple):
    corpus_scale: int
    recording_seconds: int
    stream_seconds: int
    score_table_count: int
    soundscape_count: int


SIZES = {"small": Size(1, 10, 10, 30, 10), "large": Size(10, 600, 30, 1000, 500)}


class Workload:
    """The inputs of one size. Those that `directory` already has are reused."""

    def __init__(self, name, directory):
        self.name, self.size, self.directory = name, SIZES[name], directory
        self.cache_directory = directory / "cache"

    def _generate(self, name, write):
        """Return the path `name`, after calling `write` with it unless an earlier call completed."""
        path, marker = self.directory / name, self.directory / f"{name}.done"
        if not marker.exists():
            self.directory.mkdir(parents=True, exist_ok=True)
            write(path)
            marker.touch()
        return path

    @cached_property
    def corpus(self):
        clip_counts = {split: count * self.size.corpus_scale for split, count in SPLIT_CLIP_COUNTS.items()}
        return self._generate("corpus", lambda path: write_demo_corpus(path, clip_counts))

    @cached_property
    def recording(self):
        return self._generate("recording.flac", lambda path: write_tones(path, self.size.recording_seconds))

    @cached_property
    def stream_recording(self):
        return self._generate("stream.flac", lambda path: write_tones(path, self.size.stream_seconds))

    @cached_property
    def two_hour_recording(self):
        return self._generate("two_hours.wav", lambda path: made_up.noise_file(path, 2 * 3600))

    @cached_property
    def soundbank(self):
        return self._generate("soundbank", write_soundbank)

    @cached_property
    def scores(self):
        return self._system_directory / "scores"

    @cached_property
    def reference(self):
        return self._system_directory / "truth.tsv"

    @property
    def _system_directory(self):
        table_count = self.size.score_table_count
        return self._generate("system", lambda path: made_up.write_system(path, *made_up.system(table_count)))


def write_tones(path, seconds, seed=0):
    """Write stereo noise with a tone of random pitch in about every third second."""
    random, times = np.random.default_rng(seed), np.arange(SAMPLE_RATE) / SAMPLE_RATE
    path.parent.mkdir(parents=True, exist_ok=True)
    with soundfile.SoundFile(path, "w", SAMPLE_RATE, channels=2) as file:
        for _ in range(seconds):
            tone = 0.2 * (random.random() < 1 / 3) * np.sin(2 * np.pi * random.uniform(300, 6000) * times)
            file.write(tone[:, None] + 0.02 * random.standard_normal((SAMPLE_RATE, 2)))


def write_soundbank(directory):
    for index in range(20):
        write_tones(directory / f"events/class{index % 5}/{index}.flac", seconds=1 + index % 3, seed=index)
    write_tones(directory / "backgrounds/0.flac", seconds=30)
