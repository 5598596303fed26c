"""Time-stamped annotations: the intermediate form that the readers of strong labels share."""

import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from sedfbda.errors import InputError, first_few
from sedfbda.events import MAX_SECONDS, Event, Span
from sedfbda.formats.columns import Columns, column_key, how_to_name
from sedfbda.formats.label_set import Labels

log = logging.getLogger(__name__)

POINT_SECONDS = 0.001  # the duration of an annotation whose onset equals its offset
_COMMENT_TIER = re.compile("(note|comment|remark)s?")


class Annotation(NamedTuple):
    """An interval of a clip. An empty `label` marks unlabeled time."""

    clip: str
    onset: float
    offset: float
    label: str
    location: str  # within the file, such as "line 3"
    channel: int | None = None  # counted from 1; None applies to every channel


def validate_interval(onset: float, offset: float, origin: str) -> Span:
    """Return the interval, extended to at least `POINT_SECONDS`. `origin` prefixes the error messages."""
    if math.isnan(onset) or math.isnan(offset):
        raise InputError(f"{origin}: onset and offset must be numbers, got {onset} and {offset}.")
    if onset < 0:
        raise InputError(f"{origin}: the event starts at {onset:g} s, before the recording does. Correct its onset.")
    if offset < onset:
        raise InputError(f"{origin}: the event ends at {offset:g} s, before its start at {onset:g} s. Correct them.")
    if offset > MAX_SECONDS:
        raise InputError(
            f"{origin}: the event ends at {offset:g} s, past the limit of 115 days. Give times in seconds."
        )
    return onset, max(offset, onset + POINT_SECONDS)


def add_annotations(
    labels: Labels, annotations: Iterable[Annotation], path: Path, channel: int | None = None
) -> Labels:
    """Add the annotations of the file at `path` to `labels`, except those on a channel other than `channel`."""
    unlabeled_locations, point_locations, excluded_count = [], [], 0
    for annotation in annotations:
        origin = f"{path}, {annotation.location}"
        onset, offset = validate_interval(annotation.onset, annotation.offset, origin)
        label = unicodedata.normalize("NFC", annotation.label.strip())
        labels.events.setdefault(annotation.clip, [])
        if channel is not None and annotation.channel not in (None, channel):
            excluded_count += 1
            continue
        if label:
            labels.add(annotation.clip, Event(onset, offset, label), origin)
        else:
            labels.unnamed.setdefault(annotation.clip, []).append((onset, offset))
            unlabeled_locations.append(annotation.location)
        if offset == onset + POINT_SECONDS:
            point_locations.append(annotation.location)
    if unlabeled_locations:
        log.warning(f"{path}, {first_few(unlabeled_locations)}: no label, so that time counts as unlabelled.")
    if point_locations:
        log.warning(f"{path}, {first_few(point_locations)}: a point in time, taken as an event of 1 ms.")
    if excluded_count:
        log.info(f"{path}: excluded {excluded_count} annotations that are not on channel {channel}.")
    return labels


def select_tiers(tiers: Mapping[str, Sequence[Annotation]], columns: Columns, path: Path) -> list[Annotation]:
    """Return the annotations of the tier that `columns.label` names, or else of every tier except comments."""
    names = [name for name in tiers if column_key(name) == columns.key("label")]
    if not names:
        populated_names = [name for name in tiers if tiers[name]]
        names = [name for name in populated_names if not _COMMENT_TIER.fullmatch(column_key(name))] or populated_names
    if len(names) > 1:
        log.info(f"{path}: reading tiers {first_few(names)}. To select one, use {how_to_name('label')}.")
    return [annotation for name in names for annotation in tiers[name]]


@contextmanager
def report_parse_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert the errors that malformed content causes into an `InputError`."""
    try:
        yield
    except InputError, OSError:
        raise
    except Exception as error:  # pympi raises the base class
        raise InputError(
            f"{path} is not a valid {format_name} file ({type(error).__name__}: {error}). Export it again."
        ) from None
