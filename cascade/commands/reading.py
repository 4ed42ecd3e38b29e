"""Reading a deployment from the command line that starts it in vLLM."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from cascade import catalog
from cascade.commands import add_ons
from cascade.commands.flags import Flags, words_of
from cascade.errors import CascadeError, CascadeWarning
from cascade.fields import POOL_FIELDS
from cascade.models.sources import load_model
from cascade.scenario import Scenario

_COUNTS = {
    **{"tensor-parallel-size": "tensor_parallel", "max-num-batched-tokens": "chunk_size", "block-size": "block_size"},
    **{"max-num-seqs": "max_batch_size", "max-cudagraph-capture-size": "cudagraph_tokens"},
}
_SWITCHES = {"async-scheduling": "async_scheduling", "enable-prefix-caching": "prefix_caching"}
# To pass over one of these would give an answer for other GPUs than the command's. Each has its harmless value.
_REFUSED = {
    **{"pipeline-parallel-size": 1, "decode-context-parallel-size": 1},
    **{"prefill-context-parallel-size": 1, "cpu-offload-gb": 0},
}
_SIXTEEN_BITS = ("bfloat16", "float16", "half")
_KV_DTYPES = dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"), "fp8") | dict.fromkeys(_SIXTEEN_BITS, "bf16")
_WEIGHTS = {
    **dict.fromkeys(("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16"), "int4"),
    **{"fp8": "fp8", "mxfp4": "mxfp4", "modelopt_fp4": "nvfp4", "modelopt": None, "compressed-tensors": None},
}
_OTHERS = (
    *("data-parallel-size", "enable-expert-parallel", "max-model-len", "gpu-memory-utilization", "kv-cache-dtype"),
    *("kv-cache-memory-bytes", "kv-offloading-size", "speculative-config"),
)
_SPECULATION = {"spec-method": "method", "spec-model": "model", "spec-tokens": "num_speculative_tokens"}
_DRAFTS_EXAMPLE = """'{"method": "mtp", "num_speculative_tokens": 2}'"""
_STARTS_SERVER = re.compile(r"serve|.*\.api_server|.*vllm-openai(:.*)?")  # the last is Docker's image
_ALLOWS_LONG = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
_EXAMPLE = '"vllm serve Qwen/Qwen3-32B --tensor-parallel-size 2"'


def from_vllm(command: str, **fields: Any) -> Scenario:
    """Return the scenario of one server that this command starts, under the `vllm` preset.

    A warning names the flags that the simulation ignores.

    Args:
        command: Such as `vllm serve Qwen/Qwen3-32B --tensor-parallel-size 2`, or a script that `plan` wrote.
        **fields: Fields of a `Scenario`, such as `hardware` and `trace`. They come before the command's.
    """
    return Scenario(**{**fields_of(command, fields), **fields})


def fields_of(command: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Of one server; or of a script, with LMCache's server, or a prefill server and a decode server."""
    words = words_of(command)
    starts = [at for at, word in enumerate(words) if _STARTS_SERVER.fullmatch(word)]
    if not starts:
        raise CascadeError(f"That is not a vLLM command. Give one like {_EXAMPLE}, in quotes.")
    lmcache = next((at for at in range(len(words)) if words[at : at + 2] == ["lmcache", "server"]), None)
    starts = [
        starts[0],
        *(at for at in starts[1:] if words[at - 1] == "vllm" and at > starts[0] + 2),
    ]  # not Docker's own

    def flags_from(start: int, known: tuple[str, ...] = ()) -> Flags:
        later = (at - 1 for at in (*starts, (lmcache or 0) + 1) if at > start + 1)
        return Flags(words[start + 1 : min(later, default=len(words))], known)

    variables = [word.partition("=")[0] for word in words[: starts[0]] if re.match(r"VLLM_\w+=", word)]
    ignored, by_role = [name for name in variables if name != _ALLOWS_LONG], dict[str, dict[str, Any]]()
    for flags in (flags_from(start, (*_COUNTS, *_SWITCHES, *_REFUSED, *_OTHERS)) for start in starts):
        role, has_tiers = add_ons.connectors(flags, has_peer=len(starts) > 1)
        if role in by_role:
            continue
        fields = by_role[role] = _server_fields(flags, overrides, is_long=_ALLOWS_LONG in variables)
        if has_tiers:
            fields |= add_ons.tiers(None if lmcache is None else flags_from(lmcache + 1), overrides)
        ignored += [f"--{name}" for name in flags]
    if ignored:
        message = f"The simulation ignores these parts of the vLLM command: {', '.join(dict.fromkeys(ignored))}."
        warnings.warn(message, CascadeWarning, stacklevel=3)
    if by_role.keys() != {add_ons.PRODUCER, add_ons.CONSUMER}:
        return next(iter(by_role.values()))
    prefill, decode = by_role[add_ons.PRODUCER], by_role[add_ons.CONSUMER]
    shared = {name: value for name, value in prefill.items() if name not in POOL_FIELDS}
    return shared | decode | {f"prefill_{name}": prefill[name] for name in POOL_FIELDS if name in prefill}


def _server_fields(flags: Flags, overrides: Mapping[str, Any], *, is_long: bool) -> dict[str, Any]:
    stretchers = [
        f"{name}{value}" for name, value in flags.items() if name.startswith(("hf-overrides", "rope-scaling"))
    ]
    is_long = is_long or any(re.search("rope|max.position", each) for each in stretchers)
    if re.fullmatch(r'\{"max_position_embeddings": ?\d+\}', str(flags.get("hf-overrides"))):
        del flags["hf-overrides"]
    for name, harmless in _REFUSED.items():
        if flags.number(name, harmless) != harmless:
            raise CascadeError(f"Cascade does not model vLLM's --{name}. Leave it out, and size the rest without it.")
    flags.choice("dtype", dict.fromkeys(_SIXTEEN_BITS))
    if not (model := overrides.get("model") or flags.get("model")):
        raise CascadeError(f"The vLLM command names no model. Put it right after `serve`, as in {_EXAMPLE}.")
    flags.pop("model", None)
    if flags.get("max-model-len") in ("auto", "-1"):
        del flags["max-model-len"]
    offloaded_gib = flags.number("kv-offloading-size")
    fields: dict[str, Any] = {
        **{field: flags.count(name) for name, field in _COUNTS.items()},
        **{field: flags.switch(name) for name, field in _SWITCHES.items()},
        "max_model_len": flags.count("max-model-len"),
        "gpu_memory_utilization": flags.number("gpu-memory-utilization"),
        "kv_dtype": flags.choice("kv-cache-dtype", _KV_DTYPES),
        "weights": flags.choice("quantization", _WEIGHTS),
        "dram_gb": offloaded_gib and offloaded_gib * 2**30 / 1e9,
        "expert_load": "balanced" if flags.switch("enable-eplb") else None,
        "draft_tokens": _draft_tokens(flags),
        "extended_context": is_long or None,
        **({"cudagraph_tokens": 0} if flags.switch("enforce-eager") else {}),
    }
    fields = {
        "preset": "vllm",
        "model": model,
        "tensor_parallel": 1,
        **{k: v for k, v in fields.items() if v is not None},
    }
    fields |= _layout(flags, fields) | add_ons.hook(flags)
    if fields.get("policy") in catalog.SIZE_THEIR_STEPS:
        stock = Scenario(preset="vllm", **{name: overrides[name] for name in overrides.keys() & {"hardware"}})
        fields["chunk_size"] = max(catalog.LEAST_LIVE_CHUNK, fields.setdefault("max_batch_size", stock.max_batch_size))
    return fields


def _draft_tokens(flags: Flags) -> int | None:
    """vLLM takes the config as JSON, key by key after a dot, or through flags of their own."""
    config = flags.mapping("speculative-config", _DRAFTS_EXAMPLE)
    for flag in [flag for flag in flags if flag in _SPECULATION or flag.startswith(("speculative-config.", "sc."))]:
        config[_SPECULATION.get(flag) or flag.partition(".")[2].replace("-", "_")] = flags.pop(flag)
    if not config:
        return None
    if not str(tokens := config.get("num_speculative_tokens")).isdecimal():
        raise CascadeError(f"Give vLLM's --speculative-config a whole num_speculative_tokens, as in {_DRAFTS_EXAMPLE}.")
    flags |= {f"speculative-config.{key}": True for key in config if key not in _SPECULATION.values()}  # ignored
    if not re.search("mtp|eagle", method := str(config.get("method") or config.get("model") or "mtp"), re.IGNORECASE):
        message = (
            f"Drafting by {method!r:.60} is simulated as one more layer of the model, as in MTP. Its real cost and "
            "its acceptance can differ widely, so set accepted_tokens to what you measure."
        )
        warnings.warn(message, CascadeWarning, stacklevel=4)
    return int(str(tokens))


def _layout(flags: Flags, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Data-parallel ranks share a model's experts. Without experts they are instances."""
    model, width = load_model(Scenario(model=fields["model"]).model), fields["tensor_parallel"]
    ranks, is_spread = flags.count("data-parallel-size") or 1, flags.switch("enable-expert-parallel")
    layout = {"instances": ranks, "attention_dp": 1, "expert_parallel": 1}
    if model.has_experts:
        layout = {"instances": 1, "attention_dp": ranks, "expert_parallel": width * ranks if is_spread else 1}
    per_token = model.memory(fields.get("kv_dtype", model.kv_dtype), max(1, width)).per_token
    if per_token and (gpu_bytes := flags.count("kv-cache-memory-bytes")):
        layout["hbm_kv_tokens"] = int(gpu_bytes / per_token) * layout["attention_dp"]
    return layout
