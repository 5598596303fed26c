"""How the mel bands vary over a corpus."""

from collections.abc import Collection

import torch
from torch import Tensor

from sedfbda.data.batches import Stream
from sedfbda.models import FrontEnd
from sedfbda.models.network import limit_dynamic_range
from sedfbda.models.silence import sounding_spectra

SAMPLED_WINDOWS = 2000


def band_statistics(streams: Collection[Stream], front_end: FrontEnd) -> tuple[Tensor, Tensor]:
    """Each band's mean and deviation, (bands,), in the spectra that hold sound."""
    share = min(1.0, SAMPLED_WINDOWS / sum(len(stream.tiles) for stream in streams))
    sums, spectra = torch.zeros(2, front_end.n_mels, dtype=torch.double), 0
    for stream in streams:
        for position in range(max(1, round(share * len(stream.tiles)))):
            window = stream.take([position])["features"].float().cpu()
            sounding = limit_dynamic_range(window)[sounding_spectra(window, front_end)].double()
            sums += torch.stack([sounding.sum(0), sounding.square().sum(0)])
            spectra += len(sounding)
    mean, square = sums / max(1, spectra)
    return mean.float(), (square - mean**2).clamp_min(1).sqrt().float()
