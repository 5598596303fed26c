"""Tuning for a precision: the most recall at which it can be trusted to hold on new clips."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from sedfbda.decoding import Median, Method
from sedfbda.errors import InputError
from sedfbda.events import ScoresByClip
from sedfbda.metrics.event_f1 import count_matches, event_counts
from sedfbda.metrics.reference import Reference
from sedfbda.metrics.search import Search, Tuning
from sedfbda.metrics.tuning import THRESHOLDS

HIGH_THRESHOLDS = [*THRESHOLDS, 0.925, 0.97, 0.99, 0.997]
SLACK, DEVIATIONS = 0.1, 1.64  # a setting is safe if chance could hardly have raised its precision by this much
CROSS_VALIDATED_SLACK = 0.05
TOP_LEVELS = 300


class Verdict(StrEnum):
    MET = "met"
    UNSURE = "not claimed: too few detections reach it"
    OUT_OF_REACH = "out of reach"


@dataclass(frozen=True)
class PrecisionTuning:
    """`counts` has the cross-validated matches, detections and events of each class in the reference."""

    tuning: Tuning
    verdicts: dict[str, Verdict]
    counts: dict[str, np.ndarray]

    @property
    def merit(self) -> tuple[int, float, float]:
        """The classes that are met, their recalls, and then the precision that all classes are sure to have."""
        met = [self.counts[label] for label, verdict in self.verdicts.items() if verdict is Verdict.MET]
        least = lower_bound(np.stack(list(self.counts.values()))).sum()
        return len(met), sum(matches / events for matches, _, events in met), float(least)


def tune_for_precision(
    scores: ScoresByClip, reference: Reference, methods: Sequence[type[Method]], target: float, folds: int = 2
) -> PrecisionTuning:
    """The best of the `methods`. A class that cannot be trusted to meet the `target` gets its surest settings."""
    if not 0 < target < 1:
        raise InputError("The precision must lie between 0 and 1, such as 0.9.")
    search = Search(scores, reference, folds)
    tried = [_tuned(search, method, target) for method in methods]
    best = max(tried, key=lambda one: one.merit)
    verdicts = dict(best.verdicts)
    for label, verdict in verdicts.items():
        is_out_for_all = all(one.verdicts[label] is Verdict.OUT_OF_REACH for one in tried)
        if verdict is Verdict.OUT_OF_REACH and (not is_out_for_all or _reached_at_the_top(search, best, label, target)):
            verdicts[label] = Verdict.UNSURE
    return replace(best, verdicts=verdicts)


def precision_of(counts: np.ndarray) -> np.ndarray:
    """(..., 3) matches, detections and reference events -> (...). It is zero with no detection."""
    return counts[..., 0] / np.maximum(counts[..., 1], 1)


def lower_bound(counts: np.ndarray) -> np.ndarray:
    """Wilson's, of the precision: (..., 3) -> (...)."""
    matches, found, square = counts[..., 0], counts[..., 1], DEVIATIONS**2
    spread = np.sqrt(matches * (found - matches) / np.maximum(found, 1) + square / 4)
    return (matches + square / 2 - DEVIATIONS * spread) / (found + square)


def _tuned(search: Search, method: type[Method], target: float) -> PrecisionTuning:
    grid = [settings for row in method.grid(search.tracks[0].frame_seconds) for settings in row]
    counts = search.count_table(grid, HIGH_THRESHOLDS)
    precisions, least = precision_of(counts), lower_bound(counts)
    is_safe = (precisions >= target) & (least >= target - SLACK)
    merits = np.where(is_safe, 1 + counts[..., 0], 0) + least  # a safe setting beats any other, and then recall decides

    def choose(view: int) -> list[Method]:
        places = (np.unravel_index(merit.argmax(), merit.shape) for merit in merits[view])
        return [replace(grid[k], threshold=HIGH_THRESHOLDS[level]) for k, level in places]

    tuning, reference, verdicts = search.cross_validate(choose), search.reference, {}
    held_out = dict(zip(reference.classes, event_counts(tuning.held_out.events, reference).sum(0), strict=True))
    for label in reference.classes:
        row = search.classes.index(label) if label in search.classes else None
        if row is None or precisions[0, row].max() < target:
            verdicts[label] = Verdict.OUT_OF_REACH
        else:
            holds = precision_of(held_out[label]) >= target - CROSS_VALIDATED_SLACK
            verdicts[label] = Verdict.MET if is_safe[0, row].any() and holds else Verdict.UNSURE
    return PrecisionTuning(tuning, verdicts, held_out)


def _reached_at_the_top(search: Search, result: PrecisionTuning, label: str, target: float) -> bool:
    """Whether a threshold between the grid's reaches it, with the class's settings or with no smoothing."""
    if label not in search.classes:
        return False
    row = search.classes.index(label)
    track, truth = search.tracks[row], search.truths[row]
    for settings in (result.tuning.decoder.settings[label], Median(length=0)):
        levels = np.unique(settings.smooth(track).values.clip(1e-6, 1 - 1e-6))
        thresholds = np.r_[np.quantile(levels, np.linspace(0, 1, TOP_LEVELS)), levels[-TOP_LEVELS:]] - 1e-9
        for found in settings.sweep(track, thresholds):
            if precision_of(count_matches(found, truth, search.reference.collars).sum(0)) >= target:
                return True
    return False
