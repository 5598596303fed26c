"""A fast import of Lightning for a process that parses configs and never runs a Trainer.

Lightning imports torchmetrics, TorchDynamo and Triton, which take most of its import time.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _Placeholder:
    """Replaces a class that Lightning uses only in a running Trainer."""


# The names that Lightning 2.6 reads from each module while it is imported.
STUB_MODULES: dict[str, dict[str, Any]] = {
    "torchmetrics": {"__version__": "1.0.0", "Metric": _Placeholder, "MetricCollection": _Placeholder},
    "torch._dynamo": {"OptimizedModule": _Placeholder, "disable": lambda function, *_, **__: function},
    "triton.runtime.jit": {"JITFunction": _Placeholder},
}


def import_lightning_for_parsing() -> None:
    """Import Lightning with `STUB_MODULES`. Later imports get the real modules, but Lightning cannot run a Trainer."""
    names = STUB_MODULES.keys() - sys.modules.keys()
    for name in names:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(STUB_MODULES[name])
    try:
        import_module("lightning")
    finally:
        for name in names:
            del sys.modules[name]
