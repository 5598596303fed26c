"""sed_scores_eval's metrics: the reported mpAUC, and the reference that tests compare the other metrics with.

No other module imports that package, so its workarounds are here.
"""

import sys
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sedfbda.events import ScoresByClip
from sedfbda.metrics.reference import INTERSECTION_SHARE, MAX_FALSE_POSITIVE_RATE, Reference, Scenario

# One of its dependencies imports pkg_resources, which setuptools no longer has and the metrics never use.
_needs_stand_in = "pkg_resources" not in sys.modules and find_spec("pkg_resources") is None
if _needs_stand_in:
    sys.modules["pkg_resources"] = ModuleType("pkg_resources")
try:
    from sed_scores_eval import collar_based, intersection_based, segment_based
finally:
    if _needs_stand_in:
        del sys.modules["pkg_resources"]


class _Columns(NamedTuple):
    values: np.ndarray

    def to_numpy(self) -> np.ndarray:
        return self.values.copy()


class _Table(pd.DataFrame):
    """A score table that hands out its columns as writable arrays.

    The package's compiled code refuses pandas 3's read-only views, and pandas' indexing would take a third of its time.
    """

    def __getitem__(self, names: str | list[str]) -> _Columns:
        places = self.columns.get_loc(names) if isinstance(names, str) else list(map(self.columns.get_loc, names))
        return _Columns(self.to_numpy()[:, places])


def _inputs(scores: ScoresByClip, reference: Reference) -> tuple[dict[str, _Table], dict[str, list[Any]]]:
    """Tables and ground truth. Classes go by number, since it reserves names such as `onset`."""
    classes = reference.classes
    columns = pd.Index(["onset", "offset", *map(str, range(len(classes)))])
    tables, truth = {}, {}
    for name, events in reference.events.items():
        clip = scores[name].select(classes)
        tables[name] = _Table(np.column_stack([clip.times[:-1], clip.times[1:], clip.values]), columns=columns)
        truth[name] = [(event.onset, event.offset, str(classes.index(event.label))) for event in events]
    return tables, truth


def _by_class(results: dict[str, Any], reference: Reference) -> dict[str, Any]:
    return {label: results[str(number)] for number, label in enumerate(reference.classes)}


def event_f1(decisions: ScoresByClip, reference: Reference) -> dict[str, float]:
    """Each class's collar-based F1 of the scores above 0.5."""
    collars = reference.collars
    f1, *_ = collar_based.fscore(
        *_inputs(decisions, reference),
        threshold=0.5,
        onset_collar=collars.onset,
        offset_collar=collars.offset,
        offset_collar_rate=collars.offset_rate,
    )
    return _by_class(f1, reference)


def segment_f1(decisions: ScoresByClip, reference: Reference) -> dict[str, float]:
    """Each class's F1, on one-second segments, of the scores above 0.5."""
    f1, *_ = segment_based.fscore(*_inputs(decisions, reference), reference.durations, 0.5, segment_length=1.0)
    return _by_class(f1, reference)


def intersection_f1(decisions: ScoresByClip, reference: Reference) -> dict[str, float]:
    """Each class's intersection-based F1 of the scores above 0.5."""
    shares = dict.fromkeys(["dtc_threshold", "gtc_threshold"], INTERSECTION_SHARE)
    f1, *_ = intersection_based.fscore(*_inputs(decisions, reference), threshold=0.5, **shares)
    return _by_class(f1, reference)


def partial_aucs(scores: ScoresByClip, reference: Reference) -> dict[str, float]:
    """Each class's mean recall of one-second segments, over low false-positive rates. Their mean is mpAUC."""
    areas, _ = segment_based.auroc(
        *_inputs(scores, reference), reference.durations, segment_length=1.0, max_fpr=MAX_FALSE_POSITIVE_RATE
    )
    return _by_class(areas, reference)


def compute_psds(scores: ScoresByClip, reference: Reference, scenario: Scenario) -> tuple[float, dict[str, float]]:
    """Return the overall PSDS and each class's."""
    if len(reference.classes) == 1:  # sed_scores_eval requires a second class for cross-triggers
        scenario = scenario._replace(cttc_threshold=None, alpha_ct=0.0)
    overall, per_class, *_ = intersection_based.psds(
        *_inputs(scores, reference), reference.durations, **scenario._asdict()
    )
    return overall, _by_class(per_class, reference)
