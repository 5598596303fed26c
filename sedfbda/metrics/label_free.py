"""Choosing among models by what a target domain's audio shows of them, with no label from it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

# A candidate has collapsed if it has less than these shares of the best candidate's figures.
LEAST_SOURCE_SCORE, LEAST_EVENTS, LEAST_SPREAD = 1 / 2, 1 / 3, 1 / 2
MOST_OVERLAP = 2.0  # classes on at once, as a multiple of the source's, and never below this
LEAST_REST = 0.1  # the share of the time that a class is off, as a multiple of that in the source


@dataclass(frozen=True)
class TargetCheck:
    """One model on a sample of the target domain.

    Args:
        agreement: The event F1 between its detections in the windows and in distorted copies, over all events.
        steady_events: How many events it finds in both.
        spread: The effective number of classes among those: the exponential of their entropy.
        activity: For each class, the share of the time that it is on.
        distance: The mean cosine distance between the domains' loud frames, under the cheapest pairing.
        rates: Each class's events a minute.
    """

    agreement: float
    steady_events: int
    spread: float
    activity: dict[str, float]
    distance: float
    rates: dict[str, float]


def effective_number(counts: np.ndarray) -> float:
    """From 1 if one class has all the counts to the number of classes if they are even, and 0 for no count."""
    shares = counts[counts > 0] / max(1, counts.sum())
    return float(np.exp(-(shares * np.log(shares)).sum())) if len(shares) else 0.0


def collapses(
    checks: Mapping[str, TargetCheck], source_scores: Mapping[str, float], source_activity: Mapping[str, float]
) -> dict[str, str]:
    """The candidates that must not be chosen, each with the reason."""
    reasons = {}
    for name, check in checks.items():
        if source_scores[name] < LEAST_SOURCE_SCORE * max(source_scores.values()):
            reasons[name] = "has forgotten the source"
        elif sum(check.activity.values()) > MOST_OVERLAP * max(1.0, sum(source_activity.values())):
            reasons[name] = "finds many classes at once"
        elif any(1 - check.activity[label] < LEAST_REST * (1 - share) for label, share in source_activity.items()):
            reasons[name] = "finds a class all the time"
    sound = {name: check for name, check in checks.items() if name not in reasons}
    for name, check in sound.items():
        if not check.steady_events or check.steady_events < LEAST_EVENTS * max(c.steady_events for c in sound.values()):
            reasons[name] = "finds few events"
    sound = {name: check for name, check in checks.items() if name not in reasons}
    for name, check in sound.items():
        if check.spread < LEAST_SPREAD * max(other.spread for other in sound.values()):
            reasons[name] = "finds few classes"
    return reasons


def steadiest(
    checks: Mapping[str, TargetCheck], collapsed: Mapping[str, str], source_scores: Mapping[str, float]
) -> str:
    """The candidate with the most steady events, discounted by its unsteady ones.

    Agreement alone would favour a model that finds only the easiest events. If all have collapsed, the source decides.
    """
    sound = [name for name in checks if name not in collapsed]
    if not sound:
        return max(source_scores, key=lambda name: source_scores[name])
    return max(sound, key=lambda name: checks[name].agreement * checks[name].steady_events)
