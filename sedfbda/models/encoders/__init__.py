"""Pretrained encoders, and the embeddings that a network hears beside its log-mel."""

from sedfbda.models.encoders.arrays import ArrayEmbedder
from sedfbda.models.encoders.chunks import EncoderEmbedder
from sedfbda.models.encoders.interface import Embedder, Encoder
from sedfbda.models.encoders.settings import EncoderSettings

__all__ = ["ArrayEmbedder", "Embedder", "Encoder", "EncoderEmbedder", "EncoderSettings"]
