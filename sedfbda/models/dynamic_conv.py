"""Frequency-dynamic convolution, which the paper lacks."""

import torch
from torch import Tensor, nn


class FrequencyDynamicConv(nn.Module):
    """A 3x3 convolution in which some channels mix four kernels anew for each band (Nam et al., 2022)."""

    KERNELS, TEMPERATURE = 4, 31

    def __init__(self, inputs: int, outputs: int, dynamic: int) -> None:
        super().__init__()
        self.widths = [outputs - dynamic, self.KERNELS * dynamic]
        self.conv = nn.Conv2d(inputs, sum(self.widths), 3, padding=1)
        hidden = max(inputs // 4, 4)
        self.mixture = nn.Sequential(
            nn.Conv1d(inputs, hidden, 3, padding=1, bias=False),
            nn.BatchNorm1d(hidden),
            nn.ReLU(),
            nn.Conv1d(hidden, self.KERNELS, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        """(batch, inputs, time, bands) -> (batch, outputs, time, bands)."""
        static, candidates = self.conv(x).movedim(1, 3).split(self.widths, -1)
        weights = (self.mixture(x.mean(2)) / self.TEMPERATURE).softmax(1).transpose(1, 2).to(static.dtype)
        mixed = (candidates.unflatten(-1, (self.KERNELS, -1)) * weights[:, None, :, :, None]).sum(-2)
        return torch.cat([static, mixed], -1).movedim(3, 1)
