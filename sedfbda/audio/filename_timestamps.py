"""Timestamps in file names, and the options that describe them."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from itertools import combinations
from pathlib import Path
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from sedfbda.errors import InputError
from sedfbda.files import absolute

_TIMESTAMP = re.compile(
    r"""(?<!\d)(?P<year>(19|20)\d\d)(?P<dash>[-_.]?)(?P<month>\d\d)(?P=dash)(?P<day>\d\d)
    ([T_$ -]?|-birdnet-)
    (?P<hour>\d\d)(?P<colon>[-_.:]?)(?P<minute>\d\d)(?P=colon)(?P<second>\d\d)
    (?P<fraction>[.,]\d{1,6}|[_-]?\d{3}(?!(?i:k|hz)))?
    (?!\d|[_ ]?[AaPp][Mm](?![A-Za-z]))
    (?:(?P<utc>Z(?![A-Za-z\d+-])|[_ ]?UTC(?![A-Za-z]|[_ ]?[\d+-]))
    |[_ ]?\(?(?P<offset>
        (UTC[_ ]?)?[+-](0\d|1[0-4]):?(00|30|45)
        |(UTC[_ ]?[+-]|\+)(1[0-4]|0?\d)(:(30|45))?
    )(?!\d))?""",
    re.VERBOSE,
)
_SOUNDTRAP = re.compile(r"\d+\.(\d{12})\.")  # serial number, then yymmddHHMMSS
_UTC_OFFSET = re.compile(r"(?:UTC[_ ]?)?([+-])(1[0-4]|0?\d)(?::?([0-5]\d))?")


def parse_filename_timestamp(name: str) -> datetime | None:
    """Recognize SoundTrap names, and names with a four-digit year first."""
    with suppress(ValueError):
        if match := _SOUNDTRAP.match(name):
            return datetime.strptime(match[1], "%y%m%d%H%M%S")
        if match := _TIMESTAMP.search(name):
            fraction = (match["fraction"] or "0").lstrip(".,_-")
            text = "{year}-{month}-{day}T{hour}:{minute}:{second}".format(**match.groupdict())
            zone = "UTC" if match["utc"] else match["offset"]
            return datetime.fromisoformat(f"{text}.{fraction}").replace(tzinfo=parse_timezone(zone) if zone else None)
    return None


def parse_recorder_name(name: str) -> str:
    """The prefix before the timestamp, such as a Song Meter's name."""
    match = _TIMESTAMP.search(name)
    return name[: match.start()].strip("_- .") if match else ""


def parse_custom_timestamp(path: Path, timestamp_format: str) -> datetime | None:
    """Parse the longest matching substring of the name. Each `/` in the format includes one parent directory."""
    text = "/".join(absolute(path).parts[-1 - timestamp_format.count("/") :])
    boundaries = [0, *(token.end() for token in re.finditer(r"\d+|\D", text))]  # never inside a number
    substrings = (text[start:end] for start, end in combinations(boundaries, 2))
    for substring in sorted(substrings, key=len, reverse=True):
        with suppress(ValueError):
            return datetime.strptime(substring, timestamp_format)
    return None


def validate_timestamp_format(timestamp_format: str) -> None:
    example = datetime(2024, 11, 23, 17, tzinfo=UTC)
    with suppress(ValueError, re.PatternError):
        if datetime.strptime(example.strftime(timestamp_format), timestamp_format).replace(tzinfo=UTC) == example:
            return
    raise InputError(
        f"--timestamp-format {timestamp_format!r} must be a strptime pattern with the year, month, day and hour, "
        "such as %d-%m-%Y_%H%M%S."
    )


def parse_timezone(text: str) -> tzinfo:
    """Accept an IANA name or a UTC offset."""
    if text.upper() in ("UTC", "Z"):
        return UTC
    if match := _UTC_OFFSET.fullmatch(text):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    try:
        return ZoneInfo(text)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise InputError(f"--timezone {text!r} is unknown. Use a name such as Europe/Paris, or UTC+2.") from None
