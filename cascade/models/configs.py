"""Reading a Hugging Face config.json. What it leaves out defaults as in transformers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cascade import catalog
from cascade.errors import CascadeError
from cascade.models.quantization import read_quantization
from cascade.models.shape import Attention, Heads, Latent, LayerGroup, Mlp, Model, Recurrent

MOST_LAYERS = 10_000

_EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")
_UNMODELLED_KEYS = {
    "state-space layers": ("hybrid_override_pattern", "mamba_d_state", "ssm_state_size", "state_size"),
    "layers of unequal shapes": ("block_configs", "block_types", "hybrid_layer_pattern", "hidden_size_per_layer_input"),
    "layers that share their KV": ("num_kv_shared_layers",),
    "chunked attention": ("attention_chunk_size",),
    "compressed attention": ("compress_ratios",),
    "experts in a form that is not known": ("moe_num_experts", "moe_latent_size"),
    "an encoder": ("is_encoder_decoder",),
}
_UNKNOWN_FAMILY = "is not a decoder that Cascade knows (if it has Llama's layers, set its model_type to 'llama')"
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_SPARSE = "deepseek_sparse_attention"


def read_config(content: dict[str, Any], source: object) -> Model:
    text = content.get("text_config")  # the language model within a multimodal one
    config = _Config({**content, **text} if isinstance(text, dict) else content, source)
    layers = config.size("num_hidden_layers", "n_layer", "num_layers")
    if layers > MOST_LAYERS:
        raise CascadeError(f"{source} has {layers:,} layers, and the limit is {MOST_LAYERS:,}.")
    by_layer = list(zip(_attentions(config, layers), _mlps(config, layers), strict=True))
    precisions, kv_dtype = read_quantization(config, by_layer, source)
    return Model(
        hidden=config.hidden,
        vocabulary=config.size("vocab_size", "padded_vocab_size"),
        groups=tuple(LayerGroup(count, *parts) for parts, count in Counter(by_layer).items()),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        longest_tokens=config.longest_tokens,
        precisions=precisions,
        kv_dtype=kv_dtype,
    )


class _Config(dict[str, Any]):
    """The keys that have values, over the family's defaults."""

    def __init__(self, content: dict[str, Any], source: object) -> None:
        family, families = str(content.get("model_type") or _family_by_class(content)), catalog.shipped("families")
        features = [feature for feature, keys in _UNMODELLED_KEYS.items() if any(map(content.get, keys))]
        if features or family not in families:
            cause = f"has {' and '.join(features)}, which Cascade does not model" if features else _UNKNOWN_FAMILY
            raise CascadeError(
                f"{source}: the architecture {family!r:.60} {cause}. Choose another model, or measure this one on "
                "a server with `cascade live calibrate`."
            )
        super().__init__(families[family], **{key: value for key, value in content.items() if value is not None})
        self.source = source
        self.hidden = self.size("hidden_size", "n_embd", "n_embed")
        self.heads = self.size("num_attention_heads", "n_head")

    def size(self, *keys: str, default: int | None = None) -> int:
        """The first of these keys that it has. Only one that defaults to 0 may be 0."""
        key = next((key for key in keys if key in self), keys[0])
        value = self.get(key, default)
        if value is None:
            raise CascadeError(f"{self.source} has no {key}. Give a decoder's Hugging Face config.json.")
        if type(value) is not int or not (default != 0) <= value < 2**31:
            raise CascadeError(f"{self.source}: {key} must be a positive whole number, not {value!r:.40}.")
        return value

    def by_layer(self, key: str, layers: int, known: tuple[str, ...]) -> list[str] | None:
        if (kinds := self.get(key)) is None:
            return None
        for kind in kinds if isinstance(kinds, list) else ():
            if kind not in known:
                raise CascadeError(
                    f"{self.source}: {key} has {kind!r:.40} layers, which Cascade does not model. Choose another model."
                )
        if not isinstance(kinds, list) or len(kinds) < layers:
            raise CascadeError(f"{self.source}: {key} must list the kind of each of the {layers} layers.")
        return kinds[:layers]

    @property
    def longest_tokens(self) -> int | None:
        """As vLLM derives it: a scaled rotary embedding reaches further than the positions that were trained."""
        tokens = self.size("max_position_embeddings", "n_positions", "seq_length", default=0)
        rope = self.get("rope_scaling") or self.get("rope_parameters")
        if isinstance(rope, dict) and type(factor := rope.get("factor")) in (int, float) and 1 <= factor < 2**20:  # type: ignore[operator]
            kind, trained = rope.get("rope_type") or rope.get("type"), rope.get("original_max_position_embeddings")
            if kind == "yarn" and type(trained) is int:
                tokens = max(tokens, int(trained * factor))  # type: ignore[operator]
            elif kind in ("yarn", "linear", "dynamic") and not self.get("scaling_is_counted"):
                tokens = int(tokens * factor)  # type: ignore[operator]
        return tokens or None


def _family_by_class(content: dict[str, Any]) -> str:
    """For a config without a model_type. One that names no class either is taken for Llama's kind."""
    classes = content.get("architectures") or ["llama"]
    name = str(classes[0] if isinstance(classes, list) else classes)
    spelt = name.lower().removesuffix("forcausallm")
    return next((family for family in catalog.shipped("families") if family.replace("_", "") == spelt), name)


def _attentions(config: _Config, layers: int) -> list[Attention]:
    kinds = config.by_layer("layer_types", layers, (_FULL, _SLIDING, _LINEAR, _SPARSE)) or _implied(config, layers)
    if config.get("kv_lora_rank"):
        if {*kinds} - {_FULL, _SPARSE}:
            raise CascadeError(f"{config.source} mixes MLA with other layers, which Cascade does not model.")
        return _latents(config, layers)
    if {*kinds} == {_LINEAR}:
        raise CascadeError(f"{config.source} has only linear attention, which Cascade does not model.")
    readers: dict[str, Callable[[_Config], Attention]]
    readers = {_FULL: _full, _SLIDING: _sliding, _LINEAR: _recurrent, _SPARSE: _latent}
    of_kind = {kind: readers[kind](config) for kind in set(kinds)}
    return [of_kind[kind] for kind in kinds]


def _implied(config: _Config, layers: int) -> list[str]:
    """The layers' kinds, in a config that does not list them."""
    if "linear_num_key_heads" in config:
        other, period = _LINEAR, config.size("full_attention_interval", default=4)
    elif config.get("sliding_window") and config.get("use_sliding_window") is not False:
        other, period = _SLIDING, config.size("sliding_window_pattern", default=layers + 1)
    else:
        return [_FULL] * layers
    first = config.size("max_window_layers", default=0) if other == _SLIDING else 0
    return [other if layer >= first and (layer + 1) % period else _FULL for layer in range(layers)]


def _heads(config: _Config) -> Heads:
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    else:
        kv_heads = config.size("num_key_value_heads", "num_kv_heads", "multi_query_group_num", default=config.heads)
    if config.heads % kv_heads:
        raise CascadeError(f"{config.source}: {config.heads} attention heads cannot share {kv_heads} KV heads evenly.")
    head_dim = config.size("head_dim", "kv_channels", default=max(1, config.hidden // config.heads))
    has_output_gate, norms_across_heads = (bool(config.get(key)) for key in ("attn_output_gate", "norms_across_heads"))
    return Heads(config.heads, kv_heads, head_dim, 0, has_output_gate, norms_across_heads)


def _full(config: _Config) -> Heads:
    heads = _heads(config)
    return replace(
        heads,
        kv_heads=config.size("num_global_key_value_heads", default=heads.kv_heads),
        head_dim=config.size("global_head_dim", default=heads.head_dim),
    )


def _sliding(config: _Config) -> Heads:
    window = config.size("sliding_window")
    return replace(_heads(config), window=0 if window >= (config.longest_tokens or 2**31) else window)


def _recurrent(config: _Config) -> Recurrent:
    keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    key_heads, value_heads, key_dim, value_dim, convolution = (config.size(f"linear_{key}") for key in keys)
    value_bytes = 4 if config.get("mamba_ssm_dtype") == "float32" else 2
    return Recurrent(key_heads, value_heads, key_dim, value_dim, convolution, value_bytes)


def _latent(config: _Config) -> Latent:
    sizes = map(config.size, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    indexer = map(config.size, ("index_topk", "index_n_heads", "index_head_dim")) if config.get("index_topk") else ()
    return Latent(config.heads, config.size("q_lora_rank", default=0), *sizes, *indexer)


def _latents(config: _Config, layers: int) -> list[Attention]:
    latent, indexers = _latent(config), config.by_layer("indexer_types", layers, ("full", "shared"))
    if indexers is None:
        period, first = config.size("index_topk_freq", default=1), config.size("index_skip_topk_offset", default=2)
        indexers = ["shared" if max(0, layer + 1 - first) % period else "full" for layer in range(layers)]
    return [latent if kind == "full" else replace(latent, index_heads=0) for kind in indexers]


def _mlps(config: _Config, layers: int) -> list[Mlp]:
    def dense() -> Mlp:
        is_gated = not config.get("plain_mlp")
        keys = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
        return Mlp(config.size(*keys, default=None if is_gated else 4 * config.hidden), is_gated)

    if not any(map(config.get, (*_EXPERT_COUNTS, "num_experts_per_tok"))):
        return [dense()] * layers
    routed, first = _routed(config), config.size("first_k_dense_replace", default=0)
    step, frequency = (config.size(key, default=1) for key in ("decoder_sparse_step", "moe_layer_freq"))
    only_dense = listed if isinstance(listed := config.get("mlp_only_layers"), list) else []
    kinds = config.by_layer("mlp_layer_types", layers, ("dense", "sparse")) or [
        "dense" if layer < first or layer in only_dense or (layer + 1) % step or layer % frequency else "sparse"
        for layer in range(layers)
    ]
    return [routed if kind == "sparse" else dense() for kind in kinds]


def _routed(config: _Config) -> Mlp:
    experts, chosen = config.size(*_EXPERT_COUNTS), config.size("num_experts_per_tok", "top_k_experts")
    if chosen > experts:
        raise CascadeError(f"{config.source}: a token cannot choose {chosen} of {experts} experts.")
    width = config.size("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    shared = config.size("shared_expert_intermediate_size", "shared_intermediate_size", default=0)
    if config.get("enable_moe_block"):  # Gemma keeps its dense MLP beside the experts
        shared = config.size("intermediate_size")
    return Mlp(shared or config.size("n_shared_experts", default=0) * width, True, experts, chosen, width)
