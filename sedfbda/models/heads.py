"""The heads: f, f_FB and f_SEDFB in the paper. All give probabilities."""

from torch import Tensor, nn

from sedfbda.models.crnn import BiGRU


class SEDHead(nn.Module):
    """Scores for each frame, and their attention-weighted mean for the clip."""

    def __init__(self, latent_size: int, classes: int) -> None:
        super().__init__()
        self.frames = nn.Linear(latent_size, classes)
        self.attention = nn.Linear(latent_size, classes)

    def forward(self, latent: Tensor, heard: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, frames, latent) -> (batch, frames, classes) and (batch, classes).

        Frames that are not `heard`, boolean (batch, frames, 1), score zero and have no part in the mean.
        """
        frames = self.frames(latent).sigmoid() * heard
        weights = self.attention(latent).softmax(-1).clamp_min(1e-7) * heard
        return frames, (frames * weights).sum(1) / weights.sum(1).clamp_min(1e-7)


class FBHead(nn.Linear):
    """Two independent scores for each frame: a foreground sound, and a background sound."""

    def __init__(self, latent_size: int) -> None:
        super().__init__(latent_size, 2)

    def forward(self, latent: Tensor) -> Tensor:
        """(batch, frames, latent) -> (batch, frames, 2)."""
        return super().forward(latent).sigmoid()


class SEDFBHead(nn.Module):
    """Frame scores refined from the outer product of the SED and FB scores."""

    def __init__(self, classes: int, rnn_size: int) -> None:
        super().__init__()
        self.rnn = BiGRU(2 * classes, rnn_size)
        self.frames = nn.Linear(2 * rnn_size, classes)

    def forward(self, sed: Tensor, fb: Tensor) -> Tensor:
        """(batch, frames, classes) and (batch, frames, 2) -> (batch, frames, classes)."""
        outer_product = (sed[..., :, None] * fb[..., None, :]).flatten(2)
        return self.frames(self.rnn(outer_product)).sigmoid()
