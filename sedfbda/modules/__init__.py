"""The LightningModules of the two stages, and one that only scores."""

from sedfbda.modules.adaptation import AdaptationModule
from sedfbda.modules.base import DetectionModule
from sedfbda.modules.building import build_network
from sedfbda.modules.mean_teacher import MeanTeacherModule
from sedfbda.modules.scoring import ScoringModule

__all__ = ["AdaptationModule", "DetectionModule", "MeanTeacherModule", "ScoringModule", "build_network"]
