"""The shape of a dense transformer, shipped or read from a Hugging Face config.json; and one GPU's part of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cascade import catalog, storage
from cascade.errors import CascadeError

# NVFP4 keeps an 8-bit scale for every 16 values.
BYTES_PER_VALUE = {"nvfp4": 0.5 + 1 / 16, "fp8": 1.0, "bf16": 2.0}


_UNMODELLED_KEYS = {
    "a mixture of experts (MoE)": (
        "num_experts",
        "num_local_experts",
        "n_routed_experts",
        "moe_num_experts",
        "moe_intermediate_size",
        "num_experts_per_tok",
    ),
    "multi-head latent attention (MLA)": ("kv_lora_rank",),
    "state-space, linear-attention or unequal layers": (
        "hybrid_override_pattern",
        "mamba_d_state",
        "ssm_state_size",
        "state_size",
        "linear_num_key_heads",
        "block_configs",
        "block_types",
    ),
    "an encoder": ("is_encoder_decoder",),
}
_GATED_ACTIVATIONS = {"silu", "swish", "swiglu", "geglu"}
# Other activations do not tell whether the MLP has two matrices or three; the family does.
_GATED_FAMILIES = {"gemma"}
_UNGATED_FAMILIES = {
    *("bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj"),
    *("nemotron", "opt", "phi", "starcoder2"),
}


@dataclass(frozen=True)
class ModelShape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    gated_mlp: bool = True
    tied_embeddings: bool = False


@dataclass(frozen=True)
class Shard:
    """One GPU's part of a model under tensor parallelism."""

    model: ModelShape
    gpus: int
    weights: str
    kv_dtype: str

    @property
    def splits_evenly(self) -> bool:
        heads, kv_heads = self.model.heads, self.model.kv_heads
        return heads % self.gpus == 0 and (kv_heads % self.gpus == 0 or self.gpus % kv_heads == 0)

    @property
    def heads(self) -> int:
        return self.model.heads // self.gpus

    @property
    def kv_heads(self) -> int:
        """With more GPUs than KV heads, each GPU keeps a copy of one."""
        return max(1, self.model.kv_heads // self.gpus)

    @property
    def intermediate(self) -> float:
        return self.model.intermediate / self.gpus

    @property
    def layer_matrices(self) -> list[tuple[float, float]]:
        """Output and input widths of the QKV, attention output, MLP up and MLP down projections."""
        hidden, head_dim = self.model.hidden, self.model.head_dim
        return [
            ((self.heads + 2 * self.kv_heads) * head_dim, hidden),
            (hidden, self.heads * head_dim),
            (self.intermediate * (2 if self.model.gated_mlp else 1), hidden),
            (hidden, self.intermediate),
        ]

    @property
    def head_matrix(self) -> tuple[float, float]:
        return self.model.vocabulary / self.gpus, self.model.hidden

    @property
    def weight_bytes(self) -> float:
        """Embeddings and the output head are not quantized."""
        layer_values = sum(n * k for n, k in self.layer_matrices)
        head_values = self.head_matrix[0] * self.head_matrix[1] * (1 if self.model.tied_embeddings else 2)
        layer_bytes = layer_values * BYTES_PER_VALUE[self.weights]
        return self.model.layers * layer_bytes + head_values * BYTES_PER_VALUE["bf16"]

    @property
    def kv_bytes_per_token(self) -> float:
        return 2 * self.model.layers * self.kv_heads * self.model.head_dim * BYTES_PER_VALUE[self.kv_dtype]


def load_model(name_or_path: str) -> ModelShape:
    if name_or_path in catalog.model_names():
        return ModelShape(**catalog.shipped("models")[name_or_path])
    path = config_path(name_or_path)
    config = storage.read_json_object(path)
    if isinstance(config.get("text_config"), dict):  # the language model within a multimodal one
        config = {**config, **config["text_config"]}
    if unmodelled := _unmodelled_features(config):
        raise CascadeError(
            f"{path} describes a model with {' and '.join(unmodelled)}, which Cascade does not model. "
            "Choose a dense decoder with full attention."
        )
    return _read_shape(config, path)


def config_path(file_or_folder: str) -> Path:
    path = Path(file_or_folder).expanduser()
    return path / "config.json" if path.is_dir() else path


def _unmodelled_features(config: dict[str, Any]) -> list[str]:
    found = [feature for feature, keys in _UNMODELLED_KEYS.items() if any(map(config.get, keys))]
    layer_types = config.get("layer_types")
    if isinstance(layer_types, list):
        is_windowed = any("sliding" in str(kind) or "chunked" in str(kind) for kind in layer_types)
        if not (found or is_windowed) and any(kind != "full_attention" for kind in layer_types):
            found.append("layers other than full attention")
    else:
        window = config.get("sliding_window") or config.get("attention_chunk_size")
        context = config.get("max_position_embeddings")
        covers_context = isinstance(window, int) and isinstance(context, int) and window >= context
        is_windowed = bool(window) and config.get("use_sliding_window") is not False and not covers_context
    return [*found, "sliding window attention"] if is_windowed else found


def _read_shape(config: dict[str, Any], path: Path) -> ModelShape:
    def size(*keys: str, default: int | None = None) -> int:
        key = next((key for key in keys if config.get(key) is not None), keys[0])
        value = default if config.get(key) is None else config[key]
        if value is None:
            raise CascadeError(f"{path} has no {key}. Give a decoder's Hugging Face config.json.")
        if type(value) is not int or not 0 < value < 2**31:
            raise CascadeError(f"{path}: {key} must be a positive whole number, not {value!r:.40}.")
        return value

    hidden = size("hidden_size", "n_embd", "n_embed")
    heads = size("num_attention_heads", "n_head")
    gated_mlp = _has_gated_mlp(config, path)
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    else:
        kv_heads = size("num_key_value_heads", "num_kv_heads", "multi_query_group_num", default=heads)
    if heads % kv_heads:
        raise CascadeError(f"{path}: {heads} attention heads cannot share {kv_heads} KV heads evenly.")
    intermediate_keys = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
    return ModelShape(
        layers=size("num_hidden_layers", "n_layer", "num_layers"),
        hidden=hidden,
        intermediate=size(*intermediate_keys, default=None if gated_mlp else 4 * hidden),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=size("head_dim", "kv_channels", default=hidden // heads),
        vocabulary=size("vocab_size", "padded_vocab_size"),
        gated_mlp=gated_mlp,
        tied_embeddings=bool(config.get("tie_word_embeddings")),
    )


def _has_gated_mlp(config: dict[str, Any], path: Path) -> bool:
    family = str(config.get("model_type"))
    activation = str(config.get("hidden_act") or config.get("activation_function") or "silu")
    if family in _UNGATED_FAMILIES:
        return False
    if family in _GATED_FAMILIES or activation in _GATED_ACTIVATIONS:
        return True
    raise CascadeError(
        f"{path}: model_type {family!r} with {activation!r} is not a decoder that Cascade knows. "
        "If it is one, set model_type to 'gemma' for a gated MLP, or to 'gpt_neox' for a plain one."
    )
