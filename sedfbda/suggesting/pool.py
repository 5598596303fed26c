"""The stretches that remain in the running. However much audio goes by, only so many are kept."""

import heapq
from itertools import count
from typing import NamedTuple

import numpy as np

from sedfbda.events import Span
from sedfbda.suggesting.moments import Labelled, Moments

SURE_WORTH = 0.25  # what a moment is worth when the model has no doubt, beside 1 for its greatest doubt
STEADY_WORTH = 0.2  # and when nothing changes in it, since the edges of events teach the most


class Stretch(NamedTuple):
    recording: int
    span: Span
    moments: Moments


def worth(moments: Moments, labelled: Labelled) -> np.ndarray:
    """Each moment's: the more for a likely sound, for doubt, for change, and for a class with few labelled events."""
    rarity = np.sqrt((labelled.events.mean() + 1) / (labelled.events + 1))
    shares = (moments.scores + 1e-3) / (moments.scores + 1e-3).sum(-1, keepdims=True)
    return moments.interest * (SURE_WORTH + moments.doubt) * (STEADY_WORTH + moments.change) * (shares @ rarity)


def squared_distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(..., size) and (others, size) -> (..., others)."""
    lengths = np.square(points).sum(-1)[..., None] + np.square(others).sum(-1)
    return (lengths - 2 * points @ others.T).clip(0)


def strangeness(points: np.ndarray, known: np.ndarray) -> np.ndarray:
    """(..., size) -> (...): the squared distance from the nearest `known` point, or 1 if there is none."""
    return squared_distances(points, known).min(-1) if len(known) else np.ones(points.shape[:-1])


class Pool:
    """A sample of `size` stretches, drawn by their worth, and a quarter as many of the strangest."""

    def __init__(self, size: int, labelled: Labelled, seed: int = 0) -> None:
        self.size, self.labelled = size, labelled
        self._random, self._numbers = np.random.default_rng(seed), count()
        self._sampled: list[tuple[float, int, Stretch]] = []
        self._strangest: list[tuple[float, int, Stretch]] = []

    def offer(self, stretch: Stretch, strange: float) -> None:
        number, weight = next(self._numbers), worth(stretch.moments, self.labelled).mean() + 1e-6
        draw = np.log(self._random.random() + 1e-300) / weight  # the largest draws are a sample by weight
        _keep_largest(self._sampled, (draw, number, stretch), self.size)
        _keep_largest(self._strangest, (strange, number, stretch), self.size // 4)

    def stretches(self) -> list[Stretch]:
        by_number = {number: stretch for _, number, stretch in self._sampled + self._strangest}
        return [by_number[number] for number in sorted(by_number)]


def _keep_largest[Item: tuple](heap: list[Item], item: Item, size: int) -> None:
    (heapq.heappush if len(heap) < size else heapq.heappushpop)(heap, item)
