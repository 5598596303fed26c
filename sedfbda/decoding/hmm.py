"""The paper's HMM smoothing: a two-state chain for each class."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from sedfbda.compiled import compiled
from sedfbda.decoding.method import Method
from sedfbda.decoding.tracks import Intervals, Track

SWITCHES = (0.5, 0.1, 1e-2, 1e-3, 1e-4, 1e-6, 1e-8, 1e-10, 1e-12, 1e-16)


@dataclass(frozen=True)
class HMM(Method):
    """Viterbi decoding, as `librosa.sequence.viterbi_binary` with `p_state` at the threshold.

    `switch_on` and `switch_off` are the chances, at each frame, of leaving silence and of leaving an event.
    """

    name = "hmm"
    ranks = False
    switch_on: float = 0.01
    switch_off: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 < self.switch_on < 1 and 0 < self.switch_off < 1):
            raise ValueError("switch_on and switch_off must lie between 0 and 1")

    @classmethod
    def grid(cls, frame_seconds: float) -> list[list[Self]]:
        return [[cls(switch_on=chance, switch_off=chance) for chance in SWITCHES]]

    def smooth(self, track: Track) -> Track:
        return track

    def sweep(self, track: Track, thresholds: Iterable[float]) -> Iterator[Intervals]:
        evidence = np.log(np.stack([1 - track.values, track.values], 1).clip(0) + np.finfo(float).tiny)
        transitions = np.log([[1 - self.switch_on, self.switch_on], [self.switch_off, 1 - self.switch_off]])
        levels = np.fromiter(thresholds, float)
        states = _viterbi(evidence, np.log([1 - levels, levels]), transitions, track.bounds)
        return map(track.where, states.T.copy())


@compiled
def _viterbi(evidence: np.ndarray, priors: np.ndarray, transitions: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The likeliest states (frames, priors), for all the priors at once, which is several times faster.

    All are logarithms: `evidence` is (frames, 2), `priors` (2, priors) and `transitions` (2, 2).
    """
    count = priors.shape[1]
    (stay_off, turn_on), (turn_off, stay_on) = transitions
    active = np.zeros((len(evidence), count), np.bool_)
    off_came_from_on, on_came_from_on = np.zeros((2, np.diff(bounds).max(), count), np.bool_)
    for clip in range(len(bounds) - 1):
        first, last = bounds[clip], bounds[clip + 1] - 1
        off, on = evidence[first, 0] - priors[0] + np.log(0.5), evidence[first, 1] - priors[1] + np.log(0.5)
        for frame in range(first + 1, last + 1):
            for_off, for_on = evidence[frame, 0], evidence[frame, 1]
            for k in range(count):
                to_off, to_on = (off[k] + stay_off, on[k] + turn_off), (off[k] + turn_on, on[k] + stay_on)
                off_came_from_on[frame - first, k] = to_off[1] > to_off[0]
                on_came_from_on[frame - first, k] = to_on[1] > to_on[0]
                off[k] = for_off - priors[0, k] + max(to_off)
                on[k] = for_on - priors[1, k] + max(to_on)
        active[last] = on > off
        for frame in range(last, first, -1):
            for k in range(count):
                if_on, if_off = on_came_from_on[frame - first, k], off_came_from_on[frame - first, k]
                active[frame - 1, k] = if_on if active[frame, k] else if_off
    return active
