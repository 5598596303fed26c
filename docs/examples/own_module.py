"""The EMA teacher and the validation metrics in your own LightningModule. Takes a corpus's root."""

import copy
import sys

import lightning
import torch

from sedfbda import DESEDDataModule
from sedfbda.callbacks import EMATeacher, ValidationMetrics
from sedfbda.models import FrontEnd


class FrameClassifier(lightning.LightningModule):
    def __init__(self, bands, classes):
        super().__init__()
        self.student = torch.nn.Sequential(torch.nn.LayerNorm(bands), torch.nn.Linear(bands, classes))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def training_step(self, batch):
        logits = self.student(batch["synthetic"]["features"].float())
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, batch["synthetic"]["labels"])

    def validation_step(self, batch):
        features = batch["features"].float()
        return {"student": self.student(features).sigmoid(), "teacher": self.teacher(features).sigmoid()}

    def configure_optimizers(self):
        return torch.optim.Adam(self.student.parameters(), 0.03)


data = DESEDDataModule(sys.argv[1], front_end=FrontEnd(hop=1024, hops_per_frame=1, n_mels=64))
trainer = lightning.Trainer(max_epochs=1, callbacks=[EMATeacher(decay=0.9), ValidationMetrics()])
trainer.fit(FrameClassifier(64, len(data.classes)), data)
print(trainer.callback_metrics["validation/teacher/event_f1"])
