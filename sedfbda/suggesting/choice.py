"""Choosing among the pool's stretches, one by one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sedfbda.suggesting.moments import Labelled, Moments
from sedfbda.suggesting.pool import Stretch, squared_distances, strangeness, worth

STRANGE_EVERY = 4  # of so many choices, one is the strangest sound
MOST_DEMANDS = 3000
REACH_SHARE = 0.02  # a moment stands for others up to about the distance within which this share of all lie
TYPICAL, STRANGE = "like much that is uncertain", "unlike anything labelled"


class Choice(NamedTuple):
    stretch: Stretch
    reason: str


def choose(stretches: Sequence[Stretch], labelled: Labelled, seconds: float) -> list[Choice]:
    """Stretches that do not overlap, and last at most `seconds` together.

    Most are those that best stand for the worthwhile moments that nothing labelled or chosen stands for yet.
    """
    moments = Moments(*map(np.stack, zip(*(stretch.moments for stretch in stretches), strict=True)))
    recordings = np.array([stretch.recording for stretch in stretches])
    onsets, offsets = np.array([stretch.span for stretch in stretches]).T
    cover = _Cover(moments, labelled)
    strange = np.stack([strangeness(points, labelled.points) for points in moments.points.swapaxes(0, 1)], 1)
    is_free, choices = np.ones(len(stretches), bool), list[Choice]()
    while (is_free := is_free & (offsets - onsets <= seconds + 1e-6)).any():
        wants_strange = len(choices) % STRANGE_EVERY == 1
        merits = (moments.interest * strange).max(1) if wants_strange else cover.gains()
        best = int(np.where(is_free, merits, -1).argmax())
        choices.append(Choice(stretches[best], STRANGE if wants_strange else TYPICAL))
        cover.add(best)
        strange = np.minimum(strange, strangeness(moments.points, moments.points[best]))
        is_free &= (recordings != recordings[best]) | (onsets >= offsets[best]) | (offsets <= onsets[best])
        seconds -= offsets[best] - onsets[best]
    return choices


class _Cover:
    """How well a sample of the moments, the demands, is stood for by the nearest labelled or chosen one."""

    def __init__(self, moments: Moments, labelled: Labelled) -> None:
        points, weights = np.concatenate(moments.points), worth(moments, labelled).ravel()
        sample = np.random.default_rng(0).permutation(np.flatnonzero(weights >= np.median(weights)))[:MOST_DEMANDS]
        demands, self.weights = points[sample], weights[sample].astype(np.float32)
        reach = np.quantile(squared_distances(demands[:500], demands), REACH_SHARE) + 1e-3
        nearest = np.full((len(moments.points), len(demands)), np.inf, np.float32)
        for own in moments.points.swapaxes(0, 1):
            np.minimum(nearest, squared_distances(own, demands), out=nearest)
        self.offers = np.exp(nearest / np.float32(-reach))  # (stretches, demands)
        self.met = np.zeros(len(demands), np.float32)
        if len(labelled.points):
            self.met = np.exp(strangeness(demands, labelled.points) / -reach).astype(np.float32)

    def gains(self) -> np.ndarray:
        """(stretches,)."""
        return (self.offers - self.met).clip(0) @ self.weights

    def add(self, stretch: int) -> None:
        self.met = np.maximum(self.met, self.offers[stretch])
