"""Settings as JSON's types, for configs, checkpoints and loggers."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np


def plain(value: Any) -> Any:
    """Dataclasses become dicts, tuples lists, and paths text. Other objects stay as they are."""
    if is_dataclass(value) and type(value).__module__.startswith("sedfbda."):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_plain, [*value, *value.values()]))
    if isinstance(value, list):
        return all(map(is_plain, value))
    return type(value) in (str, int, float, bool, type(None))


def kept_arguments(given: object) -> dict[str, Any]:
    """The arguments that an object keeps as attributes of the same names."""
    names = inspect.signature(type(given).__init__).parameters
    return {name: getattr(given, name) for name in names if name in getattr(given, "__dict__", ())}


def flat(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one, with dotted keys."""
    if not isinstance(settings, Mapping):
        return {prefix.removesuffix("."): settings}
    return {key: value for name, part in settings.items() for key, value in flat(part, f"{prefix}{name}.").items()}
