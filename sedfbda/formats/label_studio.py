"""Label Studio's exports of audio regions: JSON, JSON-MIN and CSV."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from sedfbda.audio import clip_id
from sedfbda.errors import InputError
from sedfbda.events import Span
from sedfbda.formats.annotations import Annotation, add_annotations, report_parse_errors
from sedfbda.formats.label_set import Labels
from sedfbda.formats.table import Table

type Record = dict[str, Any]

_UPLOAD_PREFIX = re.compile(r"^.*\bupload/\d+/([0-9a-f]{8}-)?")
_REGION_LIST = re.compile(r'\[\s*\{.*"start"\s*:', re.DOTALL)


def is_label_studio_record(record: Record) -> bool:
    return {"data", "annotations"} <= record.keys() or {"annotation_id", "annotator"} <= record.keys()


def is_label_studio_table(table: Table) -> bool:
    return bool(_find_region_columns(table))


def _find_region_columns(table: Table) -> list[int]:
    first_rows = (row for row in table.rows if "{" in "".join(row.cells))
    return sorted({column for row in first_rows for column, cell in enumerate(row.cells) if _REGION_LIST.match(cell)})


def read_label_studio_table(table: Table) -> Labels:
    """Read the CSV export, which is JSON-MIN with the region lists serialized into cells."""
    table.require_no_extra_cells()
    region_columns, records = _find_region_columns(table), []
    with report_parse_errors(table.path, "Label Studio"):
        for row in table.rows:
            record: Record = dict(zip(table.keys, row.cells, strict=False))
            record["annotation_id"] = record.get("annotationid", row.line)
            record |= {table.keys[column]: json.loads(row.cells[column] or "[]") for column in region_columns}
            records.append(record)
        return read_label_studio_records(records, table.path)


def read_label_studio_records(records: Iterable[Record], path: Path) -> Labels:
    """A task without a submitted annotation is unlabeled. An annotation without regions means no events."""
    annotations_by_clip: dict[str, list[Annotation]] = {}
    for record in records:
        for regions in _iterate_submissions(record):
            clip = _find_clip(record.get("data", record), path)
            annotations = _convert_regions(regions, clip)
            if annotations_by_clip.setdefault(clip, annotations) != annotations:
                raise InputError(
                    f"{path} has conflicting annotations of {clip}. "
                    "Keep one in Label Studio, or mark one as ground truth and export JSON."
                )
    if not any(annotations_by_clip.values()):
        raise InputError(f"{path} has no submitted audio regions. Export a project that uses the Labels tag.")
    labels = Labels("strong", {clip: [] for clip in annotations_by_clip})
    for annotations in annotations_by_clip.values():
        add_annotations(labels, annotations, path)
    return labels


def _iterate_submissions(record: Record) -> Iterator[list[Record]]:
    """Yield the result values of each annotator's submission."""
    if "annotations" in record:
        submissions = [submission for submission in record["annotations"] if not submission.get("was_cancelled")]
        ground_truth = [submission for submission in submissions if submission.get("ground_truth")]
        for submission in ground_truth or submissions:
            yield [result.get("value", {}) for result in submission["result"]]
    elif record.get("annotation_id") not in (None, ""):
        lists = [value for value in record.values() if isinstance(value, list)]
        yield [item for items in lists for item in items if isinstance(item, dict)]


def _convert_regions(values: list[Record], clip: str) -> list[Annotation]:
    """A region has one value for each control tag. Only those of a Labels tag have `labels`."""
    labels_by_interval = defaultdict[Span, list[str]](list)
    for value in values:
        if "start" in value:
            labels_by_interval[float(value["start"]), float(value["end"])] += value.get("labels", [])
    return [
        Annotation(clip, onset, offset, label, f"{clip} at {onset:g} s")
        for (onset, offset), labels in sorted(labels_by_interval.items())
        for label in sorted(labels) or [""]
    ]


def _find_clip(fields: Record, path: Path) -> str:
    names = [_convert_url(value) for value in fields.values() if isinstance(value, str) and clip_id(value) != value]
    if "audio" in fields:
        return _convert_url(fields["audio"])
    if len(names) != 1:
        raise InputError(f"{path}: a task must have one field with an audio file, found {len(names)}.")
    return names[0]


def _convert_url(url: str) -> str:
    """Return the file's path without the host, and without the prefix that Label Studio adds to an upload."""
    parts = urlsplit(url)
    local_file = parse_qs(parts.query).get("d")
    return "/" + local_file[0] if local_file else _UPLOAD_PREFIX.sub("", unquote(parts.path))
