"""A callback that times a fit from within."""

import statistics
import time
from pathlib import Path

import lightning
import torch


class StepTimer(lightning.Callback):
    """Keeps, in `results` by stage, the median time from one step's start to the next.

    So loading, callbacks and logging all count. On a GPU a measurement spans 20 steps, with one wait at its end.
    """

    def __init__(self):
        self.results = {}

    def on_fit_start(self, trainer, module):
        self.marks, self.validation = [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.burst = 20 if module.device.type == "cuda" else 1
        if batch_idx % self.burst == 0:
            if module.device.type == "cuda":
                torch.cuda.synchronize()
            self.marks.append(time.perf_counter())

    def on_validation_start(self, trainer, module):
        self.validation.append(-time.perf_counter())

    def on_validation_end(self, trainer, module):
        self.validation[-1] += time.perf_counter()

    def on_train_end(self, trainer, module):
        steps = [(later - earlier) / self.burst for earlier, later in zip(self.marks[2:], self.marks[3:], strict=False)]
        status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
        self.results[module.stage] = {
            "step_ms": 1000 * statistics.median(steps),
            "validation_s": self.validation[-1],
            "anonymous_mb": int(status["RssAnon"].split()[0]) / 1024,
        }
