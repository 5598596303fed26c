"""Making a pretrained encoder from the hub, a folder or a model file. None of them can name code to run."""

import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sedfbda.errors import InputError, first_few
from sedfbda.files import read_text
from sedfbda.models.encoders.families import FAMILIES, Pretrained

log = logging.getLogger(__name__)

MOST_LAYERS = 64
SETTINGS_FILES = ["config.json", "preprocessor_config.json", "processor_config.json"]
WEIGHT_FILES = ["model.safetensors", "model-*-of-*.safetensors"]


def load_pretrained(name: str, layers: Sequence[int] | None = None) -> Pretrained:
    """`name` is a folder, or else a hub id. Layers above those that are used are left out."""
    _require_transformers()
    folder = Path(name) if Path(name).is_dir() else _fetched(name)
    try:
        family, settings = _settings_in(folder)
        depth = settings[family.depth_key]
        layers = sorted(set(layers or family.default_layers(settings)))
        if layers[0] < 0 or layers[-1] > depth:
            raise InputError(f"data.encoder.layers must be from 0 to {depth} for {name}.")
        settings[family.depth_key] = max(1, layers[-1])
        if settings[family.depth_key] < depth:
            settings |= family.truncated_settings
        return _built(family, settings, layers, _tensors_in(folder, family))
    except InputError:
        raise
    except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"The encoder {name} cannot be used: {str(error).splitlines()[0].rstrip('.')}. Give a Whisper, wav2vec2 "
            "or AST model, as `save_pretrained` writes it."
        ) from None


def stored_pretrained(description: dict[str, Any], tensors: dict[str, Tensor]) -> Pretrained:
    """From a `Pretrained`'s `description` and `published_tensors`."""
    _require_transformers()
    family, settings, layers = FAMILIES[description["family"]], description["settings"], description["layers"]
    _require_plausible(family, settings)
    if not 0 < len(layers) <= MOST_LAYERS or not set(layers) <= set(range(settings[family.depth_key] + 1)):
        raise ValueError("the layers are not the encoder's")
    model_class, config = _model_class_and_config(family, settings)
    with torch.device("meta"):  # a false description must not claim more memory than the file holds
        expected = sum(weight.numel() for weight in model_class(config).parameters())
    if expected != sum(tensor.numel() for tensor in tensors.values()):
        raise ValueError("the tensors do not fit the description")
    return _built(family, settings, layers, tensors)


def _require_transformers() -> None:
    if find_spec("transformers") is None:
        raise InputError("A pretrained encoder needs the transformers package. Run `pip install transformers`.")


def _fetched(name: str) -> Path:
    """The hub's folder in its cache. Only settings and safetensors are taken."""
    from huggingface_hub import snapshot_download

    log.info(f"Fetching {name}")
    try:
        return Path(snapshot_download(name, allow_patterns=[*SETTINGS_FILES, *WEIGHT_FILES]))
    except Exception as error:  # the hub's client lets through those of its HTTP library
        raise InputError(
            f"The encoder {name} is not a folder, and cannot be fetched from the Hugging Face hub "
            f"({type(error).__name__}). Check the name and the connection, or give a folder in --data.encoder.name."
        ) from None


def _settings_in(folder: Path) -> tuple[type[Pretrained], dict[str, Any]]:
    config, preprocessor = json.loads(read_text(folder / "config.json")), _read_preprocessor(folder)
    if dict(config).get("model_type") not in FAMILIES:
        raise ValueError(f"its model_type is {config.get('model_type')}")
    family = FAMILIES[config["model_type"]]
    _, with_defaults = _model_class_and_config(family, config)
    settings = {key: getattr(with_defaults, key) for key in family.config_keys}
    settings |= {key: preprocessor[key] for key in family.preprocessor_keys if key in preprocessor}
    for key, default in family.preprocessor_defaults.items():
        if preprocessor.get(key) not in (None, default):
            settings[key] = preprocessor[key]
    settings = json.loads(json.dumps(settings))
    _require_plausible(family, settings)
    return family, settings


def _read_preprocessor(directory: Path) -> dict[str, Any]:
    """The feature extractor's settings. A processor saves them within its own."""
    own_settings, processor_settings = (
        dict(json.loads(read_text(path))) if path.exists() else {}
        for path in (directory / "preprocessor_config.json", directory / "processor_config.json")
    )
    return dict(processor_settings.get("feature_extractor") or own_settings)


def _require_plausible(family: type[Pretrained], settings: dict[str, Any]) -> None:
    """Some sizes cost memory that no weight accounts for."""
    limits = {family.depth_key: MOST_LAYERS, "num_mel_bins": 512, "max_length": 10_000}
    limits |= {"sampling_rate": 192_000, "n_fft": 4096}
    for key, setting in settings.items():
        values = setting if isinstance(setting, list) else [setting]
        if key in ("mean", "std"):
            is_plausible = math.isfinite(setting) and (key == "mean" or setting > 0)
        elif key in family.preprocessor_defaults and type(setting) is not int:
            is_plausible = False
        else:
            is_plausible = all(0 < value <= limits.get(key, 2**16) for value in values if type(value) is int)
        if not is_plausible or len(values) > MOST_LAYERS:
            raise ValueError(f"its {key} is out of range")


def _tensors_in(folder: Path, family: type[Pretrained]) -> dict[str, Tensor]:
    files = [file for pattern in WEIGHT_FILES for file in folder.glob(pattern)]
    if not files:
        raise ValueError("it has no model.safetensors")
    return {re.sub(f"^{family.prefix}", "", name): x for file in files for name, x in load_file(file).items()}


def _model_class_and_config(family: type[Pretrained], settings: dict[str, Any]) -> tuple[Any, Any]:
    from huggingface_hub.errors import StrictDataclassError

    module, name = family.model_class
    model_class = getattr(import_module(f"transformers.models.{module}"), name)
    known = {key: settings[key] for key in family.config_keys if key in settings}
    try:
        return model_class, model_class.config_class(**known, **family.fixed_config)
    except StrictDataclassError as error:
        raise ValueError(error) from None


def _built(
    family: type[Pretrained], settings: dict[str, Any], layers: list[int], tensors: dict[str, Tensor]
) -> Pretrained:
    model_class, config = _model_class_and_config(family, settings)
    with _quiet_transformers(), torch.random.fork_rng(devices=[]):
        model, loaded = model_class.from_pretrained(
            None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
        )
    if loaded["missing_keys"]:
        raise ValueError(f"it lacks the weights {first_few(sorted(loaded['missing_keys']), 3)}")
    return family(model, settings, layers)


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """It would report each weight of the decoder and the upper layers as unexpected."""
    from transformers.utils import logging as theirs

    verbosity, hook = theirs.get_verbosity(), theirs.set_tqdm_hook(_without_bar)
    theirs.set_verbosity_error()
    try:
        yield
    finally:
        theirs.set_verbosity(verbosity)
        theirs.set_tqdm_hook(hook)


def _without_bar(factory: Any, arguments: Any, options: dict[str, Any]) -> Any:
    return factory(*arguments, **{**options, "disable": True})
