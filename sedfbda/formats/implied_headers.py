"""The columns of the tables that have no header: those of Audacity, sed_eval, ELAN and Sonic Visualiser."""

import math
from collections.abc import Sequence
from pathlib import Path

from sedfbda.audio import clip_id
from sedfbda.errors import InputError
from sedfbda.formats.numbers import is_number, parse_number

_REGION_HEADER = ["onset", "value", "duration", "event_label"]
_ROUNDING_SECONDS = 0.011


def infer_header(cells: list[str], separator: str) -> list[str] | None:
    """Return the columns of a data row, or None if `cells` is not one."""
    numbers = [is_number(cell) for cell in cells[:4]]
    if numbers[:2] == [True, True]:
        return ["onset", "offset", "event_label", *_infer_confidence_column(cells[2:], separator)]
    has_audio_suffix = bool(cells) and clip_id(cells[0]) != cells[0]
    if not has_audio_suffix and separator != " " and (header := _infer_elan_header(cells)):
        return header
    is_file = len(cells) > 2 and (has_audio_suffix or (separator == "\t" and any(cells[3:])))
    if is_file and numbers[1:3] == [True, True]:
        return ["filename", "onset", "offset", "event_label", *_infer_confidence_column(cells[3:], separator)]
    if has_audio_suffix and numbers[2:] == [True, True]:
        return ["filename", "scene", "onset", "offset", "event_label", "source", "identifier"]
    return None


def _infer_confidence_column(cells: list[str], separator: str) -> list[str]:
    """The column after the label, if that holds a number from 0 to 1. Between spaces, `call 1` is one label."""
    cells = [cell for cell in cells if cell]
    if len(cells) != 2 or is_number(cells[0]) or (separator == " " and cells[1].isdigit()):
        return []
    value = parse_number(cells[1])
    return ["confidence"] if value is not None and 0 <= value <= 1 else []


def _infer_elan_header(cells: list[str]) -> list[str] | None:
    """Tier, optional participant, begin, end, optional duration, and text. Each time has one to three formats."""
    if len(cells) < 5 or not cells[0] or is_number(cells[0]):
        return None
    prefix = ["tier"] if is_number(cells[1]) else ["tier", "participant"]
    values = [parse_number(cell) for cell in cells[len(prefix) :]]
    for time_names in (("onset", "offset", "duration"), ("onset", "offset")):
        for format_count in (3, 2, 1):
            time_count = len(time_names) * format_count
            times = [value for value in values[:time_count] if value is not None]
            if len(times) < time_count or len(values) == time_count:
                continue
            is_distinctive = len(time_names) == 3 or format_count > 1 or not cells[1]
            if is_distinctive and _are_elan_times(times, format_count):
                time_columns = [column for name in time_names for column in (name, *[""] * (format_count - 1))]
                has_filename = any(cell.lower().endswith(".eaf") for cell in cells)
                return [*prefix, *time_columns, "event_label", *["filename", ""] * has_filename]
    return None


def _are_elan_times(times: list[float], format_count: int) -> bool:
    """Whether each time is repeated in seconds or milliseconds, and a duration equals end minus begin."""
    for index, time in enumerate(times):
        seconds = times[index - index % format_count]
        if not (_is_close(time, seconds) or _is_close(time / 1000, seconds)):
            return False
    onset, offset, *duration = times[::format_count]
    return not duration or _is_close(offset - onset, duration[0])


def _is_close(first_seconds: float, second_seconds: float) -> bool:
    return math.isclose(first_seconds, second_seconds, abs_tol=_ROUNDING_SECONDS)


def _is_region_row(cells: list[str]) -> bool:
    """Three numbers are followed by text, or the third is fractional and so is not a class index."""
    label = "".join(cells[3:4])
    return not is_number(label) if label else not (parse_number(cells[2]) or 0.0).is_integer()


def infer_region_header(rows: Sequence[list[str]], separator: str, path: Path) -> list[str] | None:
    """Return the columns of a Sonic Visualiser region layer, or None if `rows` are Audacity's."""
    regions = [cells for cells in rows if len(cells) > 2 and all(map(is_number, cells[:3]))]
    if separator == " " or not any(map(_is_region_row, regions)):
        return None
    if separator == "," and all(cell.isdigit() for cells in regions for cell in cells[:3]):
        return None  # a comma may be a decimal mark
    starts, values, durations = ([parse_number(cells[column]) or 0.0 for cells in regions] for column in range(3))
    triples = list(zip(starts, values, durations, strict=True))
    is_consistent = all(_is_close(start + duration, value) for start, value, duration in triples)
    may_be_offsets = all(start < value for start, value, _ in triples) and len(set(values)) > 1
    may_be_indexed = all(value < duration for _, value, duration in triples) and len(set(values)) > 1
    may_be_indexed &= all(start.is_integer() for start in starts)
    if (may_be_offsets or may_be_indexed) and not is_consistent:
        raise InputError(
            f"{path} has no header, and its three numeric columns are ambiguous. "
            "Add a header row, such as TIME, VALUE, DURATION, LABEL for Sonic Visualiser's regions."
        )
    return _REGION_HEADER
