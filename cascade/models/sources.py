"""Finding a model: by a name or a Hugging Face id that ships, in a file or a folder, or on the Hub."""

import contextlib
import difflib
import logging
import os
from functools import cache
from pathlib import Path

from cascade import catalog, storage
from cascade.errors import CascadeError, unknown_name
from cascade.models.configs import read_config
from cascade.models.shape import DenseShape, Model

_CONFIG, _QUANTIZATION = "config.json", "hf_quant_config.json"


def load_model(name: str) -> Model:
    if name in catalog.model_names():
        return DenseShape(**catalog.shipped("models")[name]).model
    if catalog.is_hub_id(name):
        return _by_id(name)
    if not catalog.is_path(name):
        raise unknown_model(name)
    path = storage.expanded(name)
    path = path / _CONFIG if os.path.isdir(path) else path  # noqa: PTH112
    return _read(path, path)


def unknown_model(name: str) -> CascadeError:
    """People often leave the owner out of an id."""
    for known in catalog.model_ids():
        if known.partition("/")[2].lower() == name.lower():
            return CascadeError(f"Unknown model {name!r}. Did you mean {known!r}?")
    remedy = "Give a Hugging Face id, or see `cascade model list`."
    return unknown_name("model", name, [*catalog.model_names(), *catalog.model_ids()], remedy)


def _read(path: Path, source: object) -> Model:
    config, beside = storage.read_json_object(path), path.with_name(path.name.replace(_CONFIG, _QUANTIZATION))
    if beside != path and beside.is_file() and not config.get("quantization_config"):
        config["quantization_config"] = storage.read_json_object(beside)
    return read_config(config, source)


@cache
def _by_id(name: str) -> Model:
    for known, config in catalog.shipped("checkpoints").items():
        if known.lower() == name.lower():
            return read_config(config, known)
    return _read(_download(name), name)


def _download(name: str) -> Path:
    """Only the config, into Hugging Face's own cache, from where it is read when there is no network."""
    from huggingface_hub import errors, hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        config = Path(hf_hub_download(name, _CONFIG))
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        nearest = difflib.get_close_matches(name, catalog.model_ids(), n=1, cutoff=0.8)
        raise CascadeError(
            f"{name} is not a file or a built-in model, and Hugging Face did not give its {_CONFIG} "
            f"({type(error).__name__}). {f'Did you mean {nearest[0]!r}? If not, c' if nearest else 'C'}heck the id "
            f"and the network, log in with `hf auth login` if the model is gated, or give the path of its {_CONFIG}."
        ) from None
    with contextlib.suppress(OSError, errors.EntryNotFoundError):  # few checkpoints have one
        hf_hub_download(name, _QUANTIZATION)
    return config
