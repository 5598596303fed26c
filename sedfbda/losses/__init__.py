"""The paper's equations as functions of tensors, and stage 2's terms. None needs a Trainer."""

from sedfbda.losses.event_transport import EventPlan, EventTransport
from sedfbda.losses.exact_plans import exact_plan
from sedfbda.losses.mean_teacher import binary_cross_entropy, consistency_losses, frame_losses, ramp_up, tag_loss
from sedfbda.losses.pseudo_labels import PseudoLabels, StudentLabels, TeacherLabels, teacher_labels
from sedfbda.losses.sampling import sample_active_frames, sample_inactive_frames
from sedfbda.losses.step import Step
from sedfbda.losses.terms import ActiveTransport, InactiveTransport, SelfTraining, SourceLoss, TagLoss, Term
from sedfbda.losses.transport import Transport, TransportLoss, active_loss, inactive_loss, joint_cost

__all__ = [
    "ActiveTransport",
    "EventPlan",
    "EventTransport",
    "InactiveTransport",
    "PseudoLabels",
    "SelfTraining",
    "SourceLoss",
    "Step",
    "StudentLabels",
    "TagLoss",
    "TeacherLabels",
    "Term",
    "Transport",
    "TransportLoss",
    "active_loss",
    "binary_cross_entropy",
    "consistency_losses",
    "exact_plan",
    "frame_losses",
    "inactive_loss",
    "joint_cost",
    "ramp_up",
    "sample_active_frames",
    "sample_inactive_frames",
    "tag_loss",
    "teacher_labels",
]
