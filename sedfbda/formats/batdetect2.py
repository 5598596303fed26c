"""BatDetect2's JSON: the output of its detector and of its annotation tool."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sedfbda.formats.annotations import Annotation, add_annotations
from sedfbda.formats.label_set import Labels


def is_batdetect2_record(record: dict[str, Any]) -> bool:
    return {"id", "annotation"} <= record.keys() and not record.keys().isdisjoint({"annotated", "time_exp"})


def read_batdetect2_records(records: Iterable[dict[str, Any]], path: Path) -> Labels:
    """Each record describes one recording. Its times are real times, also if the audio is time-expanded."""
    labels = Labels("strong")
    for record in records:
        clip = str(record["id"])
        labels.events.setdefault(clip, [])
        annotations = [
            Annotation(clip, float(call["start_time"]), float(call["end_time"]), call["class"], f"{clip} call {index}")
            for index, call in enumerate(record["annotation"], start=1)
        ]
        add_annotations(labels, annotations, path)
        if not record.get("annotated") or record.get("issues"):
            labels.uncorrected_clips.add(clip)
        if float(record.get("time_exp", 1)) != 1:
            labels.real_time_durations[clip] = float(record["duration"])
    return labels
