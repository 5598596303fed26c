"""The embeddings that a user asks for, and those that a file describes."""

import copy
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor

from sedfbda.errors import InputError
from sedfbda.models.encoders.arrays import ArrayEmbedder
from sedfbda.models.encoders.chunks import EncoderEmbedder
from sedfbda.models.encoders.interface import Embedder, Encoder
from sedfbda.models.encoders.loading import load_pretrained, stored_pretrained
from sedfbda.models.own_classes import own_module, require_same_probe


@dataclass(frozen=True)
class EncoderSettings:
    """What the network hears beside its log-mel. The default is nothing.

    Args:
        name: A Whisper, wav2vec2 or AST model: its folder, or its id on the Hugging Face hub, which is then asked.
        layers: Those whose outputs are kept, counted from 1. By default as many as fit in 173 MB an hour.
        module: An encoder of your own, in place of `name`.
        embeddings: A folder with a .npy file of (rows, channels) for each recording, in place of an encoder.
        frame_rate: Rows a second in those files.
        device: Where the encoder runs. By default on a GPU, if there is one.
    """

    name: str | None = None
    layers: list[int] | None = None
    module: Encoder | None = None
    embeddings: str | None = None
    frame_rate: float | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        if self.layers is not None and self.name is None:
            raise InputError("data.encoder.layers needs data.encoder.name, as encoder.yaml gives.")
        if self.frame_rate is not None and self.embeddings is None:
            raise InputError("data.encoder.frame_rate needs data.encoder.embeddings, the arrays' folder.")

    @property
    def are_empty(self) -> bool:
        return self.name is None and self.module is None and self.embeddings is None

    def embedder(self) -> Embedder | None:
        if self.embeddings is not None:
            if self.frame_rate is None:
                raise InputError("data.encoder.embeddings needs data.encoder.frame_rate, the arrays' rows a second.")
            return ArrayEmbedder(self.frame_rate, self.embeddings)
        if self.module is not None:
            return EncoderEmbedder(copy.deepcopy(self.module))
        return None if self.name is None else EncoderEmbedder(load_pretrained(self.name, self.layers))


def stored_embedder(description: dict[str, Any] | None, tensors: dict[str, Tensor]) -> Embedder | None:
    """From an embedder's `description` and `tensors`."""
    if description is None:
        return None
    if "class" in description:
        encoder = cast(Encoder, own_module(description, "encoder"))
        encoder.load_state_dict(tensors)
        embedder = EncoderEmbedder(encoder)
        require_same_probe(embedder.description()["probe"], description["probe"], encoder)
        return embedder
    if description["family"] == "arrays":
        return ArrayEmbedder(description["frame_rate"], channels=int(description["channels"]))
    return EncoderEmbedder(stored_pretrained(description, tensors))
