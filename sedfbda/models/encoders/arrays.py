"""Embeddings that were made elsewhere, as a NumPy file for each recording."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sedfbda.audio import Recording, Waveform
from sedfbda.audio.finding import visible_files
from sedfbda.errors import InputError, first_few
from sedfbda.files import PathLike, absolute
from sedfbda.formats.names import loose_name
from sedfbda.models.encoders.interface import Embedder

PIECE_ROWS = 1024
SLACK_SECONDS, SLACK_ROWS = 0.5, 2  # an array's length may differ from its recording's by both together
PADDED_SECONDS = 10  # the DCASE baseline pads shorter clips to this
HOW_TO_GIVE = "Give their folder with --embeddings, or in training with --data.encoder.embeddings."


class ArrayEmbedder(Embedder):
    """Reads (rows, channels) from the .npy file whose path in `folder` is the longest ending of the recording's.

    Args:
        frame_rate: Rows a second.
        folder: Where the arrays are. A model file does not record it.
        channels: By default those of the first array.
    """

    def __init__(self, frame_rate: float, folder: PathLike | None = None, channels: int | None = None) -> None:
        if not 0.01 <= frame_rate <= 1000:
            raise InputError("The embeddings' frame_rate must be from 0.01 to 1,000 rows a second.")
        self.frame_rate, self.row_seconds, self.folder = float(frame_rate), 1 / frame_rate, folder
        self._files = {} if folder is None else _arrays_in(Path(folder))
        self._owners = defaultdict[Path | None, set[str]](set)
        self.channels = channels or _opened(next(iter(self._files.values()))).shape[1]

    def in_folder(self, folder: PathLike | None) -> ArrayEmbedder:
        if folder is None and self.folder is None:
            raise InputError(f"The model takes embeddings that are made elsewhere. {HOW_TO_GIVE}")
        return self if folder is None else ArrayEmbedder(self.frame_rate, folder, self.channels)

    def expect(self, recordings: Iterable[Path]) -> None:
        for recording in recordings:
            self._owners[self._match(recording)].add(str(absolute(recording)))

    def file_for(self, recording: Path) -> Path:
        file = self._match(recording)
        if file is None:
            raise InputError(f"{self.folder} has no embeddings for {recording}. Save them as {recording.stem}.npy.")
        if len(self._owners[file]) > 1:
            owners = first_few(sorted(self._owners[file]), 2)
            raise InputError(f"{file} could belong to any of {owners}. Sort the arrays into their folders.")
        return file

    def _match(self, recording: Path) -> Path | None:
        parts = loose_name(str(absolute(recording))).split("/")
        endings = ("/".join(parts[depth:]) for depth in range(len(parts)))
        return next((self._files[ending] for ending in endings if ending in self._files), None)

    def rows(self, sound: Recording | Waveform, device: torch.device) -> Iterator[Tensor]:
        if not isinstance(sound, Recording):
            raise InputError("The model finds its embeddings by a recording's name. Give a file, not an array.")
        file = self.file_for(sound.path)
        rows, channels = _opened(file).shape
        if channels != self.channels:
            raise InputError(f"{file} has the shape ({rows}, {channels}). Save it as (rows, {self.channels}).")
        self._require_whole(file, rows, sound)
        for first in range(0, rows, PIECE_ROWS):
            piece = torch.from_numpy(_opened(file)[first : first + PIECE_ROWS].astype(np.float32)).half()
            if not piece.isfinite().all():
                raise InputError(f"{file} holds values that are NaN or beyond 65,504. Make it again, or scale it.")
            yield piece.to(device)

    def _require_whole(self, file: Path, rows: int, sound: Recording) -> None:
        seconds, slack = rows * self.row_seconds, SLACK_SECONDS + SLACK_ROWS * self.row_seconds
        is_padded = sound.duration < PADDED_SECONDS and abs(seconds - PADDED_SECONDS) < 0.25
        if is_padded or abs(seconds - sound.duration) <= slack:
            return
        for _ in sound.blocks(sound.rate):  # until then, its duration is an estimate
            pass
        if abs(seconds - sound.duration) > slack:
            raise InputError(
                f"{file} has {rows} rows, or {seconds:.1f} s at {self.frame_rate:g} a second, but {sound.path} lasts "
                f"{sound.duration:.1f} s. Check the frame_rate, and that the shape is (rows, channels)."
            )

    def description(self) -> dict[str, Any]:
        return {"family": "arrays", "frame_rate": self.frame_rate, "channels": self.channels}

    @property
    def key(self) -> str:
        return repr(self.description())


def _arrays_in(folder: Path) -> dict[str, Path]:
    """By the `loose_name` of the recording that each is named after."""
    files: dict[str, Path] = {}
    for file in visible_files(folder) if folder.is_dir() else ():
        name = loose_name(file.relative_to(folder).with_suffix("").as_posix())
        if file.suffix.lower() == ".npy" and files.setdefault(name, file) != file:
            raise InputError(f"{files[name]} and {file} are named after the same recording. Remove one.")
    if not files:
        raise InputError(f"{folder} holds no .npy files. Give a folder with an array for each recording.")
    return files


def _opened(file: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(file, "r")
    except ValueError, EOFError:
        raise InputError(f"{file} is damaged, or is not an array of numbers. Write it with numpy.save.") from None
    if array.ndim != 2 or not array.size or array.dtype.kind not in "fiu":
        raise InputError(f"{file} holds {array.dtype} of shape {array.shape}. Save numbers as (rows, channels).")
    return array
