"""Choosing among systems by their scores on one reference: models, decoders and tunings alike."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from sedfbda.metrics.evaluation import SystemOutput
from sedfbda.metrics.event_f1 import event_counts, macro_f1
from sedfbda.metrics.psds import overall_curve, threshold_sweeps
from sedfbda.metrics.reference import SCENARIOS, Reference

Objective = Literal["event_f1", "psds1"]


class Ranking(NamedTuple):
    winner: str
    scores: dict[str, float]


def rank(outputs: Mapping[str, SystemOutput], reference: Reference, objective: Objective = "event_f1") -> Ranking:
    """Of equal scores, the first wins."""
    scores = {name: objective_score(output, reference, objective) for name, output in outputs.items()}
    return Ranking(max(scores, key=lambda name: scores[name]), scores)


def objective_score(output: SystemOutput, reference: Reference, objective: Objective) -> float:
    if objective == "event_f1":
        return float(macro_f1(event_counts(output.events, reference).sum(0)))
    assert output.ranked is not None
    scenario = SCENARIOS[objective]
    curves = [sweep.curve() for _, sweep in threshold_sweeps(output.ranked, reference, scenario)]
    return overall_curve(curves, scenario).area(scenario)
