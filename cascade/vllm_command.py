"""Reading a deployment from the command line that starts it in vLLM."""

import contextlib
import itertools
import json
import re
import shlex
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from cascade import storage
from cascade.errors import CascadeError, CascadeWarning
from cascade.models.sources import load_model
from cascade.scenario import Scenario

_SHORT = {
    **{"-tp": "tensor-parallel-size", "-dp": "data-parallel-size", "-ep": "enable-expert-parallel"},
    **{"-pp": "pipeline-parallel-size", "-dcp": "decode-context-parallel-size", "-q": "quantization"},
    **{"-pcp": "prefill-context-parallel-size", "-sc": "speculative-config", "-cc": "compilation-config"},
}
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
_ENDS_COMMAND = ("|", "||", "&", "&&", ";", "#")
_EXAMPLE = '"vllm serve Qwen/Qwen3-32B --tensor-parallel-size 2"'


def from_vllm(command: str, **fields: Any) -> Scenario:
    """Return the scenario of one server that this command starts, under the `vllm` preset.

    A warning names the flags that the simulation ignores.

    Args:
        command: Such as `vllm serve Qwen/Qwen3-32B --tensor-parallel-size 2`.
        **fields: Fields of a `Scenario`, such as `hardware` and `trace`. They come before the command's.
    """
    return Scenario(**{**fields_of(command, fields), **fields})


def fields_of(command: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    flags = _Flags(command)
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
    fields = {
        **{field: flags.count(name) for name, field in _COUNTS.items()},
        **{field: flags.switch(name) for name, field in _SWITCHES.items()},
        "max_model_len": flags.count("max-model-len"),
        "gpu_memory_utilization": flags.number("gpu-memory-utilization"),
        "kv_dtype": flags.choice("kv-cache-dtype", _KV_DTYPES),
        "weights": flags.choice("quantization", _WEIGHTS),
        "dram_gb": offloaded_gib and offloaded_gib * 2**30 / 1e9,
        "expert_load": "balanced" if flags.switch("enable-eplb") else None,
        "draft_tokens": _draft_tokens(flags),
        "extended_context": flags.stretches_context or None,
        **({"cudagraph_tokens": 0} if flags.switch("enforce-eager") else {}),
    }
    fields = {
        "preset": "vllm",
        "model": model,
        "tensor_parallel": 1,
        **{k: v for k, v in fields.items() if v is not None},
    }
    fields |= _layout(flags, fields)
    if ignored := [*flags.variables, *(f"--{name}" for name in flags)]:
        message = f"The simulation ignores these parts of the vLLM command: {', '.join(ignored)}."
        warnings.warn(message, CascadeWarning, stacklevel=3)
    return fields


def _draft_tokens(flags: "_Flags") -> int | None:
    """vLLM takes the config as JSON, key by key after a dot, or through flags of their own."""
    config = given = flags.pop("speculative-config", {})
    with contextlib.suppress(ValueError):
        config = json.loads(given) if isinstance(given, str) else given
    if not isinstance(config, dict):
        raise CascadeError(f"vLLM's --speculative-config needs JSON, as in {_DRAFTS_EXAMPLE}, not {given!r:.60}.")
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


def _layout(flags: "_Flags", fields: Mapping[str, Any]) -> dict[str, Any]:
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


def _spelt_out(name: str) -> str:
    """vLLM takes the start of a flag for the flag."""
    whole = [flag for flag in (*_COUNTS, *_SWITCHES, *_REFUSED, *_OTHERS) if flag.startswith(name)]
    return whole[0] if len(whole) == 1 and "-" in name else name


class _Flags(dict[str, Any]):
    """Each flag's value, or True. Reading one takes it out, which leaves those that are ignored."""

    def __init__(self, command: str) -> None:
        try:
            words = shlex.split(re.sub(r"^\s*#.*|\\\s*\n", " ", command, flags=re.MULTILINE))
        except ValueError as error:
            raise CascadeError(f"Cannot read the vLLM command: {error}. Check its quotes.") from None
        start = next((at for at, word in enumerate(words) if _STARTS_SERVER.fullmatch(word)), None)
        if start is None:
            raise CascadeError(f"That is not a vLLM command. Give one like {_EXAMPLE}, in quotes.")
        self.variables = [word.partition("=")[0] for word in words[:start] if re.match(r"VLLM_\w+=", word)]
        self._read(itertools.takewhile(lambda word: word not in _ENDS_COMMAND, words[start + 1 :]))
        if "config" in self:
            self._read_beneath(str(self.pop("config")))
        stretchers = [name for name in self if name.startswith(("hf-overrides", "rope-scaling"))]
        self.stretches_context = "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in self.variables or any(
            re.search("rope|max.position", f"{name}{self[name]}") for name in stretchers
        )
        self.variables = [name for name in self.variables if name != "VLLM_ALLOW_LONG_MAX_MODEL_LEN"]

    def _read(self, words: Iterable[str]) -> None:
        name = "model"
        for word in words:
            if re.match(r"--?[a-zA-Z]", word):
                flag, has_value, value = word.partition("=")
                name = _SHORT.get(flag) or _spelt_out(flag.lstrip("-").replace("_", "-"))
                self[name] = value if has_value else True
            elif self.get(name, True) is True and word != "serve":
                self[name] = word

    def _read_beneath(self, path: str) -> None:
        content = storage.parse_yaml(storage.read_text(path))
        if not isinstance(content, dict):
            raise CascadeError(f"{path} is not a vLLM config. That is a mapping, such as `tensor-parallel-size: 2`.")
        for name, value in content.items():
            if value is not None:
                self.setdefault(str(name).replace("_", "-"), value if isinstance(value, bool | dict) else str(value))

    def switch(self, name: str) -> bool | None:
        on, off = self.pop(name, None), self.pop(f"no-{name}", None)
        return False if off else None if on is None else bool(on)

    def count(self, name: str) -> int | None:
        """In vLLM, 1k is 1,000 and 1K is 1,024."""
        if (value := self.pop(name, None)) is None:
            return None
        if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+(?=[kmg]))?)([kKmMgG]?)", str(value))):
            raise CascadeError(f"vLLM's --{name} needs a whole number, not {value!r:.40}.")
        power = " kmg".index(found[2].lower() or " ")
        return int(float(found[1]) * (1024 if found[2].isupper() else 1000) ** power)

    def number(self, name: str, default: float | None = None) -> float | None:
        value = self.pop(name, default)
        try:
            return None if value is None else float(str(value))
        except ValueError:
            raise CascadeError(f"vLLM's --{name} needs a number, not {value!r:.40}.") from None

    def choice(self, name: str, known: Mapping[str, str | None]) -> str | None:
        if (value := self.pop(name, "auto")) != "auto" and value not in known:
            raise CascadeError(f"Cascade has no step times for --{name} {value!r:.40}. Use one of {', '.join(known)}.")
        return known.get(value)
