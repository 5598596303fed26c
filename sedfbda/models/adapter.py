"""From an encoder's wide embeddings to the few channels that join the backbone's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

DEVIATION = 0.5  # of the output. Short runs scored lower with it left free


class Adapter(nn.Module):
    """Standardises each channel, drops some for a whole window, and maps the rest to a few at a fixed level."""

    def __init__(self, channels: int, size: int, dropout: float) -> None:
        super().__init__()
        self.norm: Any = nn.BatchNorm1d(channels, affine=False)
        self.dropout = nn.Dropout(dropout)
        self.map = nn.Linear(channels, size)

    def forward(self, embeddings: Tensor) -> Tensor:
        """(batch, frames, channels) -> (batch, frames, size)."""
        if self.training:
            standard = self.norm(embeddings.flatten(0, 1)).view_as(embeddings)
            standard = standard * self.dropout(torch.ones_like(standard[:, :1]))
        else:  # ONNX has no batch norm without weights
            standard = (embeddings - self.norm.running_mean) * (self.norm.running_var + self.norm.eps).rsqrt()
        return DEVIATION * F.layer_norm(self.map(standard), [self.map.out_features])


class Junction(nn.Module):
    """Sets two inputs side by side. In training, a `dropout` share of the windows loses one or the other.

    So each must serve alone, and in stage 2 the teacher, which hears both, teaches each what the other knows.
    """

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)

    def forward(self, one: Tensor, other: Tensor) -> Tensor:
        """(batch, frames, n) and (batch, frames, m) -> (batch, frames, n + m)."""
        if self.training:
            keeps_both = self.dropout(torch.ones_like(one[:, :1, :1])) > 0
            keeps_one = torch.rand(keeps_both.shape, device=one.device) < 0.5
            one, other = one * (keeps_both | keeps_one), other * (keeps_both | ~keeps_one)
        return torch.cat([one, other.to(one.dtype)], 2)
