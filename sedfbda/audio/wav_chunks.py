"""The metadata chunks of a WAV file, which FFmpeg skips."""

import re
import struct
from pathlib import Path

MAX_CHUNK_COUNT, MAX_CHUNK_BYTES = 100, 2**20


def read_chunk(path: Path, chunk_id: bytes) -> bytes:
    """The payload of a chunk, or no bytes if it is missing or `path` is not a WAV file."""
    with path.open("rb") as file:
        is_wav = re.fullmatch(b"(RIFF|RF64|BW64)....WAVE", file.read(12), re.DOTALL)
        for _ in range(MAX_CHUNK_COUNT if is_wav else 0):
            header = file.read(8)
            if len(header) < 8:
                break
            current_id, size = struct.unpack("<4sI", header)
            if current_id == chunk_id:
                return file.read(min(size, MAX_CHUNK_BYTES))
            file.seek(size + size % 2, 1)
    return b""
