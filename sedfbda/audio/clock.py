"""The start time of a recording, resolved from its metadata and its file name."""

from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from typing import NamedTuple

from sedfbda.audio.filename_timestamps import parse_custom_timestamp, parse_filename_timestamp
from sedfbda.audio.metadata_timestamps import has_discontinuous_time, read_bext_timestamp, read_recorder_timestamps
from sedfbda.audio.recording import Recording

TOLERANCE = timedelta(seconds=1)  # sources differ in precision
UNSET_CLOCK_YEAR = 1970


class StartTime(NamedTuple):
    time: datetime | None
    has_conflict: bool = False  # whether another source gives a different time


@dataclass(frozen=True)
class TimestampOptions:
    """`format` is a `strptime` pattern for file names. `timezone` applies to naive times, and converts the others."""

    format: str | None = None
    timezone: tzinfo | None = None


def resolve_start_time(recording: Recording, options: TimestampOptions = TimestampOptions()) -> StartTime:
    """The time is None if no source has one, or if offsets in the file do not map to clock time."""
    custom_time = parse_custom_timestamp(recording.path, options.format) if options.format else None
    filename_time = custom_time or parse_filename_timestamp(recording.path.name)
    if has_discontinuous_time(recording, has_filename_time=filename_time is not None):
        return StartTime(None)
    recorder_times = read_recorder_timestamps(recording)
    candidates = [*recorder_times, filename_time, read_bext_timestamp(recording.path)]
    times = [time for time in candidates if time and time.year != UNSET_CLOCK_YEAR]
    if not times:
        return StartTime(None)
    zone = next((time.tzinfo for time in times if time.tzinfo), options.timezone)

    def localize(time: datetime) -> datetime:
        return time if time.tzinfo else time.replace(tzinfo=zone)

    start = localize(times[0])
    # A segment cut from a longer file keeps that file's metadata, which is earlier than the time in its own name.
    if filename_time and (custom_time or localize(filename_time) > start):
        start = localize(filename_time)
    has_conflict = any(abs(localize(time) - start) > TOLERANCE for time in times)
    return StartTime(start.astimezone(options.timezone) if options.timezone else start, has_conflict)


def start_of(recording: Recording) -> datetime | None:
    """The start time under the default options."""
    return resolve_start_time(recording).time


def clock_text(start: datetime, seconds: float) -> str:
    """ISO 8601 with milliseconds."""
    return (start + timedelta(milliseconds=round(1000 * seconds))).isoformat(timespec="milliseconds")
