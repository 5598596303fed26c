"""The front end, the CRNN, its heads and the model file: plain PyTorch, with no Lightning."""

from sedfbda.models.crnn import CRNN
from sedfbda.models.encoders import Encoder, EncoderSettings
from sedfbda.models.model_file import load_model, save_model
from sedfbda.models.network import Predictions, SEDNetwork
from sedfbda.models.own_classes import trusting
from sedfbda.models.settings import Architecture, FrontEnd

__all__ = [
    "CRNN",
    "Architecture",
    "Encoder",
    "EncoderSettings",
    "FrontEnd",
    "Predictions",
    "SEDNetwork",
    "load_model",
    "save_model",
    "trusting",
]
