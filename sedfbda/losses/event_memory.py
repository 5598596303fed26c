"""The target's latest events. One batch has too few to show the classes' shares, or which events are alike."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sedfbda.losses.events import believable_shares, surest_of_each_class, unbalanced_plan

REMEMBERED_EVENTS = 1500
SURVEYED_BATCHES = 30  # these show the target's shares. Later ones would show the plan's own work
FULL_MASS_FRAMES = 3  # a shorter event counts for less
BLENDED_SHARE = 0.25  # of the places for events. The rest are empty, unless events average under eight frames apart
NEAR = 0.2  # the cosine distance between shapes at which a neighbour counts 1/e times as much as the event itself


class EventMemory(nn.Module):
    """For one group, foreground or background. Its buffers hold the newest event first.

    Args:
        number: The group's.
        classes: The numbers of its classes.
        shape_size: The length of an event's shape, as from `event_shapes`.
    """

    classes: Tensor
    shapes: Tensor  # (events, shape_size)
    costs: Tensor  # (events, classes)
    penalties: Tensor  # (events, classes)
    masses: Tensor  # (events,), zero for an empty place
    surveyed_events: Tensor  # (classes,), as their costs had them in the first batches
    batches: Tensor

    def __init__(self, number: int, classes: Tensor, shape_size: int) -> None:
        super().__init__()
        self.number = number
        self.register_buffer("classes", classes, persistent=False)
        self.register_buffer("shapes", torch.zeros(REMEMBERED_EVENTS, shape_size))
        self.register_buffer("costs", torch.zeros(REMEMBERED_EVENTS, len(classes)))
        self.register_buffer("penalties", torch.zeros(REMEMBERED_EVENTS, len(classes)))
        self.register_buffer("masses", torch.zeros(REMEMBERED_EVENTS))
        self.register_buffer("surveyed_events", torch.zeros(len(classes)))
        self.register_buffer("batches", torch.zeros((), dtype=torch.long))

    def blended(self, costs: Tensor, shapes: Tensor, neighbours: int) -> Tensor:
        """New events' costs, (events, classes), each averaged with those of its nearest remembered `neighbours`.

        Places past the first `BLENDED_SHARE` keep their costs.
        """
        first, is_filled = math.ceil(BLENDED_SHARE * len(costs)), self.masses > 0
        usual = is_filled.float() @ self.shapes / is_filled.sum().clamp_min(1)
        similarities = F.normalize(shapes[:first] - usual, dim=1) @ F.normalize(self.shapes - usual, dim=1).T
        nearest = similarities.masked_fill_(~is_filled, -torch.inf).topk(neighbours)
        weights = ((nearest.values - 1) / NEAR).exp()[..., None]  # (events, neighbours, 1)
        blended = (costs[:first] + (weights * self.costs[nearest.indices]).sum(1)) / (1 + weights.sum(1))
        return torch.cat([blended, costs[first:]])

    def assign(
        self,
        shapes: Tensor,
        costs: Tensor,
        penalties: Tensor,
        frames: Tensor,
        source_events: Tensor,
        balance: float,
        sure_share: float,
    ) -> tuple[Tensor, Tensor]:
        """Remember new events. Gives each one's class within the group, and whether it is among the surest of that.

        `penalties` add to the costs, but hold for the event alone and not for its neighbours.
        A place with no `frames` holds no event. It has no mass, and its results mean nothing.
        """
        new_masses = (frames / FULL_MASS_FRAMES).clamp_max(1)
        self.surveyed_events += (self.batches < SURVEYED_BATCHES) * (new_masses @ (-costs - penalties).softmax(1))
        self.batches += (frames > 0).any()
        shares, trust = believable_shares(source_events, self.surveyed_events)

        all_costs = torch.cat([costs + penalties, self.costs + self.penalties])
        masses = torch.cat([new_masses, self.masses])
        newest = (masses == 0).int().argsort(stable=True)[:REMEMBERED_EVENTS]
        for kept, new in (self.shapes, shapes), (self.costs, costs), (self.penalties, penalties):
            kept.copy_(torch.cat([new, kept])[newest])
        self.masses.copy_(masses[newest])
        masses = masses / masses.sum()
        log_plan = unbalanced_plan(all_costs, masses, shares, trust * balance)
        return log_plan[: len(costs)].argmax(1), surest_of_each_class(log_plan, masses, sure_share, len(costs))
