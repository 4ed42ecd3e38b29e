"""The defaults that a scenario's hardware, model and preset bring. A faulty one is reported when it is used."""

import contextlib
import os
from collections.abc import Mapping
from functools import cache
from typing import Any

from cascade import catalog, locations, storage
from cascade.errors import CascadeError
from cascade.models.shape import Model
from cascade.models.sources import load_model

PAPER_HARDWARE, PAPER_MAX_MODEL_LEN = "gb200", 131_072

_ENGINE_FIELDS = ("chunk_size", "max_batch_size", "block_size", "max_model_len")
_MEASURED_FIELDS = ("model", "tensor_parallel", "weights", "kv_dtype")
# Those of `vllm serve` 0.32.0 that do not depend on the GPU or the model.
_STOCK_SCHEDULER = {"policy": "fcfs", "async_scheduling": True}
_STOCK = {**_STOCK_SCHEDULER, "serving_overheads": True, "gpu_memory_utilization": 0.92, "dram_gb": 0, "nvme_gb": 0}

BRINGERS = {"hardware", "model", "preset"}
# These never count among a scenario's `model_fields_set`, unless the user set them.
BROUGHT_FIELDS = ("instances", *_ENGINE_FIELDS, *_MEASURED_FIELDS, *_STOCK, "cudagraph_tokens")


def brought_defaults(fields: Mapping[str, Any]) -> dict[str, Any]:
    profile, is_stock = _profile(fields.get("hardware", PAPER_HARDWARE)), fields.get("preset") == "vllm"
    if profile.get("kind") == catalog.SERVER_PROFILE:
        engine = profile.get("engine")
        measured = {
            name: engine[name] for name in _ENGINE_FIELDS if isinstance(engine, dict) and type(engine.get(name)) is int
        }
        return {**(_STOCK_SCHEDULER if is_stock else {}), "instances": 1, "tensor_parallel": 1, **measured}
    deployment = profile.get("deployment") if profile.get("kind") == catalog.LAYER_PROFILE else None
    measured = {
        name: deployment[name] for name in _MEASURED_FIELDS if isinstance(deployment, dict) and name in deployment
    }
    model = _model(fields.get("model", measured.get("model")))
    defaults = _stock_vllm(profile, model, fields) if is_stock else {}
    if model and model.longest_tokens and (is_stock or model.longest_tokens < PAPER_MAX_MODEL_LEN):
        defaults["max_model_len"] = min(model.longest_tokens, 10**8)
    if profile.get("kv_dtypes") == {"bf16"}:
        defaults["kv_dtype"] = "bf16"
    return defaults | measured


def _stock_vllm(profile: Mapping[str, Any], model: Model | None, fields: Mapping[str, Any]) -> dict[str, Any]:
    """From `EngineArgs.get_batch_defaults` and `VllmConfig._set_cudagraph_sizes`."""
    hbm_gib = profile.get("hbm_gb", 0) * 1e9 / 2**30
    is_large = hbm_gib >= 70 and "a100" not in str(profile.get("name"))
    chunk_size, sequences = (16_384, 1024) if hbm_gib >= 160 else (8192, 1024) if is_large else (2048, 256)
    sequences = min(sequences, _whole(fields.get("chunk_size")) or chunk_size)
    largest_graph = 1024 if profile.get("is_blackwell") else 512
    decode_tokens = (_whole(fields.get("max_batch_size")) or sequences) * (
        1 + (_whole(fields.get("draft_tokens")) or 0)
    )
    return {
        **_STOCK,
        "chunk_size": chunk_size,
        "max_batch_size": sequences,
        "cudagraph_tokens": min(2 * decode_tokens, largest_graph),
        "kv_dtype": model.kv_dtype if model else "bf16",
    }


def _whole(value: object) -> int | None:
    """A flag's value is still text."""
    return int(str(value)) if str(value).isdecimal() and len(str(value)) < 10 else None


def _model(name: object) -> Model | None:
    with contextlib.suppress(CascadeError):
        if isinstance(name, str | os.PathLike):
            return load_model(name if isinstance(name, str) else catalog.path_text(name))
    return None


def _profile(hardware: object) -> dict[str, Any]:
    with contextlib.suppress(CascadeError):
        if isinstance(hardware, str | os.PathLike):
            return _shipped_profile(hardware) if hardware in catalog.hardware_names() else _read_profile(hardware)
    return {}


@cache
def _shipped_profile(name: str) -> dict[str, Any]:
    return _read_profile(locations.DATA / "hardware" / f"{name}.json")


def _read_profile(path: storage.PathLike) -> dict[str, Any]:
    """Only what bears on a default."""
    content = storage.read_json_object(path)
    facts = {key: content.get(key) for key in ("kind", "name", "engine", "deployment")}
    with contextlib.suppress(KeyError, TypeError, ValueError):  # each kind of profile has only the first few
        facts["hbm_gb"] = float(content["figures"]["hbm_gb"]["value"])
        facts["is_blackwell"] = "nvfp4" in content["gemm"]["latency_us"]
        facts["kv_dtypes"] = {fit["kv_dtype"] for fit in content["attention"]["decode"]}
    return facts
