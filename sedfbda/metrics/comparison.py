"""Comparing systems over clips and seeds, from runs' saved outputs or from score tables."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sedfbda.decoding import Decoder
from sedfbda.errors import InputError, first_few
from sedfbda.metrics.bootstrap import RESAMPLES, resampled_scores, summarise
from sedfbda.metrics.evaluation import SystemOutput
from sedfbda.metrics.pairing import ReferenceFiles
from sedfbda.metrics.reference import Reference
from sedfbda.metrics.saved import load_outputs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    """Each system's `bootstrap.summarise`, paired with the first's, on the clips that all of them have."""

    metric: str
    systems: dict[str, dict[str, Any]]
    reference: Reference

    def to_dict(self) -> dict[str, Any]:
        covered = {"coverage": self.reference.coverage(), "caveat": self.reference.caveat}
        return {"metric": self.metric, "systems": self.systems, **covered}


def are_runs(folders: Iterable[Path], split: str) -> bool:
    """Whether each is a run's or a stage's folder, with outputs for `split`."""
    return all((folder / f"{split}.npz").exists() for folder in folders)


def compare(
    systems: Mapping[str, Sequence[Path]],
    split: str,
    metric: str = "event_f1",
    resamples: int = RESAMPLES,
    files: ReferenceFiles | None = None,
    decoder: Decoder | None = None,
    processes: int = 1,
) -> Comparison:
    """`systems` has a folder for each seed.

    Score tables need the reference's `files`. Up to `processes` read them, and `decoder` decodes them.
    """
    outputs, references = {}, {}
    for folder in (folder for seeds in systems.values() for folder in seeds):
        outputs[folder], references[folder] = _load(folder, split, files, decoder, processes)
    reference = _shared_reference(references)
    if not reference.timed and metric != "event_f1":
        raise InputError("The reference has tags but no times, so there is no PSDS.")
    resampled = {
        name: [resampled_scores(outputs[folder], reference, metric, resamples) for folder in seeds]
        for name, seeds in systems.items()
    }
    first, *_ = resampled.values()
    summaries = {name: summarise(seeds, () if seeds is first else first) for name, seeds in resampled.items()}
    return Comparison(metric if reference.timed else "clip_f1", summaries, reference)


def _load(
    folder: Path, split: str, files: ReferenceFiles | None, decoder: Decoder | None, processes: int
) -> tuple[SystemOutput, Reference]:
    if are_runs([folder], split):
        return load_outputs(folder / f"{split}.npz")
    if not folder.is_dir() or (folder / "config.yaml").exists():
        raise InputError(f"{folder} is neither a finished run with {split} clips nor a folder of score tables.")
    if files is None:
        raise InputError(f"{folder} is not a run. To compare score tables, give --reference.")
    scores, reference = files.with_scores(folder, processes=processes)
    return SystemOutput.decode(scores, decoder), reference


def _shared_reference(references: dict[Path, Reference]) -> Reference:
    """The clips that every system has, which must be labelled alike."""
    (first_folder, first), *others = references.items()
    shared = [name for name in first.events if all(name in other.events for _, other in others)]
    for folder, other in others:
        if not shared or other.collars != first.collars or any(other.events[n] != first.events[n] for n in shared):
            raise InputError(
                f"{first_folder} and {folder} were scored on different clips, labels or collars. Use one reference."
            )
    listed = {name for reference in references.values() for name in reference.events}
    if partial := sorted(listed - set(shared)):
        log.warning(f"{len(partial)} clips lack some system's output, and are left out: {first_few(partial)}.")
    return first.only(shared)
