"""A model's outputs on a run's validation and test clips, kept so that runs can be compared without their audio."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import numpy as np

from sedfbda.errors import InputError
from sedfbda.events import Event, EventsByClip, FrameScores, ScoresByClip
from sedfbda.files import atomic
from sedfbda.metrics.assessment import Assessment
from sedfbda.metrics.evaluation import SystemOutput
from sedfbda.metrics.reference import Collars, Reference

RAW_SCORES = "validation_scores.npz"


def save_outputs(folder: Path, assessment: Assessment) -> None:
    """Write `<split>.npz` for each split: the reference, the events and the ranked scores."""
    for split, output in assessment.outputs.items():
        assert output.ranked is not None
        _save(folder / f"{split}.npz", output.ranked, output.events, assessment.evaluations[split].reference)


def save_raw_scores(folder: Path, scores: ScoresByClip, reference: Reference) -> None:
    """The validation clips' scores before any decoder, so that another can be tuned."""
    _save(folder / RAW_SCORES, scores, {}, reference)


def load_raw_scores(folder: Path) -> tuple[ScoresByClip, Reference]:
    if not (folder / RAW_SCORES).is_file():
        if (folder / "validation.npz").is_file():
            raise InputError(f"{folder} has no {RAW_SCORES}. Delete the run's metrics.json and repeat its fit command.")
        raise InputError(f"{folder} is not a finished run with validation. For score tables, give --reference too.")
    output, reference = load_outputs(folder / RAW_SCORES)
    assert output.ranked is not None
    return output.ranked, reference


def _save(file: Path, scores: ScoresByClip, events: EventsByClip, reference: Reference) -> None:
    clips = list(scores.values())
    frames = {name: len(clip.values) for name, clip in scores.items()}
    header = {"reference": asdict(reference), "events": events, "classes": clips[0].classes, "frames": frames}
    values, times = np.concatenate([c.values for c in clips]), np.concatenate([c.times for c in clips])
    with atomic(file) as partial, partial.open("wb") as opened:
        np.savez_compressed(
            opened, header=np.frombuffer(json.dumps(header).encode(), np.uint8), values=values, times=times
        )


def load_outputs(file: Path) -> tuple[SystemOutput, Reference]:
    try:
        with np.load(file) as content:
            header, values, times = json.loads(content["header"].tobytes()), content["values"], content["times"]
    except zipfile.BadZipFile, ValueError, KeyError, EOFError:
        raise InputError(f"{file} is damaged. Delete the run's metrics.json and repeat its fit command.") from None
    ranked: ScoresByClip = {}
    for name, frames in header["frames"].items():
        ranked[name] = FrameScores(values[:frames], times[: frames + 1], tuple(header["classes"]))
        values, times = values[frames:], times[frames + 1 :]
    truth = header["reference"]
    reference = Reference(
        _events(truth["events"]),
        truth["durations"],
        Collars(**truth["collars"]),
        tuple(truth["missing"]),
        truth["timed"],
        truth.get("missing_events", {}),
        truth.get("is_synthetic", False),
        truth.get("is_learnt", False),
        truth.get("is_source", False),
    )
    return SystemOutput(_events(header["events"]), ranked), reference


def _events(rows: Mapping[str, list[list[object]]]) -> EventsByClip:
    return {name: list(map(Event._make, events)) for name, events in rows.items()}
