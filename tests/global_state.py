"""A program that uses the library in a fresh process, and fails if that changes the process.

It takes a run, a corpus and a config. The first state is taken before any package is imported.
"""

import logging
import os
import platform
import random
import signal
import sys
import warnings
from pathlib import Path

# What torch, Lightning and POT's scikit-learn set when they are imported.
THEIR_VARIABLES = {
    "TORCHINDUCTOR_CACHE_DIR",
    "PYTORCH_NVML_BASED_CUDA_CHECK",
    "KMP_INIT_AT_FORK",
    "KMP_DUPLICATE_LIB_OK",
}


def process_state(ignored=()):
    return {
        **{name: value for name, value in os.environ.items() if name not in ignored},
        "folder": Path.cwd(),
        "logging": (logging.root.level, logging.root.handlers[:], logging.getLogger("sedfbda").handlers[:]),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "allocator calls": len(allocator_calls),
        "stand-in": "pkg_resources" in sys.modules and not hasattr(sys.modules["pkg_resources"], "require"),
    }


def state_of_packages():
    import numpy
    import pandas
    import torch

    return {
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
        "lightning": logging.getLogger("lightning.pytorch").level,
        "warnings": warnings.filters[:],
        "patches": (numpy.geterr(), pandas.DataFrame.to_numpy),
    }


def require_same(before, after):
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    assert not changed, changed


allocator_calls = []
sys.addaudithook(
    lambda event, details: event == "ctypes.dlsym" and details[1] == "mallopt" and allocator_calls.append(1)
)
run, corpus, config = sys.argv[1:]
at_start, at_start_but_theirs = process_state(), process_state(THEIR_VARIABLES)

import sedfbda  # noqa: E402

sedfbda.Detector.load(run)(next(Path(corpus).rglob("*.wav")))
require_same(at_start, process_state())

fit = sedfbda.fit
packages = state_of_packages()
fit("best.yaml", config, {"data.root": corpus, "adapt.model.active_weight": 1, "trainer.deterministic": True})
require_same(at_start_but_theirs, process_state(THEIR_VARIABLES))
require_same(packages, state_of_packages())

if platform.libc_ver()[0] == "glibc":  # and the check can tell
    sedfbda.keep_freed_memory()
    assert allocator_calls
