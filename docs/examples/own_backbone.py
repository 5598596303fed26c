"""Both stages in a plain Trainer, with your own backbone and DataModule."""

import lightning
import torch

from sedfbda import AdaptationModule, MeanTeacherModule
from sedfbda.callbacks import PseudoLabelRefinement
from sedfbda.models import Architecture, FrontEnd, SEDNetwork


class Backbone(torch.nn.Linear):
    """Any module from (batch, spectra, bands) to (batch, frames, latent_size)."""

    latent_size = 16


class Data(lightning.LightningDataModule):
    """A batch names its streams. Here class k sounds when band k is loud."""

    def train_dataloader(self):
        synthetic, weak, unlabeled = torch.randn(3, 100, 4, 20, 8)  # batches, clips, frames, bands
        batches = [
            {
                "synthetic": {"features": s, "labels": (s[..., :2] > 1).float()},
                "weak": {"features": w, "tags": (w[..., :2] > 1).any(1).float()},
                "unlabeled": {"features": u},
            }
            for s, w, u in zip(synthetic, weak, unlabeled, strict=True)
        ]
        return torch.utils.data.DataLoader(batches, batch_size=None)


front_end = FrontEnd(n_mels=8, hops_per_frame=1)
network = SEDNetwork(["dog", "fan"], ["dog"], front_end, Architecture(heads="fb"), backbone=Backbone(8, 16))
first = MeanTeacherModule(network=network, learning_rate=0.03)
lightning.Trainer(max_epochs=2, limit_val_batches=0).fit(first, Data())
second = AdaptationModule(network=first.student)
lightning.Trainer(max_epochs=1, limit_val_batches=0, callbacks=[PseudoLabelRefinement()]).fit(second, Data())
