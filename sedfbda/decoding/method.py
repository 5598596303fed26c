"""The interface that the decoding methods share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from sedfbda.decoding.tracks import Intervals, Track


@dataclass(frozen=True)
class Method(ABC):
    """One class's decoding settings. A score must be strictly above `threshold` to count."""

    name: ClassVar[str]
    ranks: ClassVar[bool] = True  # whether `smooth` gives the scores that the threshold applies to

    threshold: float = 0.5

    def __post_init__(self) -> None:
        if not 0 < self.threshold < 1:
            raise ValueError("threshold must lie between 0 and 1")

    @classmethod
    @abstractmethod
    def grid(cls, frame_seconds: float) -> list[list[Self]]:
        """The settings that tuning tries, thresholds aside. Neighbours within a row are alike."""

    @abstractmethod
    def smooth(self, track: Track) -> Track:
        """The ranked scores, on which PSDS is measured."""

    def sweep(self, track: Track, thresholds: Iterable[float]) -> Iterator[Intervals]:
        """The events at each threshold."""
        return map(self.smooth(track).above, thresholds)

    def detect(self, track: Track) -> Intervals:
        return next(self.sweep(track, [self.threshold]))
