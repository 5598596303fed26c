"""The terms of equations 1-3 and 9."""

import math

from torch import Tensor
from torch.nn import functional as F

from sedfbda.models import Predictions

EPSILON = 1e-7


def log_likelihoods(probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """log p and log (1 - p), kept finite."""
    return (probabilities + EPSILON).log(), ((1 - probabilities).clamp_min(0) + EPSILON).log()


def cross_entropies(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Of each element. Unlike torch's, it works under autocast and passes a NaN on without aborting."""
    log_on, log_off = log_likelihoods(probabilities)
    return -(labels * log_on + (1 - labels) * log_off)


def binary_cross_entropy(probabilities: Tensor, labels: Tensor) -> Tensor:
    """L in the paper, as a mean."""
    return cross_entropies(probabilities, labels).mean()


def tag_loss(student: Predictions, tags: Tensor, bag: Tensor | None = None) -> Tensor:
    """L on the clip scores and the `tags`, (rows, classes).

    With `bag` (rows,), rows of one number are windows of one clip. A clip of several windows scores as its highest
    frame, since a brief sound would be lost in a mean over all of them.
    """
    if bag is None:
        return binary_cross_entropy(student.clip, tags)
    is_whole_clip = bag.bincount()[bag, None] == 1
    scores = student.clip.where(is_whole_clip, student.sed.amax(1))
    return binary_cross_entropy(bag_maxima(scores, bag), bag_maxima(tags, bag))


def bag_maxima(values: Tensor, bag: Tensor) -> Tensor:
    """Non-negative (rows, classes) -> (bags, classes), for `bag` (rows,) that counts up from zero."""
    maxima = values.new_zeros(int(bag.max()) + 1, values.shape[1])
    return maxima.scatter_reduce(0, bag[:, None].expand_as(values), values, "amax")


def frame_losses(student: Predictions, labels: Tensor, group_labels: Tensor) -> dict[str, Tensor]:
    """Each head's loss on strongly labelled clips: equation 9, and the same terms in equations 1 and 2.

    `labels` are (batch, frames, classes) and `group_labels` (batch, frames, 2).
    """
    heads = {"sed": (student.sed, labels), "fb": (student.fb, group_labels), "sedfb": (student.sedfb, labels)}
    return {name: binary_cross_entropy(scores, truth) for name, (scores, truth) in heads.items() if scores is not None}


def consistency_losses(student: Predictions, teacher: Predictions) -> dict[str, Tensor]:
    """L_strong for each head and L_weak for the clip scores, as in equations 1 and 2, before the weight lambda."""
    return {
        f"consistency_{name}": F.mse_loss(getattr(student, name), getattr(teacher, name).detach().to(student.sed.dtype))
        for name in ("sed", "clip", "fb", "sedfb")
        if getattr(student, name) is not None
    }


def ramp_up(step: int, ramp_steps: float) -> float:
    """exp(-5 (1 - t/T)^2), and 1 from T on. It scales the learning rate and the consistency weight."""
    return math.exp(-5 * (1 - step / ramp_steps) ** 2) if step < ramp_steps else 1.0
