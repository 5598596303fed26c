"""The events of a batch, and their unbalanced transport to the source's classes."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

SINKHORN_STEPS = 100
DEAREST = 30.0  # nats above an event's cheapest class. It keeps the kernel within float32
SHAPE_TERMS = 3  # an event's mean, its slope and its arch
ABSENT_BELOW = 0.2  # of a class's share in the source
UNLIKE_SOURCE = 0.2  # nats between the domains' shares, at which the balance is halved


def number_events(is_on: Tensor) -> Tensor:
    """Boolean (rows, frames) -> the number of each frame's unbroken run, from zero. It means nothing between runs."""
    return (onsets(is_on).flatten().cumsum(0) - 1).clamp_min(0).view_as(is_on)


def sum_by_event(values: Tensor, is_on: Tensor) -> Tensor:
    """(rows, frames, n) -> (the most runs that there could be, n): each run's sum, and then zeros."""
    rows, frames = is_on.shape
    sums = values.new_zeros(rows * math.ceil(frames / 2), values.shape[2])
    return sums.index_add(0, number_events(is_on).flatten(), (values * is_on[..., None]).flatten(0, 1))


def event_lengths(is_on: Tensor) -> Tensor:
    """Each run's frames, and then zeros: (the most runs that there could be, 1)."""
    return sum_by_event(is_on[..., None].float(), is_on)


def mean_by_event(values: Tensor, is_on: Tensor) -> Tensor:
    """As `sum_by_event`."""
    return sum_by_event(values, is_on) / event_lengths(is_on).clamp_min(1)


def event_shapes(values: Tensor, is_on: Tensor) -> Tensor:
    """(rows, frames, n) -> (runs, SHAPE_TERMS * n): each run's course as cosine terms, whatever its length."""
    event = number_events(is_on)
    times = torch.arange(is_on.shape[1], device=values.device).to(values.dtype).expand_as(is_on)[..., None]
    lengths = event_lengths(is_on).clamp_min(1)
    progress = 0.5 + (times - mean_by_event(times, is_on)[event]) / lengths[event]
    waves = (torch.pi * torch.arange(SHAPE_TERMS, device=values.device) * progress).cos()
    return mean_by_event((waves[..., None] * values[:, :, None]).flatten(2), is_on)


def onsets(is_on: Tensor) -> Tensor:
    """Boolean (rows, frames, ...): where a run of frames begins."""
    was_on = torch.cat([torch.zeros_like(is_on[:, :1]), is_on[:, :-1]], 1)
    return is_on & ~was_on


def unbalanced_plan(cost: Tensor, masses: Tensor, shares: Tensor, balance: Tensor | float) -> Tensor:
    """The log-probabilities (events, classes) with which each event goes to each class.

    The plan P minimises <P, cost> - entropy(P) + balance * KL(P's columns, shares), with rows that sum to `masses`.
    `masses` (events,) and `shares` (classes,) each sum to 1.
    """
    log_kernel = (cost.amin(1, keepdim=True) - cost).clamp_min(-DEAREST)
    kernel, scale = log_kernel.exp(), torch.ones_like(shares)
    exponent = balance / (balance + 1)
    for _ in range(SINKHORN_STEPS):
        scale = (shares / (masses / (kernel @ scale) @ kernel)) ** exponent
    return (log_kernel + scale.log()).log_softmax(1)


def believable_shares(source_events: Tensor, target_events: Tensor) -> tuple[Tensor, Tensor]:
    """The classes' shares to balance toward, and how far to trust them, from 0 to 1. The inputs are counts, (classes,).

    A site need not hold every class. One that is all but unheard keeps its own share, and where the two
    domains' shares lie further apart than a change of voice or room explains, there is no balancing.
    """
    source, target = source_events / source_events.sum(), (target_events / target_events.sum()).clamp_min(1e-9)
    shares = target.where(target < ABSENT_BELOW * source, source)
    divergence = F.kl_div(source.log(), target, reduction="sum")
    return shares / shares.sum(), 1 / (1 + (divergence / UNLIKE_SOURCE) ** 4)


def surest_of_each_class(log_plan: Tensor, masses: Tensor, share: Tensor | float, first: int) -> Tensor:
    """For the `first` events, whether each lies within the surest `share` of the mass that goes to its class."""
    best = log_plan.topk(2)
    classes, margins = best.indices[:, 0], best.values[:, 0] - best.values[:, 1]
    doubts, surest_first = (-margins).sort()
    is_of_class = classes[surest_first] == torch.arange(log_plan.shape[1], device=classes.device)[:, None]
    mass_so_far = F.pad((is_of_class * masses[surest_first]).cumsum(1), (1, 0))  # (classes, events + 1)
    own = classes[:first]
    surer = mass_so_far[own, torch.searchsorted(doubts, -margins[:first])]
    return surer < share * mass_so_far[:, -1][own]
