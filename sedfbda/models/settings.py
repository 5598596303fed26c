"""What a network hears and how it is built. The defaults are the paper's."""

from dataclasses import dataclass, fields, replace
from typing import Literal, get_args, get_origin

import numpy as np

from sedfbda.errors import InputError


@dataclass(frozen=True)
class FrontEnd:
    """The log-mel features and the time grid of the scores.

    Args:
        sample_rate: Recordings are resampled to this rate, in Hz.
        n_fft: Samples in one Fourier transform.
        hop: Samples between spectra.
        n_mels: Mel bands.
        f_min: Lowest frequency heard, in Hz.
        f_max: Highest frequency heard, in Hz. By default half the sample rate.
        hops_per_frame: Spectra pooled into one frame of scores: 1, 2, 4 and so on.
        window_seconds: Length of audio that the network sees at once.
    """

    sample_rate: int = 16_000
    n_fft: int = 2048
    hop: int = 256
    n_mels: int = 128
    f_min: float = 0.0
    f_max: float | None = None
    hops_per_frame: int = 4
    window_seconds: float = 10.0

    def __post_init__(self) -> None:
        if min(self.sample_rate, self.hop, self.n_mels) < 1 or not self.hop <= self.n_fft <= 2**16:
            raise InputError("front_end: sample_rate, hop and n_mels must be positive, and hop <= n_fft <= 65536.")
        if self.n_mels > self.n_fft // 2 or self.sample_rate > 10**6:
            raise InputError("front_end: n_mels must be at most n_fft / 2, and sample_rate at most 1 MHz.")
        if not 0 <= self.f_min < self.top_frequency <= self.sample_rate / 2:
            raise InputError("front_end: the band must satisfy 0 <= f_min < f_max <= sample_rate / 2.")
        if self.hops_per_frame < 1 or self.hops_per_frame.bit_count() != 1:
            raise InputError("front_end.hops_per_frame must be a power of two.")
        if not 4 <= self.window_seconds / self.frame_seconds <= 10**5 / self.hops_per_frame:
            raise InputError("front_end.window_seconds must span at least 4 frames and at most 100,000 hops.")

    @property
    def top_frequency(self) -> float:
        return self.sample_rate / 2 if self.f_max is None else self.f_max

    def band_heard_at(self, rate: int) -> tuple[float, float]:
        """The frequencies that it hears of a recording with this sample rate."""
        return self.f_min, min(self.top_frequency, rate / 2)

    @property
    def frame_seconds(self) -> float:
        return self.hop * self.hops_per_frame / self.sample_rate

    @property
    def window_frames(self) -> int:
        return self.frames_in(self.window_seconds)

    def frames_in(self, seconds: float) -> int:
        """The frames that a sound of this length gets: at least one."""
        return max(1, self.frames_in_hops(round(seconds * self.sample_rate) // self.hop))

    def frames_in_hops(self, hops: int) -> int:
        return (hops + self.hops_per_frame // 2) // self.hops_per_frame

    def frame_times(self, seconds: float) -> np.ndarray:
        """Frame edges (frames + 1,). The last frame stretches or shrinks to end with the clip."""
        return np.r_[np.arange(self.frames_in(seconds)) * self.frame_seconds, seconds].round(6)


@dataclass(frozen=True)
class Architecture:
    """The CRNN and its heads.

    Args:
        heads: `sed` alone, with the foreground/background head (`fb`), or with the fusion of both too (`sedfb`).
        filters: Channels of each convolutional block. Each block halves the bands.
        activation: The paper's learned `gate`, or the cheaper `relu`.
        pooling: `average` or `max`.
        dropout: Share of activations dropped in each block. On a CPU it is rounded to steps of 1/256.
        rnn_size: Units in each direction of the GRU.
        rnn_layers: GRU layers.
        head_dropout: Share of the GRU's output dropped ahead of the heads.
        scaling: Standardise each band over the training data (`bands`), or each window by itself (`window`).
        dynamic_share: Share of each block's channels, after the first block, made by frequency-dynamic convolution.
        embedding_size: The channels that an encoder's embeddings are mapped to, ahead of the GRU.
        embedding_dropout: Share of the embeddings' channels that a training window loses.
        input_dropout: With an encoder, the share of training windows that lose either the CNN's output or it.
    """

    heads: Literal["sed", "fb", "sedfb"] = "sed"
    filters: tuple[int, ...] = (16, 32, 64, 128, 128, 128, 128)
    activation: Literal["gate", "relu"] = "gate"
    pooling: Literal["average", "max"] = "average"
    dropout: float = 0.5
    rnn_size: int = 128
    rnn_layers: int = 2
    head_dropout: float = 0.5
    scaling: Literal["bands", "window"] = "bands"
    dynamic_share: float = 0.0
    embedding_size: int = 96
    embedding_dropout: float = 0.5
    input_dropout: float = 0.7

    def __post_init__(self) -> None:
        object.__setattr__(self, "filters", tuple(self.filters))
        for field in fields(self):
            value, choices = getattr(self, field.name), get_args(field.type)
            if get_origin(field.type) is Literal and value not in choices:
                raise InputError(f"architecture.{field.name} must be one of {', '.join(choices)}, got {value!r}.")
        if not self.filters or min(*self.filters, self.rnn_size, self.rnn_layers, self.embedding_size) < 1:
            raise InputError("architecture: filters, rnn_size, rnn_layers and embedding_size must be positive.")
        if max(len(self.filters), self.rnn_layers) > 64:
            raise InputError("architecture: there can be at most 64 blocks and 64 rnn_layers.")
        shares = self.dropout, self.head_dropout, self.embedding_dropout, self.input_dropout, self.dynamic_share
        if not all(0 <= share <= 0.99 for share in shares):
            raise InputError("architecture: each dropout and dynamic_share must be from 0 to 0.99.")

    def around(self, crnn: Architecture) -> Architecture:
        """These settings, with those of the CRNN itself taken from `crnn`."""
        own = "filters", "activation", "pooling", "dropout", "rnn_size", "rnn_layers", "dynamic_share", "input_dropout"
        return replace(self, **{name: getattr(crnn, name) for name in own})
