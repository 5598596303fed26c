"""How much a score owes to the choice of clips."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sedfbda.metrics.evaluation import SystemOutput
from sedfbda.metrics.event_f1 import event_counts, macro_f1
from sedfbda.metrics.psds import overall_curve, threshold_sweeps
from sedfbda.metrics.reference import SCENARIOS, Reference

RESAMPLES = 1000


def resampled_scores(
    output: SystemOutput, reference: Reference, metric: str = "event_f1", resamples: int = RESAMPLES
) -> np.ndarray:
    """The score on the clips as they are, then on draws with replacement: (1 + resamples,).

    The draws depend only on the number of clips, so two systems' results are paired. One clip gives no draws.
    """
    clips, generator = len(reference.events), np.random.default_rng(0)
    resamples = resamples if clips > 1 else 0
    draws = (
        np.bincount(generator.integers(clips, size=clips), minlength=clips).astype(float) if draw else np.ones(clips)
        for draw in range(1 + resamples)
    )
    if metric not in SCENARIOS:
        counts = event_counts(output.events, reference).astype(float)
        return np.array([macro_f1(np.tensordot(weights, counts, 1)) for weights in draws])
    assert output.ranked is not None
    scenario, scores = SCENARIOS[metric], []
    sweeps = [sweep for _, sweep in threshold_sweeps(output.ranked, reference, scenario)]
    for weights in draws:
        curves = [sweep.curve(weights) for sweep in sweeps if sweep.events_per_clip @ weights]
        scores.append(overall_curve(curves, scenario).area(scenario) if curves else 0.0)
    return np.array(scores)


def interval(resampled: np.ndarray) -> list[float] | None:
    """The 95% percentile interval of `resampled_scores`, or of a difference of two."""
    return np.percentile(resampled[1:], [2.5, 97.5]).tolist() if len(resampled) > 1 else None


def summarise(seeds: Sequence[np.ndarray], baseline: Sequence[np.ndarray] = ()) -> dict[str, Any]:
    """One system's mean and deviation over seeds, and its paired difference from `baseline`.

    Each seed is a `resampled_scores`. The intervals draw seeds as well as clips, so they hold both kinds of noise.
    """
    scores, resampled = [float(seed[0]) for seed in seeds], _mean_over_drawn_seeds(seeds)
    summary = {
        "mean": float(resampled[0]),
        "deviation": float(np.std(scores, ddof=1)) if len(seeds) > 1 else None,
        "seeds": scores,
        "interval": interval(resampled),
    }
    if baseline:
        difference = resampled - _mean_over_drawn_seeds(baseline)
        summary |= {"difference": float(difference[0]), "difference_interval": interval(difference)}
    return summary


def _mean_over_drawn_seeds(seeds: Sequence[np.ndarray]) -> np.ndarray:
    """Systems with equally many seeds get the same draws, so their seeds are paired in the order given."""
    table = np.array(seeds)
    drawn = np.random.default_rng(1).integers(len(table), size=table.shape)
    drawn[:, 0] = np.arange(len(table))
    return np.take_along_axis(table, drawn, 0).mean(0)
