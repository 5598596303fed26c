"""One class's scores or events over many clips, in flat arrays that compiled loops can walk.

In both, clip k owns the entries from `bounds[k]` up to `bounds[k + 1]`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sedfbda.compiled import compiled
from sedfbda.events import Event, FrameScores


class Intervals(NamedTuple):
    """Events, in order and apart from each other within each clip."""

    onsets: np.ndarray
    offsets: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, clips: Sequence[Sequence[Event]]) -> Intervals:
        onsets, offsets = np.array([event[:2] for events in clips for event in events], float).reshape(-1, 2).T.copy()
        return cls(onsets, offsets, np.cumsum([0, *map(len, clips)]))

    @classmethod
    def each_of(cls, clips: Sequence[Sequence[Event]], labels: Sequence[str]) -> list[Intervals]:
        """Each label's events in the clips."""
        owners, events = defaultdict(list), defaultdict(list)
        for number, clip in enumerate(clips):
            for event in clip:
                owners[event.label].append(number)
                events[event.label].append(event)
        edges = np.arange(len(clips) + 1)
        return [cls.of([events[label]])._replace(bounds=np.searchsorted(owners[label], edges)) for label in labels]

    @property
    def clips(self) -> np.ndarray:
        """Each event's clip."""
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))


@dataclass(frozen=True, eq=False)
class Track:
    """Scores as a staircase: each value holds from its onset to its offset."""

    values: np.ndarray
    onsets: np.ndarray
    offsets: np.ndarray
    bounds: np.ndarray

    @classmethod
    def each_of(cls, clips: Sequence[FrameScores], labels: Sequence[str]) -> Iterator[Track]:
        onsets = np.concatenate([clip.times[:-1] for clip in clips], dtype=float)
        offsets = np.concatenate([clip.times[1:] for clip in clips], dtype=float)
        bounds = np.cumsum([0, *(len(clip.values) for clip in clips)])
        classes = clips[0].classes
        values = np.concatenate([(clip if clip.classes == classes else clip.select(classes)).values for clip in clips])
        for label in labels:
            yield cls(values[:, classes.index(label)].astype(float), onsets, offsets, bounds)

    @property
    def frame_seconds(self) -> float:
        return float(np.median((self.offsets[:1000] - self.onsets[:1000]).round(6)))

    def with_values(self, values: np.ndarray) -> Track:
        return Track(values, self.onsets, self.offsets, self.bounds)

    def clips(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each clip's values (frames,) and times (frames + 1,)."""
        for first, last in pairwise(self.bounds):
            yield self.values[first:last], np.append(self.onsets[first:last], self.offsets[last - 1])

    def above(self, threshold: float) -> Intervals:
        return self.where(self.values > threshold)

    def where(self, active: np.ndarray) -> Intervals:
        """The runs of the boolean `active` (frames,)."""
        return Intervals(*_runs(active, self.onsets, self.offsets, self.bounds))

    def summarise(self, intervals: Intervals) -> np.ndarray:
        """The lowest, mean and highest score within each interval, (3, intervals)."""
        return _summarise(self.values, self.onsets, self.offsets, self.bounds, intervals)

    def compute_quantiles(self, intervals: Intervals, quantiles: np.ndarray) -> np.ndarray:
        """Return each interval's score at its entry of `quantiles` (intervals,), with frames weighted by duration."""
        return _compute_quantiles(self.values, self.onsets, self.offsets, self.bounds, intervals, quantiles)


@compiled
def _runs(
    active: np.ndarray, onsets: np.ndarray, offsets: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    found, found_bounds, count = np.empty((2, len(active) // 2 + len(bounds))), np.zeros_like(bounds), 0
    for clip in range(len(bounds) - 1):
        frame, end = bounds[clip], bounds[clip + 1]
        while frame < end:
            if active[frame]:
                found[0, count] = onsets[frame]
                while frame < end and active[frame]:
                    frame += 1
                found[1, count] = offsets[frame - 1]
                count += 1
            frame += 1
        found_bounds[clip + 1] = count
    return found[0, :count].copy(), found[1, :count].copy(), found_bounds


@compiled
def _summarise(
    values: np.ndarray, onsets: np.ndarray, offsets: np.ndarray, bounds: np.ndarray, intervals: Intervals
) -> np.ndarray:
    summary = np.zeros((3, len(intervals.onsets)))
    for clip in range(len(bounds) - 1):
        first = bounds[clip]
        for k in range(intervals.bounds[clip], intervals.bounds[clip + 1]):
            onset, offset = intervals.onsets[k], intervals.offsets[k]
            while first + 1 < bounds[clip + 1] and offsets[first] <= onset + 1e-7:
                first += 1
            low, area, high = values[first], 0.0, values[first]
            for frame in range(first, bounds[clip + 1]):
                if onsets[frame] >= offset - 1e-7:
                    break
                low, high = min(low, values[frame]), max(high, values[frame])
                area += values[frame] * (min(offset, offsets[frame]) - max(onset, onsets[frame]))
            summary[0, k], summary[1, k], summary[2, k] = low, area / max(offset - onset, 1e-9), high
    return summary


@compiled
def _compute_quantiles(
    values: np.ndarray,
    onsets: np.ndarray,
    offsets: np.ndarray,
    bounds: np.ndarray,
    intervals: Intervals,
    quantiles: np.ndarray,
) -> np.ndarray:
    scores = np.zeros(len(quantiles))
    for clip in range(len(bounds) - 1):
        first, clip_stop = bounds[clip], bounds[clip + 1]
        for index in range(intervals.bounds[clip], intervals.bounds[clip + 1]):
            onset, offset = intervals.onsets[index], intervals.offsets[index]
            while first + 1 < clip_stop and offsets[first] <= onset + 1e-7:
                first += 1
            stop, scores[index] = first + 1, values[first]
            while stop < clip_stop and onsets[stop] < offset - 1e-7:
                scores[index] = min(scores[index], values[stop])
                stop += 1
            if quantiles[index] == 0:
                continue
            remaining_seconds = quantiles[index] * (offset - onset)
            for frame in first + np.argsort(values[first:stop]):
                scores[index] = values[frame]
                remaining_seconds -= min(offset, offsets[frame]) - max(onset, onsets[frame])
                if remaining_seconds <= 1e-9:
                    break
    return scores
