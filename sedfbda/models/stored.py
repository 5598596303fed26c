"""A network from what a model file or a checkpoint stores of it."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sedfbda.errors import InputError
from sedfbda.models.encoders import Embedder
from sedfbda.models.history import History
from sedfbda.models.network import MIN_LEVEL_KEY, SEDNetwork
from sedfbda.models.own_classes import own_module, probe_input, probe_of, require_same_probe
from sedfbda.models.settings import Architecture, FrontEnd


def stored_network(description: dict[str, Any], tensors: dict[str, Tensor], embedder: Embedder | None) -> SEDNetwork:
    """In eval mode. It draws nothing from torch's random numbers."""
    tensors = select_weights(tensors)
    settings = FrontEnd(**description["front_end"]), Architecture(**description["architecture"])
    with torch.random.fork_rng(devices=[]):
        backbone = own_module(description["backbone"], "backbone") if "backbone" in description else None
        arguments = description["classes"], description["foreground"], *settings, backbone, embedder
        with torch.device("meta"), _NoDraws():  # a false description must not claim more memory than the file holds
            expected = _shapes(select_weights(SEDNetwork(*arguments).state_dict()))
        if expected != _shapes(tensors):
            if backbone is not None:
                raise InputError(f"its weights do not fit {type(backbone).__name__}. Give the class as it was trained")
            raise ValueError("the tensors do not fit the description")
        network = SEDNetwork(*arguments)
    network.load_state_dict(tensors)
    network.history = History.from_dict(description.get("history", {}))
    own_buffers = dict(backbone.named_buffers("backbone")) if backbone is not None else {}  # a mask may be infinite
    if not all(tensor.isfinite().all() for name, tensor in tensors.items() if name not in own_buffers):
        raise InputError("some of its weights are NaN or infinite")
    return network.eval()


def stored_description(network: SEDNetwork) -> dict[str, Any]:
    """Its description and, for a user's own backbone, a sample of what that computes."""
    description = network.description()
    if network.has_own_backbone:
        description["backbone"]["probe"] = _probe(network)
    return description


def require_same_backbone(network: SEDNetwork, description: dict[str, Any]) -> None:
    if network.has_own_backbone:
        require_same_probe(_probe(network), description["backbone"]["probe"], network.backbone)


@torch.no_grad()
def _probe(network: SEDNetwork) -> list[float]:
    front_end, frames = network.front_end, network.front_end.window_frames
    inputs = [probe_input(1, frames * front_end.hops_per_frame, front_end.n_mels)]
    if network.embedder:
        inputs.append(probe_input(1, frames, network.architecture.embedding_size))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return probe_of(copy.deepcopy(network.backbone).cpu().float().eval()(*inputs))


def select_weights(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A network's state dict without the history's level, which a stored network has in its description."""
    return {name: tensor for name, tensor in state.items() if name != MIN_LEVEL_KEY}


def with_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Those whose names have the prefix, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


class _NoDraws(TorchFunctionMode):
    """Leaves out the layers' first weights. On the meta device, drawing them makes torch import SymPy."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if function.__name__.endswith("uniform_") else function(*args, **(kwargs or {}))
