"""One class at a time, for sounds that never overlap, such as one bird's syllables."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from operator import itemgetter

from sedfbda.events import Event, Span, merge_spans, subtract_spans

KEPT_SHARE = 0.5  # a detection that would lose more than this is dropped
TOUCHING_SHARE = 0.01  # of the labelled time, which may overlap by a slip of the mouse
FEWEST_CHANCE_OVERLAPS = 10


def one_at_a_time(events: Iterable[Event]) -> list[Event]:
    """Where detections overlap, the surer one keeps the time. The other keeps its longest free part, if large."""
    taken: list[Span] = []
    kept = []
    for event in sorted(events, key=lambda event: (-event.confidence, event)):
        first = bisect_right(taken, event.onset, key=itemgetter(1))
        near = taken[first : bisect_left(taken, event.offset, key=itemgetter(0))]
        onset, offset = max(subtract_spans([event[:2]], near), key=lambda span: span[1] - span[0], default=(0, 0))
        if offset - onset > KEPT_SHARE * event.duration:
            kept.append(event._replace(onset=onset, offset=offset))
            insort(taken, (onset, offset))
    return sorted(kept)


def never_overlap(clips: Iterable[tuple[Sequence[Event], float]]) -> bool:
    """Whether the classes in clips of these events and durations avoid each other, where by chance many would meet."""
    labelled = overlapping = by_chance = 0.0
    for events, duration in clips:
        seconds, counts = defaultdict[str, float](float), Counter(event.label for event in events)
        for event in events:
            seconds[event.label] += event.duration
        own = sum(seconds.values())
        labelled += own
        overlapping += own - sum(offset - onset for onset, offset in merge_spans(event[:2] for event in events))
        by_chance += sum(count * (own - seconds[label]) for label, count in counts.items()) / duration
    return by_chance >= FEWEST_CHANCE_OVERLAPS and overlapping <= TOUCHING_SHARE * labelled
