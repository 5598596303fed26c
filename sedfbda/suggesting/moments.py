"""What a model makes of each eighth of a window: the unit in which sounds are compared."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sedfbda.batch import Inputs
from sedfbda.errors import InputError
from sedfbda.files import atomic
from sedfbda.models import Predictions
from sedfbda.models.network import limit_dynamic_range
from sedfbda.models.silence import is_silent, levels

MOMENTS, BANDS = 8, 16
SHAPE_DB, MOVEMENT_DB = 12.0, 6.0  # differences of this size in every band count as much as unrelated embeddings
STANDS_OUT_DB, CHANCE_DB = 10.0, 5.0
RISE_WEIGHT = 0.5
LABELLED_FILE = "labelled.npz"


class Moments(NamedTuple):
    """Arrays whose first axes are the same, such as (moments,) or (stretches, moments)."""

    points: np.ndarray  # (..., size): the embedding; the spectrum's shape, movement and rise, which need no training
    scores: np.ndarray  # (..., classes): each class's peak
    doubt: np.ndarray  # from 0 to 1
    interest: np.ndarray  # from 0 to 1: how likely there is any sound to label
    change: np.ndarray  # from 0 to 1: how much more it moves than its window's steadiest, as at an onset

    def part(self, index: slice | np.ndarray) -> Moments:
        return Moments(*(values[index].copy() for values in self))


def moments_of(inputs: Inputs, predictions: Predictions) -> list[Moments]:
    """For each window of a batch."""
    features, frames = limit_dynamic_range(inputs.features.float()), predictions.frames
    bands = F.adaptive_avg_pool1d(features, BANDS)
    mean = _mean_by_moment(bands)
    movement = (_mean_by_moment(bands.square()) - mean.square()).clamp_min(0).sqrt()
    shape = mean - mean.mean(2, keepdim=True)
    latent = F.normalize(_mean_by_moment(predictions.latent), dim=2)
    rise = _rise(features)
    shape, movement = shape / (SHAPE_DB * BANDS**0.5), movement / (MOVEMENT_DB * BANDS**0.5)
    points = torch.cat([latent, shape, movement, RISE_WEIGHT * F.normalize(rise, dim=2, eps=STANDS_OUT_DB)], 2)

    scores = _peak_by_moment(frames)
    doubt = _mean_by_moment((4 * frames * (1 - frames)).amax(2, keepdim=True))[..., 0]
    is_heard = _mean_by_moment(is_silent(inputs.features)[..., None].float())[..., 0] < 0.5
    stands_out = torch.maximum(_prominence(inputs.features.float()), rise.amax(2) / STANDS_OUT_DB).clamp_max(1)
    interest = torch.maximum(scores.amax(2), stands_out) * is_heard
    unrest = movement.norm(dim=2)
    change = (2 * (unrest - unrest.where(is_heard, unrest.max()).amin(1, keepdim=True))).clamp(0, 1)
    arrays = [values.cpu().numpy() for values in (points, scores, doubt, interest, change)]
    return [Moments(*window) for window in zip(*arrays, strict=True)]


def _rise(features: Tensor) -> Tensor:
    """(windows, moments, bands): how far a band's clearest line stands above its own quiet, as a thin whistle does."""
    mean = _mean_by_moment(features)
    above = mean - mean.quantile(0.2, 1, keepdim=True)
    return (F.adaptive_max_pool1d(above, BANDS) - CHANCE_DB).clamp_min(0)


def _prominence(features: Tensor) -> Tensor:
    """(windows, moments), from 0 to 1: how far a moment stands out from the quiet of its window."""
    level = levels(features).masked_fill(is_silent(features), torch.nan)
    rise = (level - level.nanquantile(0.1, 1, keepdim=True)).nan_to_num()
    return (_peak_by_moment(rise[..., None])[..., 0] / STANDS_OUT_DB - 0.5).clamp(0, 1)


def _mean_by_moment(values: Tensor) -> Tensor:
    """(windows, time, n) -> (windows, moments, n)."""
    return F.adaptive_avg_pool1d(values.mT, MOMENTS).mT


def _peak_by_moment(values: Tensor) -> Tensor:
    return F.adaptive_max_pool1d(values.mT, MOMENTS).mT


class Labelled(NamedTuple):
    """What a run's labelled audio was like to its final model."""

    points: np.ndarray  # (moments, size)
    events: np.ndarray  # (classes,)

    def save(self, folder: Path) -> None:
        with atomic(folder / LABELLED_FILE) as partial, partial.open("wb") as file:
            np.savez(file, points=self.points.astype(np.float16), events=self.events)

    @classmethod
    def load(cls, file: Path, latent_size: int, classes: int) -> Labelled:
        try:
            with np.load(file) as content:
                labelled = cls(content["points"].astype(np.float32), content["events"].astype(float))
            if labelled.points.shape[1:] != (latent_size + 3 * BANDS,) or labelled.events.shape != (classes,):
                raise ValueError
        except zipfile.BadZipFile, ValueError, KeyError, EOFError:
            raise InputError(f"{file} is damaged, or belongs to another model. Delete it.") from None
        return labelled
