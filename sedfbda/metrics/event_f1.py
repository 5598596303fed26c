"""A fast event F1 for the inner loops. It equals sed_scores_eval's."""

import numpy as np

from sedfbda.compiled import compiled
from sedfbda.decoding.tracks import Intervals
from sedfbda.events import EventsByClip
from sedfbda.metrics.reference import Collars, Reference


def count_matches(detected: Intervals, truth: Intervals, collars: Collars) -> np.ndarray:
    """Each clip's matches, detections and reference events, (clips, 3)."""
    matches, _ = _matches(detected, truth, *_tolerances(collars))
    return np.stack([matches, np.diff(detected.bounds), np.diff(truth.bounds)], 1)


def matched_events(detections: EventsByClip, reference: Reference) -> set[tuple[str, str, float]]:
    """The clip, the class and the onset of each reference event that a detection matches."""
    names, matched = list(reference.events), set()
    for label, (detected, truth) in zip(reference.classes, class_pairs(detections, reference), strict=True):
        _, is_matched = _matches(detected, truth, *_tolerances(reference.collars))
        places = zip(truth.clips[is_matched].tolist(), truth.onsets[is_matched].tolist(), strict=True)
        matched |= {(names[clip], label, onset) for clip, onset in places}
    return matched


def _tolerances(collars: Collars) -> tuple[float, float, float]:
    return float(collars.onset), float(collars.offset), float(collars.offset_rate)


def class_pairs(detections: EventsByClip, reference: Reference) -> list[tuple[Intervals, Intervals]]:
    """The detections and the truth of each of the reference's classes."""
    found, classes = [detections[name] for name in reference.events], reference.classes
    truths = Intervals.each_of(list(reference.events.values()), classes)
    return list(zip(Intervals.each_of(found, classes), truths, strict=True))


def event_counts(detections: EventsByClip, reference: Reference) -> np.ndarray:
    """`count_matches` for each of the reference's classes, (clips, classes, 3). With tags alone, clips are counted."""
    pairs = class_pairs(detections, reference)
    counts = np.stack([count_matches(*pair, reference.collars) for pair in pairs], 1)
    if not reference.timed:
        present = counts[..., 1:] > 0
        counts = np.dstack([present.all(-1), present]).astype(int)
    return counts


def f1(counts: np.ndarray) -> np.ndarray:
    """(..., 3) matches, detections and reference events -> (...)."""
    return 2 * counts[..., 0] / np.maximum(counts[..., 1] + counts[..., 2], 1)


def macro_f1(counts: np.ndarray) -> np.ndarray:
    """The mean F1 over the classes that have a reference event: (..., classes, 3) -> (...)."""
    present = counts[..., 2] > 0
    return (f1(counts) * present).sum(-1) / np.maximum(present.sum(-1), 1)


@compiled
def _matches(
    detected: Intervals, truth: Intervals, onset: float, offset: float, offset_rate: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each clip's matches, and whether each reference event has one."""
    # Both sides are ordered and disjoint, so two matches that cross can be uncrossed: first fit is a maximum matching.
    matches, is_matched = np.zeros(len(truth.bounds) - 1, np.int64), np.zeros(len(truth.onsets), np.bool_)
    for clip in range(len(matches)):
        free = detected.bounds[clip]
        for event in range(truth.bounds[clip], truth.bounds[clip + 1]):
            slack = max(offset, offset_rate * (truth.offsets[event] - truth.onsets[event]))
            for candidate in range(free, detected.bounds[clip + 1]):
                lateness = detected.onsets[candidate] - truth.onsets[event]
                if round(abs(lateness) - onset, 6) > 0:
                    if lateness > 0:
                        break
                    free = candidate + 1
                elif round(abs(detected.offsets[candidate] - truth.offsets[event]) - slack, 6) <= 0:
                    matches[clip] += 1
                    is_matched[event] = True
                    free = candidate + 1
                    break
    return matches, is_matched
