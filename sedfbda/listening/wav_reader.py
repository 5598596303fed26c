"""Separating samples from metadata in a WAV stream, whose declared size may be a placeholder."""

import math
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO

from sedfbda.audio import headers
from sedfbda.audio.time_expansion import parse_time_expansion
from sedfbda.errors import InputError

MAX_METADATA_BYTES = 2**24  # of one chunk
READ_BYTES = 2**15
CHUNK_PREFIX_BYTES = 9  # a byte of padding, the ID and the size


class WavReader:
    """An unseekable file for FFmpeg, without the chunks that follow a WAV's samples. Other formats pass unchanged.

    Whatever else follows the declared size is taken for further samples.

    Attributes:
        time_expansion: The factor that GUANO metadata has declared so far.
    """

    def __init__(self, file: BinaryIO, source_name: str) -> None:
        self._file, self._source_name = file, source_name
        self.time_expansion: float | None = None
        self._format_chunk: bytes | None = None
        self._input, self._output = bytearray(), b""
        self._parts = filter(None, self._iterate_parts())

    def read(self, size: int) -> bytes:
        available = self._output or next(self._parts, b"")
        self._output = available[size:]
        return available[:size]

    def _iterate_parts(self) -> Iterator[bytes]:
        yield (riff_header := self._read_exactly(12))
        if not re.fullmatch(b"RIFF....WAVE", riff_header, re.DOTALL):
            yield from self._iterate_bytes(math.inf)
            return
        has_samples = False
        while prefix := self._peek(CHUNK_PREFIX_BYTES):
            if has_samples and headers.starts_tag(prefix):
                return
            if has_samples and not _starts_chunk(prefix):
                break
            padding = self._read_exactly(prefix.startswith(b"\0"))
            chunk_header = self._read_exactly(8)
            chunk_id, size = struct.unpack("<4sI", chunk_header.ljust(8, b"\0"))
            if not has_samples:
                yield padding + chunk_header
            if chunk_id == b"data":
                has_samples = True
                yield from self._iterate_bytes(size)
            elif size > MAX_METADATA_BYTES and chunk_id != b"RIFF":
                raise InputError(f"{self._source_name} has a metadata chunk larger than the limit of 16 MiB.")
            else:  # a further WAV's chunks lie within its RIFF chunk, after the form type
                content = self._read_exactly(4 if chunk_id == b"RIFF" else size)
                self._parse_metadata(chunk_id, content)
                if not has_samples:
                    yield content
        yield from self._iterate_bytes(math.inf)

    def _parse_metadata(self, chunk_id: bytes, content: bytes) -> None:
        if chunk_id == b"guan":
            self.time_expansion = parse_time_expansion(content, self._source_name)
        if chunk_id == b"fmt ":
            if self._format_chunk not in (None, content):
                raise InputError(f"{self._source_name} goes on with a WAV of another format. Send them one by one.")
            self._format_chunk = content

    def _iterate_bytes(self, size: float) -> Iterator[bytes]:
        """Up to `size` bytes, as they arrive."""
        while size and self._peek(1):
            content = self._read_exactly(int(min(size, len(self._input))))
            size -= len(content)
            yield content

    def _read_exactly(self, size: int) -> bytes:
        content = self._peek(size)
        del self._input[:size]
        return content

    def _peek(self, size: int) -> bytes:
        """Fewer than `size` bytes only at the end."""
        while len(self._input) < size and (content := self._file.read(READ_BYTES)):
            self._input += content
        return bytes(self._input[:size])


def _starts_chunk(prefix: bytes) -> bool:
    is_audio_chunk = prefix.removeprefix(b"\0").startswith((b"RIFF", b"data"))  # of any size
    return is_audio_chunk or headers.starts_metadata(prefix, MAX_METADATA_BYTES)
