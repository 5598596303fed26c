"""The F1 on one-second segments, at a cost that follows the events. It equals sed_scores_eval's."""

import numpy as np

from sedfbda.decoding.tracks import Intervals
from sedfbda.events import EventsByClip
from sedfbda.metrics.event_f1 import class_pairs
from sedfbda.metrics.reference import Reference


def segment_counts(detections: EventsByClip, reference: Reference) -> np.ndarray:
    """For each of the reference's classes, the segments that are in both, detected and true: (classes, 3)."""
    segments = np.ceil([reference.durations[name] for name in reference.events])
    counts = []
    for detected, truth in class_pairs(detections, reference):
        rounded = Intervals(detected.onsets.round(6), detected.offsets.round(6), detected.bounds)
        found, true = _segment_spans(rounded, segments), _segment_spans(truth, segments)
        sizes = _union_size(found), _union_size(true)
        counts.append([sum(sizes) - _union_size(np.hstack([found, true])), *sizes])
    return np.array(counts)


def _segment_spans(events: Intervals, segments: np.ndarray) -> np.ndarray:
    """Each event's first segment and the one after its last, (2, events), counted through all the clips."""
    spans = np.minimum([np.floor(events.onsets), np.ceil(events.offsets)], segments[events.clips])
    return spans + (segments.cumsum() - segments)[events.clips]


def _union_size(spans: np.ndarray) -> float:
    starts, stops = spans[:, spans[0].argsort()]
    covered_to = np.maximum.accumulate(np.r_[0, stops])
    return float((covered_to[1:] - np.maximum(starts, covered_to[:-1])).sum())
