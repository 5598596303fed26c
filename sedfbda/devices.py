"""Choosing a device."""

import logging
from typing import Any

import torch

from sedfbda.errors import InputError

log = logging.getLogger(__name__)


def available_device(name: str, option: str) -> torch.device:
    try:
        return torch.empty(0, device=safe_accelerator(name)).device
    except RuntimeError, AssertionError:
        raise InputError(f"The device {name} is not available. Try {option} cpu.") from None


def safe_accelerator(asked: Any) -> Any:
    """`auto` means CUDA where it works, and else the CPU. On Apple's MPS, batch norm has given wrong gradients."""
    if asked != "auto":
        return asked
    if not torch.cuda.is_available():
        return "cpu"
    if torch.version.hip or _has_kernels(torch.cuda.get_device_capability(), torch.cuda.get_arch_list()):
        return "cuda"
    log.warning(f"This build of torch has no code for the {torch.cuda.get_device_name()}, so the CPU is used.")
    return "cpu"


def _has_kernels(capability: tuple[int, int], builds: list[str]) -> bool:
    """A binary, such as sm_80, serves later GPUs of its generation, and portable code, compute_80, all later ones."""
    for build in builds:
        kind, _, number = build.partition("_")
        built_for = divmod(int(number.rstrip("af")), 10)
        if built_for <= capability and (kind == "compute" or built_for[0] == capability[0]):
            return True
    return False
