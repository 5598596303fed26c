"""Sound event bounding boxes by change detection (Ebbers et al., Interspeech 2024)."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from sedfbda.compiled import compiled
from sedfbda.decoding.background import BACKGROUND_RATIO, MAX_BACKGROUND_FRACTION
from sedfbda.decoding.method import Method
from sedfbda.decoding.tracks import Intervals, Track


@dataclass(frozen=True)
class Boxes(Method):
    """Boxes whose edges are where the scores change most over `length` seconds.

    A gap is closed when the higher of its neighbours' peaks exceeds its lowest score by less than
    `merge_difference` and by a factor of less than `merge_ratio`. None lifts that condition.
    An event that contains a low gap is at most `background_fraction` background.
    """

    name = "sebb"
    length: float = 0.48
    merge_difference: float | None = None
    merge_ratio: float | None = 2.0
    background_fraction: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.length <= 600 or min(self.merge_difference or 0, self.merge_ratio or 0) < 0:
            raise ValueError("length must be above 0 and at most 600 seconds, and the merge limits not negative")
        if not 0 <= self.background_fraction <= MAX_BACKGROUND_FRACTION:
            raise ValueError(
                f"`background_fraction` must be in [0, {MAX_BACKGROUND_FRACTION}], got {self.background_fraction}"
            )

    @classmethod
    def grid(cls, frame_seconds: float) -> list[list[Self]]:
        # With labels to choose the merge limits, the default fraction would only split correct events.
        rows, fraction = [], MAX_BACKGROUND_FRACTION
        for frames in (2, 5, 7.5, 10, 16):  # at 64 ms a frame, the middle three are the published lengths
            length = round(frames * frame_seconds, 6)
            rows.append(
                [cls(0.5, length, difference, None, fraction) for difference in (0.15, 0.2, 0.3, 0.45, 0.6, 0.8)]
            )
            rows.append([cls(0.5, length, None, ratio, fraction) for ratio in (1.5, 2.0, 3.0, 5.0, 10.0, 20.0)])
        return rows

    def smooth(self, track: Track) -> Track:
        boxes, peaks, gap_floors = _tentative_boxes(track, self.length)
        peak, floor = np.maximum(peaks[:-1], peaks[1:]) + 0.001, gap_floors[:-1] + 0.001
        closed = np.ones(len(peak), bool)
        if self.merge_difference is not None:
            closed &= peak - floor < self.merge_difference
        if self.merge_ratio is not None:
            closed &= peak / floor < self.merge_ratio
        is_first = np.r_[True, ~closed, True][: len(peaks) + 1]
        is_first[boxes.bounds] = True
        confidences = _compute_confidences(track, boxes, gap_floors, is_first, self.background_fraction)
        return _build_staircase(track, boxes, confidences)


def _compute_confidences(
    track: Track, boxes: Intervals, gap_floors: np.ndarray, is_first: np.ndarray, background_fraction: float
) -> np.ndarray:
    """Return the confidence of each unmerged box and of the gap after it, (boxes, 2).

    `is_first` (boxes + 1,) marks the first box of each merged box. The merge rule compares a gap with its two
    neighbours only, so on a ramp every gap passes and an event merges with the background. Such a box keeps a
    confidence that its background supports, and is split at its low gaps into boxes with their own confidences.
    """
    confidences, is_first = np.zeros((len(gap_floors), 2)), is_first.copy()
    while len(gap_floors):
        edges = np.flatnonzero(is_first)
        merged = Intervals(boxes.onsets[edges[:-1]], boxes.offsets[edges[1:] - 1], np.searchsorted(edges, boxes.bounds))
        box_counts, is_closed = np.diff(edges), ~is_first[1:]
        minima, means, _ = track.summarise(merged)
        is_low_gap = is_closed & (gap_floors < BACKGROUND_RATIO * np.repeat(means, box_counts))
        has_low_gap = np.logical_or.reduceat(is_low_gap, edges[:-1])
        quantiles = np.where(has_low_gap, background_fraction, MAX_BACKGROUND_FRACTION)
        # Quantile 0 needs no sort, and serves where no score is low enough to limit the confidence.
        limits = track.compute_quantiles(merged, quantiles * (minima < BACKGROUND_RATIO * means)) / BACKGROUND_RATIO
        limited = np.repeat(np.minimum(means, limits), box_counts)
        confidences = np.maximum(confidences, np.stack([limited, limited * is_closed], 1))
        is_split = is_low_gap & np.repeat(limits < means, box_counts)
        if not is_split.any():
            break
        is_first[1:] |= is_split
    return confidences


@lru_cache(maxsize=4)  # each of tuning's threads tries many merge rules on the same boxes
def _tentative_boxes(track: Track, length: float) -> tuple[Intervals, np.ndarray, np.ndarray]:
    """The boxes before merging, the highest score in each, and the lowest score in the gap after each."""
    boxes = Intervals(*_change_points(track.values, track.onsets, track.offsets, track.bounds, length / 2))
    gaps = Intervals(boxes.offsets, np.roll(boxes.onsets, -1), boxes.bounds)
    return boxes, track.summarise(boxes)[2], track.summarise(gaps)[0]


@compiled
def _change_points(
    values: np.ndarray, onsets: np.ndarray, offsets: np.ndarray, bounds: np.ndarray, half: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Alternate maxima and minima of d(t), the mean score over the next `half` seconds minus that over the last.

    d is piecewise linear. Its slope turns where t + half, t or t - half passes a frame's edge, so three
    cursors walk the edges together. The onset is the last point of a flat top, the offset the first of a flat bottom.
    """
    found = np.empty((2, 2 * len(values) + 2 * len(bounds)))
    found_bounds, count = np.zeros_like(bounds), 0
    shifts = (-half, 0.0, half)
    for clip in range(len(bounds) - 1):
        first, last = bounds[clip], bounds[clip + 1]
        begin, end = onsets[first], offsets[last - 1]
        cursors, levels = np.full(3, first), np.zeros(3)
        now, change, extreme, extreme_at, rising = begin - half, 0.0, 0.0, begin, True
        while cursors[2] <= last:
            which, soonest = 0, np.inf
            for k in range(3):
                if cursors[k] <= last:
                    at = (onsets[cursors[k]] if cursors[k] < last else end) + shifts[k]
                    if at < soonest:
                        which, soonest = k, at
            change += (levels[0] - 2 * levels[1] + levels[2]) * (soonest - now) / half
            now = soonest
            levels[which] = values[cursors[which]] if cursors[which] < last else 0.0
            cursors[which] += 1
            moved = change - extreme if rising else extreme - change
            if moved > (-1e-9 if rising else 1e-9):
                extreme, extreme_at = change, round(min(max(now, begin), end), 6)
            elif moved < -1e-9:
                found[0 if rising else 1, count] = extreme_at
                if not rising and found[1, count] > found[0, count]:
                    count += 1
                extreme, extreme_at, rising = change, round(min(max(now, begin), end), 6), not rising
        if not rising and found[0, count] < end:
            found[1, count] = end
            count += 1
        found_bounds[clip + 1] = count
    return found[0, :count].copy(), found[1, :count].copy(), found_bounds


def _build_staircase(track: Track, boxes: Intervals, confidences: np.ndarray) -> Track:
    """Return a track with the `confidences` (boxes, 2) of each box and the gap after it, and zero elsewhere."""
    clips = np.arange(len(boxes.bounds))
    bounds = 2 * boxes.bounds + clips
    indices = 2 * np.arange(len(confidences)) + np.repeat(clips[:-1], np.diff(boxes.bounds)) + 1
    values, onsets, offsets = np.zeros((3, bounds[-1]))
    values[indices], values[indices + 1] = confidences.T
    onsets[indices], onsets[indices + 1] = boxes.onsets, boxes.offsets
    onsets[bounds[:-1]] = track.onsets[track.bounds[:-1]]
    offsets[:-1] = onsets[1:]
    offsets[bounds[1:] - 1] = track.offsets[track.bounds[1:] - 1]
    kept = np.flatnonzero(offsets > onsets)
    return Track(values[kept], onsets[kept], offsets[kept], np.searchsorted(kept, bounds))
