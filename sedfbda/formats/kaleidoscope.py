"""Kaleidoscope's id.csv and cluster.csv, and BirdNET's output in that layout. `OFFSET` is the onset."""

from dataclasses import replace
from pathlib import PureWindowsPath

from sedfbda.formats.annotations import Annotation, add_annotations
from sedfbda.formats.columns import column_key
from sedfbda.formats.label_columns import Times, label_column
from sedfbda.formats.label_format import LabelFormat
from sedfbda.formats.label_set import Labels
from sedfbda.formats.table import Row, Table

_NO_EVENT, _UNIDENTIFIED = "noise", "noid"


def is_kaleidoscope_table(table: Table) -> bool:
    return {"infile", "offset", "duration"} <= set(table.keys)


def read_kaleidoscope_table(table: Table, source: LabelFormat) -> Labels:
    """`MANUAL ID` overrides the automatic ID. In a table that has manual IDs, the other rows are unverified."""
    table.require_no_extra_cells()
    times = Times(replace(table, named=replace(table.named, onset="offset", offset=None)))
    automatic_column = _find_automatic_column(table)
    manual_ids = [table.get_cell(row, "manualid") for row in table.rows]
    uses_automatic_ids = source.are_detections or not any(manual_ids) or table.named.key("label") in table.keys
    labels, annotations, verified_clips = Labels("strong"), [], set()
    for row, manual_id in zip(table.rows, manual_ids, strict=True):
        clip = _get_clip(table, row)
        labels.events[clip] = []
        automatic_id = row.cells[automatic_column] if uses_automatic_ids and automatic_column is not None else ""
        row_ids = automatic_id if table.named.key("label") in table.keys else manual_id or automatic_id
        if manual_id:
            verified_clips.add(clip)
        channel_index = table.get_cell(row, "channel")
        channel = int(channel_index) + 1 if channel_index.isdecimal() else None
        for row_id in row_ids.split(",") if row_ids == manual_id else [row_ids]:
            if column_key(row_id) != _NO_EVENT:
                label = "" if column_key(row_id) == _UNIDENTIFIED else row_id
                annotations.append(Annotation(clip, *times.span(row), label, f"line {row.line}", channel))
    if table.matching("manualid|autoid|top1match|confidence"):
        labels.uncorrected_clips = labels.events.keys() - verified_clips
    return add_annotations(labels, annotations, table.path, source.channel)


def _find_automatic_column(table: Table) -> int | None:
    automatic_columns = table.matching("autoid|top1match")
    if automatic_columns and table.named.key("label") not in table.keys:
        return automatic_columns[0]
    column = label_column(table)
    return column if column is not None or "manualid" in table.keys else table.column("label")


def _get_clip(table: Table, row: Row) -> str:
    if not (filename := table.get_cell(row, "infile")):
        raise table.error(row, "`IN FILE` is empty.")
    return PureWindowsPath(table.get_cell(row, "folder"), filename).as_posix()
