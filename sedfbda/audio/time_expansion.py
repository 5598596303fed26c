"""Time expansion: a file that plays some factor more slowly than its sound happened, as bat detectors write it."""

import math
import re
from pathlib import Path

from sedfbda.audio.wav_chunks import read_chunk
from sedfbda.errors import InputError


def expand_sample_rate(sample_rate: int, time_expansion: float | None) -> int:
    """The rate at which the samples were recorded, given the rate at which they play."""
    return round(sample_rate * (time_expansion or 1))


def validate_time_expansion(time_expansion: float | None) -> None:
    if time_expansion is not None and not 0 < time_expansion < math.inf:
        raise InputError(f"The time expansion must be a positive factor, such as 10, not {time_expansion:g}.")


def read_time_expansion(path: Path) -> float | None:
    """The factor in a WAV file's GUANO metadata."""
    return parse_time_expansion(read_chunk(path, b"guan"), path)


def parse_time_expansion(guano: bytes, source_name: object) -> float | None:
    """The field `TE` of GUANO metadata."""
    match = re.search(r"^[ \t]*TE[ \t]*:[ \t]*([^\s\0]+)", guano.decode(errors="replace"), re.MULTILINE)
    if match is None:
        return None
    try:
        validate_time_expansion(float(match[1]))
    except ValueError, InputError:
        raise InputError(f"{source_name} has the GUANO field 'TE: {match[1]}'. Make it a positive number.") from None
    return float(match[1])
