"""Where a file's header and its content disagree, as after a power loss or a broken copy."""

import io
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import av

SLACK_BYTES = 1024  # writers miscount their own header, or pad the file, by less than this
_LARGEST_HEADER_BYTES = 2**12
_PLACEHOLDER_BYTES = 2**31 - 2**24  # a recorder that streams writes a size near 2 or 4 GiB
_PLAIN_FORMATS = {"wav", "w64", "aiff", "caf", "au"}  # the samples lie end to end
_FORMATS_WITH_A_LENGTH = {"wav", "aiff", "au", "mov", "matroska", "mp3"}  # FLAC's is often false


class StatedPart(io.FileIO):
    """A file that ends, if it is a WAV, where its header says.

    FFmpeg would take what follows for chunks, and needs minutes for a gigabyte of zeros.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.end = super().seek(0, os.SEEK_END)
        super().seek(0)
        magic, promised, kind = struct.unpack("<4sI4s", super().read(12).ljust(12))
        if (magic, kind) == (b"RIFF", b"WAVE") and _LARGEST_HEADER_BYTES < promised < 2**32 - 1:
            self.end = min(self.end, promised + SLACK_BYTES)
        super().seek(0)

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self.end - self.tell())
        return super().read(left if size is None or size < 0 else min(size, left))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return super().seek(self.end + offset) if whence == os.SEEK_END else super().seek(offset, whence)


def packets_past_the_header(path: Path, container: str, last: av.Packet, frame_bytes: int) -> Iterator[av.Packet]:
    """The samples after `last`, where the header's size ends too soon: it is stale, or has wrapped at 4 GiB."""
    if container not in _PLAIN_FORMATS or not frame_bytes or last.pos is None:
        return
    end = last.pos + last.size
    remaining = path.stat().st_size - end
    with path.open("rb") as file:
        file.seek(end)
        if remaining < SLACK_BYTES or starts_metadata(file.read(9), remaining):
            return
        file.seek(end - last.size % frame_bytes)
        while len(content := file.read(frame_bytes * max(1, 2**18 // frame_bytes))) >= frame_bytes:
            yield av.Packet(content[: len(content) - len(content) % frame_bytes])


def holds_tags(packet: av.Packet) -> bool:
    """Such a packet cannot be decoded, but is no damage: it lies between two joined MP3s."""
    return bool(re.search(b"ID3|TAG", bytes(packet)))


def starts_tag(start: bytes) -> bool:
    """An ID3 or APE tag, which some programs append to any format."""
    return start.lstrip(b"\0").startswith((b"ID3", b"TAG", b"APETAGEX"))


def starts_metadata(start: bytes, remaining: int) -> bool:
    """A tag, or a chunk: perhaps a byte of padding, a name of four letters, and a size that the file has room for."""
    chunk = re.match(rb"\0?[\w ]{4}(.{4})", start, re.DOTALL)
    if chunk is None:
        return starts_tag(start)
    return min(int.from_bytes(chunk[1], "little"), int.from_bytes(chunk[1], "big")) <= remaining + SLACK_BYTES


def origin_seconds(container: av.container.InputContainer) -> float:
    """The timestamp of the file's start. A FLAC that knows its length starts at zero, unless frames are lost."""
    is_whole_flac = container.format.name == "flac" and container.duration
    return 0.0 if is_whole_flac else (container.start_time or 0) / av.time_base


def promised_seconds(container: av.container.InputContainer, stream: av.AudioStream) -> float | None:
    """The length that the header states. FFmpeg's guess from the size and the first bit rate is no promise."""
    kind = container.format.name.split(",")[0]
    clock = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", ""))
    if kind == "matroska" and clock:
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3]) - origin_seconds(container)
    if kind not in _FORMATS_WITH_A_LENGTH or (stream.duration is None and len(container.streams) > 1):
        return None
    seconds = estimated_seconds(container, stream)
    is_guess = kind == "mp3" and seconds * (stream.codec_context.bit_rate or 0) / 8 < 1.01 * (container.size or 0)
    return None if is_guess else seconds


def estimated_seconds(container: av.container.InputContainer, stream: av.AudioStream) -> float:
    if stream.duration and stream.time_base:
        return max(0.0, float(stream.duration * stream.time_base))
    return max(0.0, (container.duration or 0) / av.time_base)


def is_big_endian_wav(path: Path) -> bool:
    """FFmpeg reads its header, but takes its samples for little-endian."""
    with path.open("rb") as file:
        return file.read(4) == b"RIFX"


def ends_wrongly(path: Path) -> bool:
    """Whether a WAV is smaller than it says or has another after it, or an Ogg stops within a page."""
    size = path.stat().st_size
    with path.open("rb") as file:
        magic, promised = struct.unpack("<4sI", file.read(8).ljust(8))
        if magic == b"RIFF":
            file.seek(8 + promised)
            return (
                bool(re.match(b"RIFF....WAVE", file.read(12), re.DOTALL))
                or size + SLACK_BYTES < promised < _PLACEHOLDER_BYTES
            )
        if magic != b"OggS":
            return False
        file.seek(max(0, size - 2**16))
        page = file.read().rpartition(b"OggS")[2]
    segments = int.from_bytes(page[22:23])
    return len(page) < 23 + segments + sum(page[23 : 23 + segments])
