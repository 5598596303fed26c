"""What an encoder is, and what gives a recording its embeddings."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from sedfbda.audio import Recording, Waveform
from sedfbda.files import PathLike

CHUNK_SECONDS = 10


class Encoder(nn.Module, ABC):
    """A frozen network from ten seconds of sound to tokens at even steps.

    Attributes:
        sample_rate: Of the sound that it takes, in Hz.
        channels: Values in a token.
        token_seconds: The step from one token to the next.
        first_token_seconds: The middle of the sound that the first token stands for.
    """

    sample_rate: int = 16_000
    channels: int
    token_seconds: float
    first_token_seconds: float

    @abstractmethod
    def forward(self, waveform: Tensor) -> Tensor:
        """(chunks, samples) -> (chunks, tokens, channels)."""


class Embedder(ABC):
    """Gives a recording rows of `channels` values, row k for the time from k to k + 1 times `row_seconds`.

    It is never trained, so the copies of a network share one.
    """

    channels: int
    row_seconds: float
    own_encoder: Encoder | None = None  # of a class that is not this package's

    @abstractmethod
    def rows(self, sound: Recording | Waveform, device: torch.device) -> Iterator[Tensor]:
        """Pieces of float16 (rows, channels), at least one row in all."""

    @property
    @abstractmethod
    def key(self) -> str:
        """Equal for two embedders only if a network can take the one's rows for the other's."""

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """For a model file, as JSON types."""

    def tensors(self) -> dict[str, Tensor]:
        """For a model file."""
        return {}

    def in_folder(self, folder: PathLike | None) -> Embedder:
        """The same, reading from `folder` if it reads files."""
        return self

    def expect(self, recordings: Iterable[Path]) -> None:  # noqa: B027
        """Note the recordings that will be asked for."""

    def file_for(self, recording: Path) -> Path | None:
        """The file that it reads for a recording, if it reads any."""
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def are_alike(one: Embedder | None, other: Embedder | None) -> bool:
    return (one and one.key) == (other and other.key)
