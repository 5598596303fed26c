"""A callback for tests that run in other processes."""

import os

import lightning
import torch


class Saboteur(lightning.Callback):
    """Signals its process group at step 4 of the stage $STOP_IN, and leaves each rank's final state behind."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.features = batch["synthetic"]["features"]
        if os.environ.get("STOP_IN") == module.stage and trainer.global_step == 4 and trainer.is_global_zero:
            os.killpg(0, int(os.environ["STOP_BY"]))

    def on_train_end(self, trainer, module):
        torch.save(
            {"state": module.state_dict(), "features": self.features}, f"{module.stage}-{trainer.global_rank}.pt"
        )
