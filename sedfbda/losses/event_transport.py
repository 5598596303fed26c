"""Stage 2's term that labels the target's events by transporting them to the source's classes."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sedfbda.batch import having, stream_rows
from sedfbda.errors import InputError
from sedfbda.losses.event_memory import REMEMBERED_EVENTS, EventMemory
from sedfbda.losses.events import SHAPE_TERMS, event_lengths, event_shapes, mean_by_event, number_events, onsets
from sedfbda.losses.mean_teacher import EPSILON, cross_entropies
from sedfbda.losses.pseudo_labels import allowed_classes, smoothed
from sedfbda.losses.step import Step
from sedfbda.losses.terms import TransportTerm
from sedfbda.models import Predictions, SEDNetwork

CENTRE_DECAY = 0.95
PRIOR_EVENTS = 10  # for each class, so that the first batches' shares are nearly even
LEAST_CLASS_SCORE = 1 / 3  # with tags, what the scores of an event's classes add up to
RULED_OUT = 100.0  # the cost of a class that a clip's tags exclude


@dataclass(frozen=True)
class EventPlan:
    """How the target's events are given classes.

    Args:
        balance: How firmly the classes are held to their shares in the source. At 0 each event takes its cheapest.
        embedding_cost: Weight in the cost of an event's cosine distance from a class's centre in the source.
        pull: Weight in the loss of that distance.
        first_share: Share of each class's events, the surest, that is learnt from at the start.
        last_share: That share at the end.
        neighbours: How many of the latest events, those that sound most like it, share in an event's cost.
    """

    balance: float = 2.0
    embedding_cost: float = 5.0
    pull: float = 0.05
    first_share: float = 0.3
    last_share: float = 0.9
    neighbours: int = 5

    def __post_init__(self) -> None:
        if min(vars(self).values()) < 0 or max(self.first_share, self.last_share) > 1:
            raise InputError("event_plan: no setting can be negative, and the shares are at most 1.")
        if self.neighbours > REMEMBERED_EVENTS:
            raise InputError(f"event_plan: neighbours can be at most {REMEMBERED_EVENTS}, the events that are kept.")


class EventTransport(TransportTerm):
    """The student's loss against the classes that a plan gives to the teacher's events, and a pull to their centres.

    Foreground and background each have their own plan, since their events overlap.

    Args:
        weight: What the term is multiplied by.
        plan: Its settings.
        takeover: The share of self-training's loss that it replaces within those events.
    """

    name = "event_transport"
    centres: Tensor  # (classes, latent), the running sum of the source's unit embeddings
    source_events: Tensor  # (classes,)

    def __init__(self, weight: float = 100.0, plan: EventPlan = EventPlan(), takeover: float = 1.0) -> None:
        super().__init__(weight)
        self.plan, self.takeover = plan, takeover

    def build(self, network: SEDNetwork) -> None:
        self.register_buffer("centres", torch.zeros(len(network.classes), network.backbone.latent_size))
        self.register_buffer("source_events", torch.full((len(network.classes),), float(PRIOR_EVENTS)))
        members = [column.nonzero().flatten().cpu() for column in network.groups.T]
        shape_size = SHAPE_TERMS * network.local_size
        groups = [EventMemory(number, own, shape_size) for number, own in enumerate(members) if len(own) > 1]
        self.groups = nn.ModuleList(groups)

    def forward(self, step: Step) -> Tensor | None:
        if step.teacher is None or not self.groups:
            return None
        student = step.predictions_for(step.pseudo_labels)
        with torch.autocast(student.latent.device.type, enabled=False):
            self._note_source(step.source.latent, step.source_labels > 0.5)
            labels, is_taught, is_claimed = self._labels(step, step.teacher)
            step.self_training_weights = 1 - self.takeover * is_claimed
            mislabelling = (is_taught * cross_entropies(student.frames, labels)).mean()
            pulled = labels * is_taught
            distance = (pulled * self._distances(student.latent)).sum() / pulled.sum().clamp_min(1)
        step.logged["centre_distance"] = distance
        return mislabelling + self.plan.pull * distance

    @torch.no_grad()
    def _note_source(self, latent: Tensor, is_on: Tensor) -> None:
        is_alone = is_on & (is_on.sum(-1, keepdim=True) == 1)
        sums = is_alone.flatten(0, 1).float().T @ F.normalize(latent.flatten(0, 1), dim=1)
        # A class keeps its centre through batches that lack it, however rare it is.
        is_seen = is_alone.any(1).any(0)[:, None]
        self.centres.copy_((CENTRE_DECAY * self.centres + sums).where(is_seen, self.centres))
        self.source_events += onsets(is_on).sum((0, 1))

    def _distances(self, latent: Tensor) -> Tensor:
        """Cosine distances from the centres: (..., latent) -> (..., classes)."""
        return 1 - F.normalize(latent, dim=-1) @ F.normalize(self.centres, dim=-1).T

    @torch.no_grad()
    def _labels(self, step: Step, teacher: Predictions) -> tuple[Tensor, Tensor, Tensor]:
        """The plan's labels, where they are learnt, and where it has an event at all: (rows, frames, classes)."""
        own_labels = torch.cat(list(step.pseudo_labels.values()))
        allowed = allowed_classes({name: step.batch[name] for name in step.pseudo_labels}, teacher)[:, None]
        in_source = step.source_classes  # any other has no centre and no share, and is left to self-training
        allowed = allowed * in_source
        costs = self.plan.embedding_cost * self._distances(teacher.latent) - (teacher.frames + 10 * EPSILON).log()
        penalties = (RULED_OUT * (1 - allowed)).expand_as(costs)
        activity = _activity(step, teacher, allowed)
        local, neighbours = teacher.local, self.plan.neighbours
        if local is None:
            local, neighbours = costs.new_zeros(*costs.shape[:2], step.student.local_size), 0
        sure_share = self.plan.first_share + step.progress * (self.plan.last_share - self.plan.first_share)

        labels, is_taught, is_claimed = (torch.zeros_like(costs) for _ in range(3))
        for group in self.groups:
            assert isinstance(group, EventMemory)
            classes = group.classes
            is_one_sound = (own_labels[..., classes] > 0.5).sum(-1) < 2
            is_of_source = in_source[classes][teacher.frames[..., classes].argmax(-1)] > 0
            is_on = (
                (activity[..., group.number] > 0.5) & is_one_sound & is_of_source & (allowed[..., classes] > 0).any(-1)
            )
            frames = event_lengths(is_on)[:, 0]
            shapes = event_shapes(local.float(), is_on)
            chosen, is_sure = group.assign(
                shapes,
                group.blended(mean_by_event(costs[..., classes], is_on), shapes, neighbours),
                mean_by_event(penalties[..., classes], is_on),
                frames,
                self.source_events[classes],
                self.plan.balance,
                sure_share,
            )
            event = number_events(is_on)[..., None]
            claimed = is_on[..., None] * step.student.groups[:, group.number] * in_source
            labels += claimed * (classes[chosen[event]] == torch.arange(costs.shape[2], device=costs.device))
            is_taught += claimed * is_sure[event]
            is_claimed += claimed
        return labels, is_taught, is_claimed


def _activity(step: Step, teacher: Predictions, allowed: Tensor) -> Tensor:
    """(rows, frames, groups): above 0.5 within the events that the plan is to label."""
    activity = step.student.group_labels(teacher.frames) if teacher.fb is None else teacher.fb
    if having(step.batch, "tags"):  # they teach the classes' head, and not the FB head, what is of no class
        class_scores = (teacher.frames * allowed) @ step.student.groups
        activity = activity.minimum(0.5 * class_scores / LEAST_CLASS_SCORE)  # so that the least comes to 0.5
    activity = smoothed(activity)
    for name, rows in stream_rows({name: step.batch[name] for name in step.pseudo_labels}).items():
        if name in step.superposed:
            activity[rows] *= ~step.superposed[name][:, None, None]
    return activity
