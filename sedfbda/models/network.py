"""The whole network: scaling, a backbone and the heads."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from sedfbda.errors import InputError
from sedfbda.models.adapter import Adapter
from sedfbda.models.crnn import CRNN
from sedfbda.models.encoders import Embedder
from sedfbda.models.heads import FBHead, SEDFBHead, SEDHead
from sedfbda.models.history import History
from sedfbda.models.own_classes import describe_own
from sedfbda.models.settings import Architecture, FrontEnd
from sedfbda.models.silence import (
    faint_noise_frames,
    fill_silence,
    present_frames,
    repeat_present,
    sounding_spectra,
    without_dither,
)

DYNAMIC_RANGE_DB = 80.0
MIN_LEVEL_KEY = "faintest_db"  # in the state dict. It is minus infinity for a network whose history has no level


class Predictions(NamedTuple):
    """A batch's embeddings and probabilities. A head that the network lacks gives None."""

    latent: Tensor  # (batch, frames, latent), ahead of the dropout
    sed: Tensor  # (batch, frames, classes)
    clip: Tensor  # (batch, classes)
    fb: Tensor | None = None  # (batch, frames, 2)
    sedfb: Tensor | None = None  # (batch, frames, classes)
    local: Tensor | None = None  # (batch, frames, local), ahead of the GRU. A user's own backbone has none

    @property
    def frames(self) -> Tensor:
        """The network's answer, (batch, frames, classes)."""
        return self.sed if self.sedfb is None else self.sedfb

    def only(self, known: Tensor) -> Predictions:
        """Zero, and so without a gradient, for the classes that are not `known`, (batch, classes)."""
        sedfb = None if self.sedfb is None else self.sedfb * known[:, None]
        return self._replace(sed=self.sed * known[:, None], clip=self.clip * known, sedfb=sedfb)

    def rows(self, *spans: slice) -> Predictions:
        """The predictions for some of the batch's clips. For adjacent `spans` they are views."""
        is_contiguous = all(earlier.stop == later.start for earlier, later in pairwise(spans))

        def select_rows(tensor: Tensor) -> Tensor:
            if is_contiguous:
                return tensor[spans[0].start : spans[-1].stop]
            return torch.cat([tensor[span] for span in spans])

        parts: list[Any] = [None if tensor is None else select_rows(tensor) for tensor in self]
        return Predictions(*parts)


def limit_dynamic_range(features: Tensor) -> Tensor:
    """Floor each window of (batch, spectra, bands) decibels below its own peak."""
    return torch.maximum(features, features.amax((1, 2), keepdim=True) - DYNAMIC_RANGE_DB)


class SEDNetwork(nn.Module):
    """Log-mel features in, predictions out.

    Args:
        classes: The sounds to detect.
        foreground: The classes that count as foreground. The rest are background.
        front_end: The features that the network takes.
        architecture: The heads, and the CRNN unless `backbone` is given.
        backbone: Any module from (batch, spectra, bands) to (batch, frames, latent) with a `latent_size` attribute.
            With an `embedder` it also takes the adapted embeddings, (batch, frames, embedding_size).
        embedder: Gives the embeddings that the network takes beside the features, if any.
    """

    band_mean: Tensor
    band_deviation: Tensor
    groups: Tensor

    def __init__(
        self,
        classes: Sequence[str],
        foreground: Sequence[str] = (),
        front_end: FrontEnd | None = None,
        architecture: Architecture | None = None,
        backbone: nn.Module | None = None,
        embedder: Embedder | None = None,
    ) -> None:
        super().__init__()
        self.classes = tuple(classes)
        self.front_end, self.architecture = front_end or FrontEnd(), architecture or Architecture()
        if isinstance(backbone, CRNN):  # a model file describes it by these settings
            self.architecture = self.architecture.around(backbone.settings)
        self.history = History()
        self.register_buffer("band_mean", torch.zeros(self.front_end.n_mels))
        self.register_buffer("band_deviation", torch.ones(self.front_end.n_mels))
        self.set_foreground(foreground)

        self.embedder = embedder
        self.adapter: Adapter | None = None
        embedding_size = self.architecture.embedding_size if embedder else 0
        if embedder:
            self.adapter = Adapter(embedder.channels, embedding_size, self.architecture.embedding_dropout)
        if backbone is None:
            backbone = CRNN(self.front_end, self.architecture, embedding_size).apply(_initialise)
        self.backbone: Any = backbone
        self.dropout = nn.Dropout(self.architecture.head_dropout)
        heads, latent_size = self.architecture.heads, cast(int, self.backbone.latent_size)
        self.sed = SEDHead(latent_size, len(classes)).apply(_initialise)
        self.fb: FBHead | None = None
        self.sedfb: SEDFBHead | None = None
        if heads in ("fb", "sedfb"):
            self.fb = FBHead(latent_size).apply(_initialise)
        if heads == "sedfb":
            self.sedfb = SEDFBHead(len(classes), self.architecture.rnn_size).apply(_initialise)

    def set_foreground(self, foreground: Sequence[str]) -> None:
        """The rest of the classes are background."""
        self.foreground = tuple(foreground)
        groups = [[name in foreground, name not in foreground] for name in self.classes]
        self.register_buffer("groups", self.band_mean.new_tensor(groups), persistent=False)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """The history's level changes the outputs, so it is part of the state."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        level = -math.inf if self.history.faintest_db is None else self.history.faintest_db
        destination[prefix + MIN_LEVEL_KEY] = torch.tensor(level, dtype=torch.float64, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """A state without the level, as a model file's, leaves the history unchanged."""
        if (level := state_dict.pop(prefix + MIN_LEVEL_KEY, None)) is not None:
            self.history = replace(self.history, faintest_db=None if level == -math.inf else float(level))
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def forward(self, features: Tensor, embeddings: Tensor | None = None) -> Predictions:
        """`features` are decibels, (batch, spectra, bands), and `embeddings` (batch, frames, channels)."""
        features, sounding, heard = self.bridge_silence(features.to(self.band_mean.dtype))
        inputs = [self.scale(features, sounding)]
        if self.adapter is not None:
            if embeddings is None:
                raise InputError("This network was made for an encoder. Give it the batch's `embeddings` too.")
            inputs.append(repeat_present(self.adapter(embeddings.to(features.dtype)), heard))
        if not self.training and self.history.faintest_db is not None:
            heard = heard & ~faint_noise_frames(features, self.front_end.hops_per_frame, self.history.faintest_db)
        local: list[Tensor] = []
        latent = self.backbone(*inputs) if self.has_own_backbone else self.backbone(*inputs, local=local)
        predictions = self._predict(latent.to(self.band_mean.dtype), heard[..., None])
        return predictions._replace(local=local[0]) if local else predictions

    def bridge_silence(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The features, floored and with silence filled, and which spectra and frames hold sound: (batch, time)."""
        hops = self.front_end.hops_per_frame
        features = without_dither(features, self.history.faintest_db)
        sounding = sounding_spectra(features, self.front_end)
        heard = present_frames(sounding, hops)
        filled = fill_silence(limit_dynamic_range(features), sounding, heard.repeat_interleave(hops, 1))
        return filled, sounding, heard

    def _predict(self, latent: Tensor, heard: Tensor) -> Predictions:
        with torch.autocast(latent.device.type, enabled=False):  # probabilities near 0 and 1 need full precision
            dropped = self.dropout(latent)
            sed, clip = self.sed(dropped, heard)
            fb = None if self.fb is None else self.fb(dropped) * heard
            sedfb = None if self.sedfb is None else self.sedfb(sed, fb) * heard
        return Predictions(latent, sed, clip, fb, sedfb)

    def scale(self, features: Tensor, sounding: Tensor) -> Tensor:
        """Standardise (batch, spectra, bands). Only the `sounding` spectra, (batch, spectra), count in a window."""
        if self.architecture.scaling == "bands":
            return (features - self.band_mean) / self.band_deviation
        weights = (sounding / sounding.sum(1, keepdim=True).clamp_min(1))[..., None]
        centred = features - (features.mean(2, keepdim=True) * weights).sum(1, keepdim=True)
        variance = (centred.square().mean(2, keepdim=True) * weights).sum(1, keepdim=True)
        return centred / (variance + 1).sqrt()

    def group_labels(self, labels: Tensor) -> Tensor:
        """Foreground and background labels, each the OR of its classes: (..., classes) -> (..., 2)."""
        return (labels[..., None] * self.groups).amax(-2)

    @property
    def has_own_backbone(self) -> bool:
        return not (isinstance(self.backbone, CRNN) and type(self.backbone).__module__.startswith("sedfbda."))

    @property
    def local_size(self) -> int:
        """The width of `Predictions.local`."""
        return 0 if self.has_own_backbone else self.backbone.local_size

    @property
    def own_parts(self) -> list[nn.Module]:
        """Its backbone and its encoder, as far as they are a user's own."""
        encoder = self.embedder.own_encoder if self.embedder else None
        return [part for part in (self.backbone if self.has_own_backbone else None, encoder) if part is not None]

    def description(self) -> dict[str, Any]:
        """What `models.stored` makes the network from, as JSON types."""
        return {
            "classes": list(self.classes),
            "foreground": list(self.foreground),
            "front_end": asdict(self.front_end),
            "architecture": asdict(self.architecture),
            "history": self.history.to_dict(),
            **({"backbone": describe_own(self.backbone)} if self.has_own_backbone else {}),
            **({"encoder": self.embedder.description()} if self.embedder else {}),
        }


@torch.no_grad()
def _initialise(layer: nn.Module) -> None:
    """The DCASE 2020 baseline's initialisation."""
    if any(weight.is_meta for weight in layer.parameters(recurse=False)):
        return
    if isinstance(layer, nn.GRU):
        for weight in layer.parameters():
            if weight.ndim == 2:
                nn.init.orthogonal_(weight)
        return
    if isinstance(layer, nn.Conv2d):
        nn.init.xavier_uniform_(layer.weight, gain=2**0.5)
    elif isinstance(layer, nn.BatchNorm2d):
        layer.weight.normal_(1, 0.02)
    elif isinstance(layer, nn.Linear):
        layer.weight.normal_(0, 0.01)
    else:
        return
    if layer.bias is not None:
        layer.bias.zero_()
