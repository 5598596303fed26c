"""What every source of `listen` gives, and how lost time is noticed."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

import numpy as np

STALL_SECONDS = 1.0  # a longer wait for a block may have lost sound
PATIENCE_SECONDS, SLACK_SECONDS = 2.0, 0.25


class Gap(NamedTuple):
    """Time whose sound was lost."""

    seconds: float
    cause: str


class Feed(ABC):
    """An open source. A live one does not wait for its reader, and starts when its first sound comes."""

    name: str
    rate: int
    start: datetime | None = None
    time_expansion: float | None = None  # `rate` is the rate at which it plays, without this factor
    is_live = False
    is_file = False

    @abstractmethod
    def __iter__(self) -> Iterator[np.ndarray | Gap]:
        """Float32 blocks (samples, channels) at `rate`."""


def seconds_of(item: np.ndarray | Gap, rate: int) -> float:
    return item.seconds if isinstance(item, Gap) else len(item) / rate


def with_lost_time(
    items: Iterable[np.ndarray | Gap], rate: int, clock: Callable[[], float] = time.monotonic
) -> Iterator[np.ndarray | Gap]:
    """For live sound without timestamps. After a stall it either catches up, or has lost the time that it lacks.

    Until that is clear, its blocks are held back.
    """
    stall: _Stall | None = None
    for item, waited in _timed(items, clock):
        if stall and (isinstance(item, Gap) or waited > STALL_SECONDS):
            yield from stall.with_gap()
            stall = None
        if isinstance(item, Gap) or (stall is None and waited <= STALL_SECONDS):
            yield item
            continue
        stall = stall or _Stall()
        stall.add(item, waited, len(item) / rate)
        if stall.lacking < SLACK_SECONDS:
            yield from stall.held
            stall = None
        elif stall.steady_seconds > PATIENCE_SECONDS:
            yield from stall.with_gap()
            stall = None
    if stall:
        yield from stall.with_gap() if stall.steady_seconds > SLACK_SECONDS else stall.held


class _Stall:
    """The blocks since a stall, the seconds of sound that are still `lacking`, and for how long it has gained none."""

    def __init__(self) -> None:
        self.held: list[np.ndarray] = []
        self.lacking = self.steady_seconds = 0.0
        self._lacking_at_last_gain = math.inf

    def add(self, block: np.ndarray, waited: float, seconds: float) -> None:
        self.held.append(block)
        self.lacking += waited - seconds
        self.steady_seconds += waited
        if self.lacking < self._lacking_at_last_gain - SLACK_SECONDS:
            self._lacking_at_last_gain, self.steady_seconds = self.lacking, 0.0

    def with_gap(self) -> list[np.ndarray | Gap]:
        return [Gap(self.lacking, "the source stalled"), *self.held]


def _timed[Item](items: Iterable[Item], clock: Callable[[], float]) -> Iterator[tuple[Item, float]]:
    """Each with the seconds that it was waited for. The wait for the first does not count."""
    asked = None
    for item in items:
        yield item, 0.0 if asked is None else clock() - asked
        asked = clock()
