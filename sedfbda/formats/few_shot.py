"""The tables of DCASE's few-shot bioacoustic task: a column of POS, NEG or UNK for each class."""

from sedfbda.formats.annotations import Annotation, add_annotations
from sedfbda.formats.columns import LIKELY_LABELS, Columns
from sedfbda.formats.label_columns import Times, list_clips
from sedfbda.formats.label_format import LabelFormat
from sedfbda.formats.label_set import Labels
from sedfbda.formats.table import Table

_STANDARD_KEYS = {"audiofilename", "starttime", "endtime"}
_STATES = {"POS", "NEG", "UNK"}
_QUERY_CLASS = "Q"  # the class of a submission, which has no class column


def is_few_shot_table(table: Table) -> bool:
    roles = Columns().roles_in(table.header)
    if "label" in roles or not {"onset", "offset"} <= roles:
        return False
    class_columns = _find_class_columns(table)
    if not set(table.matching(LIKELY_LABELS)) <= set(class_columns):
        return False
    is_without_states = set(table.keys) >= _STANDARD_KEYS and (not table.rows or _is_submission(table))
    return is_without_states or bool(class_columns)


def _is_submission(table: Table) -> bool:
    return set(filter(None, table.keys)) == _STANDARD_KEYS


def _find_class_columns(table: Table) -> list[int]:
    """Return the columns in which most non-empty cells are states."""
    columns = []
    for column in range(len(table.header)):
        cells = [cell.upper() for cell in table.cells(column) if cell]
        if 2 * sum(cell in _STATES for cell in cells) >= max(1, len(cells)):
            columns.append(column)
    return columns


def read_few_shot_table(table: Table, source: LabelFormat) -> Labels:
    """POS is an event of the column's class, and UNK is unlabeled time."""
    table.require_no_extra_cells()
    times, class_columns = Times(table), _find_class_columns(table)
    labels, clips, _ = list_clips(table, source.is_sidecar)
    annotations = []
    for row, clip in zip(table.rows, clips, strict=True):
        states = {table.header[column]: row.cells[column].upper() for column in class_columns} or {_QUERY_CLASS: "POS"}
        for class_name, state in states.items():
            if state and state not in _STATES:
                raise table.error(row, f"`{class_name}` must be POS, NEG or UNK, got {state!r}.")
        row_labels = [class_name for class_name, state in states.items() if state == "POS"]
        if "UNK" in states.values():
            row_labels.append("")
        annotations += [Annotation(clip, *times.span(row), label, f"line {row.line}") for label in row_labels]
    return add_annotations(labels, annotations, table.path)
