"""Backbones and encoders of a user's own. A file holds their weights, and only the user can name their code."""

import copy
import math
import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from sedfbda.errors import InputError
from sedfbda.plain_data import is_plain, kept_arguments, plain

PROBE_VALUES, PROBE_TOLERANCE = 8, 0.02
OwnClass = type[nn.Module] | nn.Module | str  # a class, a module to copy, or a class's import path
_trusted: ContextVar[tuple[type[nn.Module] | nn.Module, ...]] = ContextVar("trusted", default=())


@contextmanager
def trusting(classes: OwnClass | Iterable[OwnClass]) -> Iterator[None]:
    """Within it, a model file or a checkpoint may hold weights for these classes."""
    given = [classes] if isinstance(classes, type | nn.Module | str) else classes
    token = _trusted.set((*map(_imported, given), *_trusted.get()))
    try:
        yield
    finally:
        _trusted.reset(token)


def describe_own(module: nn.Module) -> dict[str, Any]:
    """Its class's bare name, which is only ever compared, and the plain arguments that it keeps."""
    arguments = plain(kept_arguments(module))
    return {"class": type(module).__name__, "arguments": {key: x for key, x in arguments.items() if is_plain(x)}}


def own_module(description: dict[str, Any], role: str) -> nn.Module:
    """A new module of the trusted class that has the described name."""
    name = description["class"]
    for given in _trusted.get():
        if isinstance(given, nn.Module):
            if describe_own(given).items() <= description.items():
                return copy.deepcopy(given).cpu()
        elif given.__name__ == name:
            try:
                return given(**description["arguments"])
            except TypeError as error:
                raise InputError(
                    f"its {role} cannot be made from the arguments that it kept ({error}). "
                    "Give a module in `trust`, or a class of that name with defaults for them"
                ) from None
    raise InputError(
        f"its {role} is of the class {name[:100]!r}, and a file cannot choose code to run. "
        "Name that class with --trust MODULE.CLASS, or in Python with `trust`"
    )


def probe_input(*shape: int) -> Tensor:
    """Values from -1 to 1 that look random, and are the same on every machine."""
    return (torch.arange(math.prod(shape)) ** 2 % 10_007 / 5003.5 - 1).view(shape)


def probe_of(output: Tensor) -> list[float]:
    """A few numbers that stand for what a module made of the `probe_input`."""
    weights = probe_input(PROBE_VALUES, output.numel())
    return [float(f"{value:.3g}") for value in weights @ output.flatten().float().cpu()]


def require_same_probe(probe: list[float], stored: list[float], module: nn.Module) -> None:
    """Weights of the right shapes prove little: an argument that was not kept falls back to its default."""
    if math.dist(probe, stored) > PROBE_TOLERANCE * math.hypot(*stored):
        raise InputError(
            f"{type(module).__name__} does not compute what it did in training. Trust the class as it was then, "
            "or one whose defaults are the arguments that it had, or in Python such a module"
        )


def _imported(given: OwnClass) -> type[nn.Module] | nn.Module:
    try:
        found = pkgutil.resolve_name(given) if isinstance(given, str) else given
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{given} cannot be imported ({error}). Put its folder on PYTHONPATH.") from None
    if not (isinstance(found, nn.Module) or (isinstance(found, type) and issubclass(found, nn.Module))):
        raise InputError(f"{given} is not a torch module's class. Give it as MODULE.CLASS.")
    return found
