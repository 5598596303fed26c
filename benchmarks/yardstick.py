"""The speed yardstick: the paper's CRNN computed the way the official DCASE recipe does it.

Eager float32, library defaults, mel spectrograms recomputed at every step. Waveforms wait on
the device and there is no Trainer, loader or validation: on a CPU, a step is within 2% of the
official network's bare step. It is a fixed reference, and shares no code with the package.

    python -m benchmarks.yardstick mean_teacher adaptation inference
"""

from __future__ import annotations

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import ot
import torch
import torchaudio
from torch import Tensor, nn
from torch.nn import functional as F


class Gate(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1) * x.sigmoid()


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [1, 16, 32, 64, 128, 128, 128, 128]
        self.cnn = nn.Sequential()
        for depth, (before, after) in enumerate(pairwise(widths)):
            self.cnn.extend(
                [
                    nn.Conv2d(before, after, 3, padding=1),
                    nn.BatchNorm2d(after),
                    Gate(after, after),
                    nn.Dropout(0.5),
                    nn.AvgPool2d((2 if depth < 2 else 1, 2)),
                ]
            )
        self.gru = nn.GRU(128, 128, 2, batch_first=True, bidirectional=True)
        self.frames, self.attention = nn.Linear(256, 10), nn.Linear(256, 10)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        latent = self.gru(self.cnn(features.mT[:, None]).squeeze(-1).mT)[0]
        dropped = F.dropout(latent, 0.5, self.training)
        frames, weights = self.frames(dropped).sigmoid(), self.attention(dropped).softmax(-1)
        return latent, frames, ((frames * weights).sum(1) / weights.sum(1)).clamp(0, 1)


def transport(source: Tensor, target: Tensor) -> Tensor:
    cost = 0.2 * torch.cdist(source, target).square()
    plan = ot.emd([], [], cost.detach().double().cpu().numpy(), numItermax=10**7)
    return (torch.from_numpy(plan).to(cost) * cost).sum()


def median_ms(work: Callable[[], object], device: str, repeats: int) -> float:
    """Median over `repeats` bursts; on a GPU a burst is 20 calls with one wait at its end."""
    burst, times = 20 if device == "cuda" else 1, []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        for _ in range(burst):
            work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / burst * 1e3)
    return round(statistics.median(times[1:]), 2)


def measure(names: list[str], batch: int = 24, active: int = 40, inactive: int = 350, repeats: int = 7) -> dict:
    """A quarter of the `batch` is synthetic, and a quarter weak. The plans have `active` and `inactive` frames."""
    torch.manual_seed(0)
    device, quarter = "cuda" if torch.cuda.is_available() else "cpu", batch // 4
    audio = 0.1 * torch.randn(batch, 160_000, device=device)
    labels = (torch.rand(quarter, 156, 10, device=device) < 0.1).float()
    mel = torchaudio.transforms.MelSpectrogram(16_000, 2048, hop_length=256, n_mels=128, power=1).to(device)
    student = Network().to(device)
    teacher = copy.deepcopy(student).requires_grad_(False)
    teacher.gru.flatten_parameters()
    optimizer = torch.optim.Adam(student.parameters(), 1e-4)

    def features() -> Tensor:
        return mel(audio).clamp_min(1e-5).log10()

    def descend(loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def mean_teacher() -> None:
        x = features()
        _, frames, clips = student(x)
        with torch.no_grad():
            _, teacher_frames, teacher_clips = teacher(x)
        loss = F.binary_cross_entropy(frames[:quarter], labels)
        loss = loss + F.binary_cross_entropy(clips[quarter : 2 * quarter], labels.amax(1))
        descend(loss + F.mse_loss(frames, teacher_frames) + F.mse_loss(clips, teacher_clips))
        for averaged, current in zip(teacher.parameters(), student.parameters(), strict=True):
            averaged.lerp_(current.detach(), 0.001)

    def adaptation() -> None:
        latent, frames, _ = student(features())
        domains = latent[:quarter].flatten(0, 1), latent[quarter:].flatten(0, 1)
        loss = 100 * F.binary_cross_entropy(frames[:quarter], labels)
        for count in (active, inactive):
            loss = loss + transport(*(z[torch.randperm(len(z))[:count]] for z in domains))
        descend(loss)

    @torch.inference_mode()
    def inference() -> None:
        student(features())

    result = {"device": torch.cuda.get_device_name() if device == "cuda" else "cpu", "batch": batch}
    jobs = {job.__name__: job for job in (mean_teacher, adaptation, inference)}
    for name in names:
        student.train(name != "inference")
        result[f"{name}_ms"] = median_ms(jobs[name], device, repeats)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=["mean_teacher", "adaptation", "inference"])
    for option in ("batch", "active", "inactive", "repeats"):
        parser.add_argument(f"--{option}", type=int, default=argparse.SUPPRESS)
    print(json.dumps(measure(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
