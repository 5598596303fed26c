"""Searching a decoder's settings, and scoring the search on clips that it did not see."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sedfbda.decoding import HMM, Decoder, Method
from sedfbda.decoding.hmm import SWITCHES
from sedfbda.errors import InputError
from sedfbda.events import ScoresByClip
from sedfbda.metrics.event_f1 import f1
from sedfbda.metrics.ranking import Objective, rank
from sedfbda.metrics.reference import Reference
from sedfbda.metrics.search import Search, Tuning

THRESHOLDS = np.arange(0.05, 0.96, 0.05).round(2).tolist()
PRIOR_EVENTS = 10  # a class with this many events trusts its own scores and the other classes' equally


def tune(
    scores: ScoresByClip,
    reference: Reference,
    method: type[Method],
    objective: Objective = "event_f1",
    folds: int = 2,
    exclusive: bool | None = None,
) -> Tuning:
    """Choose each class's settings. Clips, or the stretches of a few, are dealt into `folds` in order of name.

    For PSDS1, which sweeps the threshold itself, the threshold is then chosen for event F1.
    By default the decoder is `exclusive` if the reference's classes never overlap.
    """
    if objective == "psds1" and not method.ranks:
        raise InputError(f"The {method.name} decoder gives no ranked scores, so it has no PSDS to tune. Use event_f1.")
    search = Search(scores, reference, folds, exclusive)
    rows = method.grid(search.tracks[0].frame_seconds)
    grid = [settings for row in rows for settings in row]

    def steadied(table: np.ndarray) -> np.ndarray:
        """Guard against luck: average each of (classes, grid, thresholds) with its neighbours."""
        by_row = table.reshape(len(table), len(rows), len(rows[0]), -1)
        for axis in (2, 3, 3):  # twice along the thresholds, whose grid is the finer
            by_row = _with_neighbours(by_row, axis)
        return by_row.reshape(table.shape)

    f1_table = f1(search.count_table(grid, THRESHOLDS))
    psds_table = search.psds_table(grid) if objective == "psds1" else None

    def choose(view: int) -> list[Method]:
        events = search.events[view]
        f1s = _shrunk(steadied(f1_table[view]), events)
        merit = f1s.max(2) if psds_table is None else _shrunk(steadied(psds_table[view]), events)[..., 0]
        best = merit.argmax(1)
        return [replace(grid[k], threshold=THRESHOLDS[f1s[row, k].argmax()]) for row, k in enumerate(best)]

    return search.cross_validate(choose)


def tune_best(
    scores: ScoresByClip,
    reference: Reference,
    methods: Sequence[type[Method]],
    objective: Objective = "event_f1",
    folds: int = 2,
    untuned: Decoder | None = None,
    head_start: float = 0.0,
) -> Tuning:
    """The tuning with the best cross-validated score among those of `methods`, if it beats an `untuned` decoder.

    It must do so by more than that decoder's `head_start`.
    """
    tunings = {"untuned": Tuning.of_fixed(untuned, scores)} if untuned else {}
    exclusive = untuned.exclusive if untuned else None
    tunings |= {method.name: tune(scores, reference, method, objective, folds, exclusive) for method in methods}
    held_out = {name: tuning.held_out for name, tuning in tunings.items()}
    winner, merits = rank(held_out, reference, objective)
    return tunings["untuned" if untuned and merits[winner] <= merits["untuned"] + head_start else winner]


def tune_paper_hmm(scores: ScoresByClip, reference: Reference, folds: int = 2) -> Tuning:
    """Table 1's HMM: threshold 0.5, one self-loop for silence, and one for each class while it is active."""
    search = Search(scores, reference, folds, exclusive=False)
    grid = [HMM(0.5, on, off) for on in SWITCHES for off in SWITCHES]
    table = f1(search.count_table(grid, [0.5]))

    def choose(view: int) -> list[Method]:
        f1s = table[view].reshape(-1, len(SWITCHES), len(SWITCHES))
        shared = f1s.max(2).sum(0).argmax()
        return [grid[shared * len(SWITCHES) + own] for own in f1s[:, shared].argmax(1)]

    return search.cross_validate(choose)


def _with_neighbours(table: np.ndarray, axis: int) -> np.ndarray:
    """A moving average along `axis`, in NumPy since SciPy's would be a quarter of `tune`'s imports."""
    places = np.arange(table.shape[axis])
    before, after = table.take(places - 1, axis, mode="clip"), table.take(places + 1, axis, mode="clip")
    return table / 2 + (before + after) / 4


def _shrunk(table: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Pull each class of (classes, ...) toward the classes' mean, the more so the fewer `events` it has."""
    trust = (events / (events + PRIOR_EVENTS))[:, None, None]
    return trust * table + (1 - trust) * table.mean(0)
