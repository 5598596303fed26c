"""The start times in a survey's records. They can be updated without running the model again."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sedfbda.audio import Recording
from sedfbda.audio.clock import TimestampOptions, resolve_start_time
from sedfbda.audio.filename_timestamps import parse_custom_timestamp
from sedfbda.errors import first_few
from sedfbda.files import absolute
from sedfbda.surveys.records import Record, Records

log = logging.getLogger(__name__)


def add_start_time(record: Record, recording: Recording, options: TimestampOptions) -> Record:
    time, has_conflict = resolve_start_time(recording, options)
    start = time.isoformat() if time else ""
    return replace(record, start=start, has_start_conflict=has_conflict, start_key=_get_key(recording.path, options))


def update_start_times(paths: Mapping[str, Path], records: Records, options: TimestampOptions) -> bool:
    """Resolve outdated start times, warn once about conflicts, and return whether any start time is known."""
    conflicts, has_times = [], False
    for name, path in paths.items():
        record = records.read(name)
        if record is None:
            continue
        if record.start_key != _get_key(path, options):
            record = add_start_time(record, Recording(path), options)
            records.write(name, record)
        if record.has_start_conflict:
            conflicts.append(f"{name} ({record.start})")
        has_times |= bool(record.start)
    if conflicts:
        log.warning(
            f"The timestamps in the name and metadata of {len(conflicts)} recordings disagree. "
            f"These start times are used: {first_few(conflicts, 3)}. --timestamp-format selects the name's."
        )
    if options.format:
        unmatched = [name for name, path in paths.items() if not parse_custom_timestamp(path, options.format)]
        if unmatched:
            log.warning(f"--timestamp-format does not match {len(unmatched)} names: {first_few(unmatched, 3)}.")
    return has_times


def _get_key(path: Path, options: TimestampOptions) -> str:
    """Everything but the file's content that its start time depends on."""
    return ascii([str(absolute(path)), options.format, str(options.timezone)])
