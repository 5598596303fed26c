"""Threshold and median filter."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sedfbda.compiled import compiled
from sedfbda.decoding.method import Method
from sedfbda.decoding.tracks import Intervals, Track


@dataclass(frozen=True)
class Median(Method):
    """A median over `length` seconds, rounded to an odd number of frames. The default is the paper's."""

    name = "median"
    length: float = 0.45

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.length <= 600:
            raise ValueError("length must be from 0 to 600 seconds")

    @classmethod
    def grid(cls, frame_seconds: float) -> list[list[Self]]:
        return [[cls(length=round(frames * frame_seconds, 6)) for frames in (1, 3, 5, 7, 11, 15, 21, 31, 43, 61)]]

    def smooth(self, track: Track) -> Track:
        half_length = int(self.length / track.frame_seconds / 2)
        return track.with_values(_filter_clips(track.values, track.bounds, half_length)) if half_length else track

    def detect(self, track: Track) -> Intervals:
        # A median commutes with a threshold, and decisions are filtered faster than scores, since few of them change.
        decisions = track.with_values((track.values > self.threshold).astype(float))
        return self.smooth(decisions).above(0.5)


@compiled
def _filter_clips(values: np.ndarray, bounds: np.ndarray, half_length: int) -> np.ndarray:
    """The running median of 2 * `half_length` + 1 frames within each clip, which is mirrored at its ends."""
    medians, window = np.empty_like(values), np.empty(2 * half_length + 1)
    for clip in range(len(bounds) - 1):
        scores = values[bounds[clip] : bounds[clip + 1]]
        for index in range(len(window)):
            window[index] = _get_mirrored(scores, index - half_length)
        window.sort()
        for frame in range(len(scores)):
            medians[bounds[clip] + frame] = window[half_length]
            leaving = _get_mirrored(scores, frame - half_length)
            entering = _get_mirrored(scores, frame + half_length + 1)
            if leaving != entering:
                _replace_sorted(window, leaving, entering)
    return medians


@compiled
def _get_mirrored(values: np.ndarray, index: int) -> float:
    if 0 <= index < len(values):
        return values[index]
    index %= 2 * len(values)
    return values[min(index, 2 * len(values) - 1 - index)]


@compiled
def _replace_sorted(window: np.ndarray, leaving: float, entering: float) -> None:
    """Replace one element of the sorted `window`, and keep it sorted."""
    index = min(int(np.searchsorted(window, leaving)), len(window) - 1)
    while index > 0 and window[index - 1] > entering:
        window[index] = window[index - 1]
        index -= 1
    while index + 1 < len(window) and window[index + 1] < entering:
        window[index] = window[index + 1]
        index += 1
    window[index] = entering
