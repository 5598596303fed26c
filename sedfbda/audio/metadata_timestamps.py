"""Timestamps in GUANO, AudioMoth and BWF metadata."""

import mmap
import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from sedfbda.audio.recording import Recording
from sedfbda.audio.wav_chunks import read_chunk

_AUDIOMOTH_TIMESTAMP = re.compile(
    r"Recorded at (\d\d:\d\d:\d\d(?:\.\d+)?) (\d\d)/(\d\d)/(\d{4}) \(UTC(?:([+-])(\d\d?)(?::(\d\d))?)?\)"
)
_TRIGGERED_FILENAME = re.compile(r"\d{6}T\.wav$", re.IGNORECASE)
_TRIGGERED_COMMENT = re.compile(r"amplitude threshold|frequency trigger", re.IGNORECASE)
# An AudioMoth replaces each silence by its length, as 32 samples of +1 or -1 with the high bits last, and 224 zeros.
_SILENCE_MARKER = b"\xff" * 16 + bytes(448)
_BEXT_ORIGINATION = slice(320, 338)  # yyyy-mm-ddhh:mm:ss, with any separators


def read_recorder_timestamps(recording: Recording) -> list[datetime]:
    """GUANO's timestamp, then that of an AudioMoth comment, where they are present and valid."""
    texts = []
    guano_timestamp = _read_guano(recording.path).get("Timestamp", "")
    if re.match(r"\d{4}-\d\d-\d\d[T ]\d", guano_timestamp):
        texts.append(re.sub(r"(?<=[+-])(?=\d:\d\d$)", "0", guano_timestamp))  # some recorders write -4:00
    if match := _AUDIOMOTH_TIMESTAMP.search(" ".join(recording.tags.values())):
        time, day, month, year, sign, hours, minutes = match.groups("")
        texts.append(f"{year}-{month}-{day}T{time}{sign or '+'}{hours:0>2}:{minutes:0>2}")
    timestamps = []
    for text in texts:
        with suppress(ValueError):
            timestamps.append(datetime.fromisoformat(text))
    return timestamps


def read_bext_timestamp(path: Path) -> datetime | None:
    digits = re.sub(rb"\D", b"", read_chunk(path, b"bext")[_BEXT_ORIGINATION]).decode()
    with suppress(ValueError):
        return datetime.fromisoformat(f"{digits[:8]}T{digits[8:]}")
    return None


def has_discontinuous_time(recording: Recording, has_filename_time: bool) -> bool:
    """Whether offsets in the file differ from elapsed clock time, as in a triggered recording."""
    guano = _read_guano(recording.path)
    if _TRIGGERED_FILENAME.search(recording.path.name):
        return True
    has_trigger_comment = _TRIGGERED_COMMENT.search(" ".join(recording.tags.values()))
    if not has_trigger_comment and not _TRIGGERED_FILENAME.search(guano.get("Original Filename", "")):
        return False
    # An expanded file keeps the metadata, but is named after its start time and has no silence markers.
    return not has_filename_time or _has_silence_marker(recording.path)


def _has_silence_marker(path: Path) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(_SILENCE_MARKER) >= 0


def _read_guano(path: Path) -> dict[str, str]:
    lines = read_chunk(path, b"guan").decode(errors="replace").split("\n")
    fields = (line.partition(":") for line in lines)
    return {key.strip(): value.strip(" \r\0") for key, _, value in fields}
