"""The model file: tensors and JSON in one safetensors file. It names no code, so loading it runs none."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch

from sedfbda.errors import InputError
from sedfbda.files import PathLike, model_file, write_bytes
from sedfbda.models.checkpoints import CHECKPOINT_SUFFIX, load_checkpoint_networks
from sedfbda.models.encoders.settings import stored_embedder
from sedfbda.models.network import SEDNetwork
from sedfbda.models.own_classes import OwnClass, trusting
from sedfbda.models.stored import require_same_backbone, select_weights, stored_description, stored_network, with_prefix

FORMAT_VERSION = 2
ENCODER_PREFIX = "encoder."


def save_model(path: PathLike, network: SEDNetwork, decoder: dict[str, Any] | None = None) -> None:
    """Write all that inference needs. `decoder` is a `Decoder.to_dict()`; without it the paper's median is used."""
    header = {"format_version": FORMAT_VERSION, **stored_description(network), "decoder": decoder}
    weights = select_weights(network.state_dict())
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in weights.items()}  # none tied
    if network.embedder:
        tensors |= {ENCODER_PREFIX + name: tensor for name, tensor in network.embedder.tensors().items()}
    write_bytes(path, safetensors.torch.save(tensors, {"sedfbda": json.dumps(header)}))


def load_model(path: PathLike, trust: OwnClass | Iterable[OwnClass] = ()) -> tuple[SEDNetwork, dict[str, Any] | None]:
    """The network, in eval mode, and its decoder's settings.

    `path` is a model file, a run's folder, or a checkpoint, which gives its student and no decoder.
    `trust` has the class of a backbone or an encoder of your own, or such a module to copy.
    """
    path = model_file(path)
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give the model.safetensors of a finished run.")
    with trusting(trust):
        if path.suffix == CHECKPOINT_SUFFIX:
            return load_checkpoint_networks(path)["student"], None
        return _load_model_file(path)


def _load_model_file(path: Path) -> tuple[SEDNetwork, dict[str, Any] | None]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["sedfbda"])
            if header["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"its format, {header['format_version']}, is newer than this release's. Upgrade sedfbda"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        embedder = stored_embedder(header.get("encoder"), with_prefix(tensors, ENCODER_PREFIX))
        own = {name: tensor for name, tensor in tensors.items() if not name.startswith(ENCODER_PREFIX)}
        network = stored_network(header, own, embedder)
        require_same_backbone(network, header)
        return network, header["decoder"]
    except InputError as error:
        raise InputError(f"{path} cannot be loaded: {str(error).rstrip('.')}.") from None
    except safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError:
        raise InputError(
            f"{path} is damaged, or is not a sedfbda model file. Give the model.safetensors of a finished run."
        ) from None
