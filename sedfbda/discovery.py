"""Finding a package's implementations of an interface, so that a new one takes a file and no other change."""

import inspect
import pkgutil
from importlib import import_module
from typing import Any


def implementations(interface: type, package: str) -> list[Any]:
    """The concrete subclasses of `interface` that the modules of `package` define, in order of the modules' names."""
    found = []
    for file in pkgutil.iter_modules(import_module(package).__path__):
        module = import_module(f"{package}.{file.name}")
        for _, candidate in inspect.getmembers(module, inspect.isclass):
            is_defined_here = candidate.__module__ == module.__name__
            if is_defined_here and issubclass(candidate, interface) and not inspect.isabstract(candidate):
                found.append(candidate)
    return found
