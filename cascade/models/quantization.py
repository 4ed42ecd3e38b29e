"""A checkpoint's `quantization_config`: the precision of each part of the model, and of its KV."""

import fnmatch
import re
from typing import Any

from cascade.errors import CascadeError
from cascade.models.shape import Attention, Mlp, Precisions, Recurrent

# A format that is unpacked before the product runs as INT4 does.
_MODELOPT = {
    **{"FP8": "fp8", "FP8_PER_CHANNEL_PER_TOKEN": "fp8", "FP8_PB_WO": "fp8_block", "MXFP8": "fp8_block"},
    **{"NVFP4": "nvfp4", "W4A16_NVFP4": "int4", "W4A16_AWQ": "int4"},
}
_EXCLUSIONS = ("modules_to_not_convert", "ignore", "exclude_modules", "ignored_layers")
UNKNOWN = "unknown:"  # starts the name of a precision that has no step times


def read_quantization(
    model_config: dict[str, Any], layers: list[tuple[Attention, Mlp]], source: object
) -> tuple[Precisions | None, str]:
    """Each part is judged by its main matrices in one layer, since a checkpoint may spare its first or its last."""
    if not (settings := model_config.get("quantization_config")):
        return None, "bf16"
    try:
        settings = settings.get("quantization", settings)
        parts = _sample_modules(layers, is_gemma="enable_moe_block" in model_config)
        precisions = Precisions(*(_precision(settings, modules) for modules in parts))
        kv = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    except (AttributeError, TypeError, KeyError, re.error) as error:
        raise CascadeError(f"{source}: its quantization_config cannot be read ({error}). Correct it.") from None
    return precisions, "fp8" if kv == "FP8" or (isinstance(kv, dict) and kv.get("num_bits") == 8) else "bf16"


def _sample_modules(layers: list[tuple[Attention, Mlp]], is_gemma: bool) -> list[list[str]]:
    """In the order of `Precisions`, under each name that a family has for them."""

    def named(is_of_kind: list[bool], *modules: str) -> list[str]:
        numbers = [number for number, is_so in enumerate(is_of_kind) if is_so] or [0]
        return [f"layers.{numbers[len(numbers) // 2]}.{module}" for module in modules]

    recurs = [isinstance(attention, Recurrent) for attention, _ in layers]
    routes = [bool(mlp.experts) for _, mlp in layers]
    return [
        named([not is_so for is_so in recurs], "self_attn.q_proj", "self_attn.q_b_proj", "self_attn.o_proj"),
        named(recurs, "linear_attn.out_proj"),
        named([not is_so for is_so in routes], "mlp.down_proj"),
        named(routes, "mlp.shared_experts.down_proj", "mlp.shared_expert.down_proj"),
        named(
            routes,
            *(["experts.0.down_proj"] if is_gemma else ["mlp.experts.0.down_proj", "block_sparse_moe.experts.0.w2"]),
        ),
    ]


def _precision(settings: dict[str, Any], modules: list[str]) -> str:
    if any(_names(pattern, modules) for key in _EXCLUSIONS for pattern in settings.get(key) or ()):
        return "bf16"
    method, algorithm = settings.get("quant_method"), settings.get("quant_algo")
    if algorithm == "MIXED_PRECISION":
        listed = (each["quant_algo"] for name, each in settings["quantized_layers"].items() if _names(name, modules))
        if (algorithm := next(listed, None)) is None:
            return "bf16"
    if algorithm:
        return _MODELOPT.get(algorithm, f"{UNKNOWN}{algorithm}")
    if method in ("fp8", "fbgemm_fp8"):
        return "fp8_block" if settings.get("weight_block_size") else "fp8"
    if method in ("awq", "gptq") and settings.get("bits", 4) == 4:
        return "int4"
    if method == "compressed-tensors":
        return _compressed(settings)
    return "mxfp4" if method == "mxfp4" else f"{UNKNOWN}{method}"


def _compressed(settings: dict[str, Any]) -> str:
    if settings.get("format") == "pack-quantized" and not settings.get("config_groups"):
        return "int4"
    for scheme in (settings.get("config_groups") or {}).values():
        weights = scheme["weights"]
        match weights.get("type", "int"), weights["num_bits"]:
            case "float", 8:
                return "fp8_block" if weights.get("block_structure") else "fp8"
            case "float", 4 if weights.get("group_size") == 32:
                return "mxfp4"
            case kind, 4:
                return "nvfp4" if kind == "float" and scheme.get("input_activations") else "int4"
            case kind, bits:
                return f"{UNKNOWN}{kind}{bits}"
    return "bf16"


def _names(pattern: str, modules: list[str]) -> bool:
    """Whether it names one of them or what holds it: as a regular expression, a glob, or a part of the path."""
    if pattern.startswith("re:"):
        return any(re.match(pattern[3:], f"model.{module}") for module in modules)
    outer, layers, inner = pattern.partition("layers.")
    if layers and re.search("mtp|vis|audio", outer):  # the layers of a draft model, or of an encoder
        return False
    glob = layers + inner if layers else pattern
    return any(fnmatch.fnmatchcase(f".{module}.", f"*.{glob.strip('.')}.*") for module in modules)
