"""Making windows overlap: some rows of a stream also get the sound of the row before. Features are decibels."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sedfbda.batch import StreamBatch
from sedfbda.data.ambience import as_power
from sedfbda.data.augmentation import symmetric
from sedfbda.models.silence import is_silent

MOST_DB_APART = 6.0  # the two windows' peaks
PEAK_SPECTRA = 5  # a peak is a mean over so many, so that a click does not set a window's level


def can_superpose(stream: StreamBatch) -> bool:
    """Embeddings cannot be added up, and a bag's tags need not hold for each of its windows."""
    return "embeddings" not in stream and "bag" not in stream and len(stream["features"]) > 1


def windows_with_events(stream: StreamBatch, found: Tensor | None = None) -> Tensor:
    """Boolean (rows,), by the labels, the tags or else the scores that were `found`, (rows, frames, classes)."""
    has_sound = ~is_silent(stream["features"]).all(1)
    evidence = stream.get("labels", stream.get("tags", found))
    return torch.zeros_like(has_sound) if evidence is None else has_sound & (evidence.flatten(1) > 0.5).any(1)


class Superposition(NamedTuple):
    """Which of a stream's rows get another: boolean (rows,)."""

    is_chosen: Tensor

    @classmethod
    def draw(cls, has_event: Tensor, chance: float) -> Superposition:
        """Both windows must have an event, boolean (rows,): an empty one's noise would be raised to bury the other."""
        is_drawn = torch.rand_like(has_event, dtype=torch.float) < chance
        return cls(is_drawn & has_event & has_event.roll(1))

    def heard(self, stream: StreamBatch) -> StreamBatch:
        """The stream with both windows' sound, and both windows' labels or tags."""
        changed: StreamBatch = {**stream, "features": self._summed(stream["features"])}
        for key in ("labels", "tags", "allowed"):
            if key in stream:
                changed[key] = self.united(stream[key])
        return changed

    def united(self, labels: Tensor) -> Tensor:
        """(rows, ...): what is on in either window."""
        is_chosen = self.is_chosen.view(-1, *[1] * (labels.ndim - 1))
        return labels.maximum(is_chosen * labels.roll(1, 0))

    def _summed(self, features: Tensor) -> Tensor:
        power = as_power(features)
        peaks = F.avg_pool1d(power.sum(2), PEAK_SPECTRA, 1, PEAK_SPECTRA // 2).amax(1)
        gain = peaks / peaks.roll(1) * as_power(MOST_DB_APART * symmetric(peaks, len(peaks)))
        summed = 10 * (power + gain[:, None, None] * power.roll(1, 0)).log10()
        is_added = self.is_chosen[:, None] & ~is_silent(features).roll(1, 0)
        return summed.where(is_added[..., None], features)
