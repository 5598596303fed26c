"""Scores in, events out. NumPy and numba, with no torch."""

from sedfbda.decoding.boxes import Boxes
from sedfbda.decoding.decoder import METHODS, Decoder
from sedfbda.decoding.hmm import HMM
from sedfbda.decoding.median import Median
from sedfbda.decoding.method import Method

__all__ = ["HMM", "METHODS", "Boxes", "Decoder", "Median", "Method"]
