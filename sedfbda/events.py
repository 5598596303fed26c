"""Events and frame scores. All times are in seconds."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from sedfbda.errors import InputError

MAX_SECONDS = 10**7  # 115 days
Span = tuple[float, float]


class Event(NamedTuple):
    onset: float
    offset: float
    label: str
    confidence: float = 1.0

    @property
    def duration(self) -> float:
        return self.offset - self.onset

    def shifted(self, seconds: float) -> Event:
        return self._replace(onset=self.onset + seconds, offset=self.offset + seconds)

    def overlap(self, other: Event) -> float:
        """The seconds that the two share."""
        return max(0.0, min(self.offset, other.offset) - max(self.onset, other.onset))


EventsByClip = dict[str, list[Event]]


@dataclass(frozen=True, eq=False)
class FrameScores:
    """One clip's scores: `values` (frames, classes) hold between consecutive `times` (frames + 1,)."""

    values: np.ndarray
    times: np.ndarray
    classes: tuple[str, ...]

    def select(self, classes: Sequence[str]) -> FrameScores:
        """The same scores for `classes`, in that order. A class that was not scored gets zeros."""
        padded = np.hstack([self.values, np.zeros((len(self.values), 1), self.values.dtype)])
        columns = {name: index for index, name in enumerate(self.classes)}
        return FrameScores(padded[:, [columns.get(name, -1) for name in classes]], self.times, tuple(classes))

    def at(self, times: np.ndarray) -> FrameScores:
        """The same staircase between other `times`. It is zero outside the clip."""
        frames = np.searchsorted(self.times, (times[:-1] + times[1:]) / 2, side="right") - 1
        inside = (frames >= 0) & (frames < len(self.values))
        return FrameScores(self.values[frames * inside] * inside[:, None], times, self.classes)

    @classmethod
    def end_to_end(cls, parts: Sequence[FrameScores]) -> FrameScores:
        """One clip from parts with the same classes."""
        if len(parts) == 1:
            return parts[0]
        times = np.r_[0, np.concatenate([np.diff(part.times) for part in parts]).cumsum()].round(6)
        return cls(np.concatenate([part.values for part in parts]), times, parts[0].classes)

    def of_frames(self, frames: slice) -> FrameScores:
        """They keep their times."""
        return FrameScores(self.values[frames], self.times[frames.start : frames.stop + 1], self.classes)

    def crop(self, start: float, stop: float) -> FrameScores:
        """The part from `start` to `stop`, with times counted from `start`."""
        first, last = np.searchsorted(self.times, [start + 1e-6, stop - 1e-6])
        part = self.at(np.r_[start, self.times[first:last], stop])
        return FrameScores(part.values, part.times - start, self.classes)


ScoresByClip = dict[str, FrameScores]


def merge_overlaps(events: Iterable[Event]) -> list[Event]:
    """Join the events of one class that overlap or touch. The result is in order of onset."""
    merged: list[Event] = []
    for event in sorted(events, key=lambda event: (event.label, event.onset)):
        if merged and merged[-1].label == event.label and event.onset <= merged[-1].offset + 1e-6:
            merged[-1] = merged[-1]._replace(offset=max(merged[-1].offset, event.offset))
        else:
            merged.append(event)
    return sorted(merged)


def crop_events(events: Iterable[Event], start: float, stop: float) -> list[Event]:
    """The events' parts from `start` to `stop`, with times counted from `start`."""
    return [
        event._replace(onset=max(event.onset, start) - start, offset=min(event.offset, stop) - start)
        for event in events
        if event.offset > start and event.onset < stop
    ]


def events_in_spans(events: Iterable[Event], spans: Sequence[Span]) -> list[list[Event]]:
    """`crop_events` for each of many spans, which are in order and apart."""
    starts, stops = [start for start, _ in spans], [stop for _, stop in spans]
    parts: list[list[Event]] = [[] for _ in spans]
    for event in events:
        for index in range(bisect_right(stops, event.onset), bisect_left(starts, event.offset)):
            parts[index] += crop_events([event], *spans[index])
    return parts


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    return [event[:2] for event in merge_overlaps(Event(*span, "") for span in spans)]


def subtract_spans(spans: Sequence[Span], holes: Iterable[Span]) -> list[Span]:
    """What is left of `spans`, which are in order and apart, outside the `holes`."""
    edges = [-math.inf, *chain.from_iterable(merge_spans(holes)), math.inf]
    between = list(zip(edges[::2], edges[1::2], strict=True))
    stops = [stop for _, stop in between]
    left = []
    for start, stop in spans:
        index = bisect_right(stops, start)
        while index < len(between) and between[index][0] < stop:
            left.append((max(start, between[index][0]), min(stop, between[index][1])))
            index += 1
    return left


def events_as_scores(events: Sequence[Event], classes: Sequence[str], duration: float) -> FrameScores:
    """A staircase that is one during each event and zero elsewhere."""
    times = np.unique([0.0, duration, *(time for event in events for time in event[:2])])
    values = np.zeros((len(times) - 1, len(classes)))
    for event in events:
        if event.label in classes:
            first, last = np.searchsorted(times, event[:2])
            values[first:last, classes.index(event.label)] = 1
    return FrameScores(values, times, tuple(classes))


def mean_scores(members: Sequence[FrameScores]) -> FrameScores:
    """The ensemble of several systems' scores for one clip. Their frame rates may differ."""
    classes = members[0].classes
    require_same_classes([member.classes for member in members])
    if len(members) == 1:
        return members[0]
    times = np.unique(np.concatenate([member.times for member in members]).round(6))
    return FrameScores(np.mean([member.select(classes).at(times).values for member in members], 0), times, classes)


def require_same_classes(members: Sequence[Sequence[str]]) -> None:
    for number, classes in enumerate(members[1:], start=2):
        if differing := set(classes) ^ set(members[0]):
            raise InputError(
                f"Members 1 and {number} of the ensemble differ in the classes {', '.join(sorted(differing))}. "
                "Only systems with the same classes can be averaged."
            )
