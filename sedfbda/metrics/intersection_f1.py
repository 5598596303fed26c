"""The intersection-based F1, at a cost that follows the events. It equals sed_scores_eval's."""

import numpy as np

from sedfbda.decoding.tracks import Intervals
from sedfbda.events import EventsByClip
from sedfbda.metrics.event_f1 import class_pairs
from sedfbda.metrics.psds import compute_covered_seconds
from sedfbda.metrics.reference import INTERSECTION_SHARE, Reference


def intersection_counts(detections: EventsByClip, reference: Reference) -> np.ndarray:
    """For each of the reference's classes, the events found, those and the false detections, and all: (classes, 3)."""
    counts = []
    for detected, truth in class_pairs(detections, reference):
        is_relevant = _lie_within(detected, truth)
        bounds = np.r_[0, is_relevant.cumsum()][detected.bounds]
        relevant = Intervals(detected.onsets[is_relevant], detected.offsets[is_relevant], bounds)
        found = _lie_within(truth, relevant).sum()
        counts.append([found, found + (~is_relevant).sum(), len(truth.onsets)])
    return np.array(counts)


def _lie_within(events: Intervals, others: Intervals) -> np.ndarray:
    needed = (INTERSECTION_SHARE * (events.offsets - events.onsets)).round(6)
    return compute_covered_seconds(events.onsets, events.offsets, events.clips, others) >= needed
