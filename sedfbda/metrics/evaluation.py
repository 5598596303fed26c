"""All the metrics of one system, overall and per class."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from sedfbda.decoding import Decoder, Median
from sedfbda.errors import InputError
from sedfbda.events import EventsByClip, ScoresByClip
from sedfbda.metrics.errors import OperatingPoint, operating_point
from sedfbda.metrics.event_f1 import event_counts, f1
from sedfbda.metrics.intersection_f1 import intersection_counts
from sedfbda.metrics.psds import Curve, overall_curve, threshold_sweeps
from sedfbda.metrics.reference import SCENARIOS, Reference
from sedfbda.metrics.segment_f1 import segment_counts

METRIC_NAMES = {
    "event_f1": "Event F1",
    "segment_f1": "Segment F1",
    "psds1": "PSDS1",
    "psds2": "PSDS2",
    "clip_f1": "Clip F1",
    "intersection_f1": "Intersection F1",
    "mpauc": "mpAUC",
}
OF_EVENTS, OF_SCORES = ("event_f1", "segment_f1", "intersection_f1"), (*SCENARIOS, "mpauc")
USUAL_METRICS = ("event_f1", "segment_f1", *SCENARIOS)


@dataclass(frozen=True)
class SystemOutput:
    """A system's events and, if it has them, the ranked scores behind them."""

    events: EventsByClip
    ranked: ScoresByClip | None = None

    @classmethod
    def decode(cls, scores: ScoresByClip, decoder: Decoder | None = None) -> SystemOutput:
        """Without a decoder, the scores are cut at 0.5 and not smoothed."""
        decoder = decoder or Decoder.uniform(next(iter(scores.values())).classes, Median(length=0))
        return cls(decoder(scores), decoder.smooth(scores))


@dataclass
class Evaluation:
    """Scores as fractions. `per_class` is by metric, then by class."""

    reference: Reference
    detections: EventsByClip
    overall: dict[str, float] = field(default_factory=dict)
    per_class: dict[str, dict[str, float]] = field(default_factory=dict)
    curves: dict[str, dict[str, Curve]] = field(default_factory=dict)
    unscored_classes: list[str] = field(default_factory=list)
    f1_of_all_listed: float | None = None  # if clips are missing: the F1 with all their events missed

    @cached_property
    def operating_point(self) -> OperatingPoint:
        return operating_point(self.detections, self.reference)

    def add_macro(self, metric: str, per_class: dict[str, float]) -> None:
        self.per_class[metric] = {label: float(value) for label, value in per_class.items()}
        self.overall[metric] = float(np.mean(list(per_class.values())))

    def add_curves(self, metric: str, curves: dict[str, Curve]) -> None:
        scenario, self.curves[metric] = SCENARIOS[metric], curves
        self.per_class[metric] = {label: curve.area(scenario) for label, curve in curves.items()}
        self.overall[metric] = overall_curve(curves.values(), scenario).area(scenario)

    def to_dict(self) -> dict[str, Any]:
        point = self.operating_point
        scores = {label: {name: row[label] for name, row in self.per_class.items()} for label in self.reference.classes}
        return {
            **self.overall,
            **point.overall,
            "per_class": {label: row | point.per_class[label] for label, row in scores.items()},
            "confusions": point.confusions_by_class(),
            "classes_without_reference": self.unscored_classes,
            "coverage": self.reference.coverage(),
            "caveat": self.reference.caveat,
            **({} if self.f1_of_all_listed is None else {"f1_of_all_listed": self.f1_of_all_listed}),
        }


def evaluate(output: SystemOutput, reference: Reference, metrics: Collection[str] = USUAL_METRICS) -> Evaluation:
    """Score the reference's clips. PSDS and mpAUC need ranked scores, and tags give only the clip F1."""
    if not (classes := reference.classes):
        raise InputError("The reference has no event in the clips that were scored, so there is nothing to measure.")
    known = {event.label for name in reference.events for event in output.events[name]}
    known |= {label for clip in (output.ranked or {}).values() for label in clip.classes}
    result = Evaluation(reference, output.events, unscored_classes=sorted(known - set(classes)))
    if reference.missing:
        result.f1_of_all_listed = _f1_of_all_listed(output.events, reference)
    if not reference.timed:
        result.add_macro("clip_f1", _compute_f1_by_class("event_f1", output.events, reference))
        return result
    possible = OF_EVENTS if output.ranked is None else OF_EVENTS + OF_SCORES
    for name in (name for name in METRIC_NAMES if name in metrics and name in possible):
        by_class = _by_class(output, reference, name)
        if name in SCENARIOS:
            result.add_curves(name, by_class)
        else:
            result.add_macro(name, by_class)
    return result


def _by_class(output: SystemOutput, reference: Reference, metric: str) -> dict[str, Any]:
    """Each class's score or curve."""
    if output.ranked is not None and metric == "mpauc":
        from sedfbda.metrics import official  # slow to import

        return official.partial_aucs(output.ranked, reference)
    if output.ranked is not None and metric in SCENARIOS:
        sweeps = threshold_sweeps(output.ranked, reference, SCENARIOS[metric])
        return {label: sweep.curve() for label, sweep in sweeps}
    return _compute_f1_by_class(metric, output.events, reference)


def _compute_f1_by_class(metric: str, events: EventsByClip, reference: Reference) -> dict[str, float]:
    if metric == "event_f1":
        counts = event_counts(events, reference).sum(0)
    else:
        counts = (segment_counts if metric == "segment_f1" else intersection_counts)(events, reference)
    return dict(zip(reference.classes, f1(counts), strict=True))


def _f1_of_all_listed(events: EventsByClip, reference: Reference) -> float:
    counts = dict(zip(reference.classes, event_counts(events, reference).sum(0), strict=True))
    for label, missed in reference.missing_events.items():
        counts[label] = counts.get(label, 0) + np.array([0, 0, missed])
    return float(f1(np.array(list(counts.values()))).mean())
