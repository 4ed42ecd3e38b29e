"""A model as a few groups of like layers. Every size is for one of `gpus` tensor-parallel GPUs, or for the whole."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

# The 4-bit formats keep a scale: 8 bits for 16 values in NVFP4, 8 for 32 in MXFP4, and 16 for 32 in INT4.
BYTES_PER_VALUE = {
    **{"nvfp4": 0.5 + 1 / 16, "fp8": 1.0, "bf16": 2.0},
    **{"fp8_block": 1.0, "mxfp4": 0.5 + 1 / 32, "int4": 0.5 + 2 / 32},
}
_INDEX_SCALE_BYTES = 4  # beside a token's FP8 index key

Matrix = tuple[float, float]  # output and input widths


class Precisions(NamedTuple):
    """Of each part's weights. Embeddings, routers and the output head are always in bf16."""

    attention: str
    recurrent: str
    mlp: str
    shared_experts: str
    experts: str


class Memory(NamedTuple):
    """What layers keep of a sequence, in bytes."""

    per_token: float = 0.0  # of every token
    per_window_token: float = 0.0  # of the last tokens only
    recurrent: float = 0.0  # whatever its length


@dataclass(frozen=True)
class Heads:
    """Multi-head or grouped-query attention, over all tokens or over a sliding window."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    has_output_gate: bool = False
    norms_across_heads: bool = False  # queries and keys, which takes an all-reduce of its own

    @property
    def kind(self) -> str:
        return "sliding-window" if self.window else "full"

    @property
    def label(self) -> str:
        return ("MHA" if self.kv_heads == self.heads else "GQA") + (
            f", window of {self.window:,}" if self.window else ""
        )

    def splits(self, gpus: int) -> bool:
        return self.heads % gpus == 0 and (self.kv_heads % gpus == 0 or gpus % self.kv_heads == 0)

    def on_one_of(self, gpus: int) -> tuple[int, int]:
        """Query and KV heads. With more GPUs than KV heads, each GPU keeps a copy of one."""
        return self.heads // gpus, max(1, self.kv_heads // gpus)

    def matrices(self, hidden: int, gpus: int = 1) -> list[Matrix]:
        heads, kv_heads = self.on_one_of(gpus)
        projected = heads * (1 + self.has_output_gate) + 2 * kv_heads
        return [(projected * self.head_dim, hidden), (hidden, heads * self.head_dim)]

    def memory(self, kv_dtype: str, gpus: int = 1) -> Memory:
        size = 2 * self.on_one_of(gpus)[1] * self.head_dim * BYTES_PER_VALUE[kv_dtype]
        return Memory(per_window_token=size) if self.window else Memory(size)


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention (MLA). With `top_k` it is sparse, and attends only to what an indexer picks."""

    heads: int
    query_rank: int  # 0 if queries are not compressed
    kv_rank: int
    key_dim: int  # without the rotary part
    rope_dim: int
    value_dim: int
    top_k: int = 0
    index_heads: int = 0  # 0 in a layer that reuses an earlier layer's picks
    index_dim: int = 0

    @property
    def kind(self) -> str:
        return "sparse" if self.top_k else "MLA"

    @property
    def label(self) -> str:
        picks = "its own indexer" if self.index_heads else "an earlier layer's indexer"
        return f"sparse MLA, {self.top_k:,} tokens by {picks}" if self.top_k else "MLA"

    def splits(self, gpus: int) -> bool:
        return self.heads % gpus == 0

    def matrices(self, hidden: int, gpus: int = 1) -> list[Matrix]:
        heads, query_input = self.heads // gpus, self.query_rank or hidden
        indexer = [(self.index_heads * self.index_dim, query_input), (self.index_dim + self.index_heads, hidden)]
        return [
            (self.query_rank + self.kv_rank + self.rope_dim, hidden),
            (heads * (self.key_dim + self.rope_dim), query_input),
            (heads * (self.key_dim + self.value_dim), self.kv_rank),
            (hidden, heads * self.value_dim),
            *(indexer if self.index_heads else ()),
        ]

    def memory(self, kv_dtype: str, gpus: int = 1) -> Memory:
        """Every GPU holds all of it, since all heads share one latent vector."""
        index_bytes = self.index_dim + _INDEX_SCALE_BYTES if self.index_heads else 0
        return Memory((self.kv_rank + self.rope_dim) * BYTES_PER_VALUE[kv_dtype] + index_bytes)


@dataclass(frozen=True)
class Recurrent:
    """Linear attention by the gated delta rule (GDN): a state of fixed size takes the place of KV."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: int
    state_value_bytes: int

    @property
    def kind(self) -> str:
        return "linear"

    @property
    def label(self) -> str:
        return "linear (gated delta rule)"

    @property
    def convolution_values(self) -> int:
        return self._channels * self.convolution

    @property
    def _channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def splits(self, gpus: int) -> bool:
        return self.key_heads % gpus == self.value_heads % gpus == 0

    def matrices(self, hidden: int, gpus: int = 1) -> list[Matrix]:
        values = self.value_heads * self.value_dim / gpus
        return [(self._channels / gpus + values, hidden), (2 * self.value_heads / gpus, hidden), (hidden, values)]

    def memory(self, kv_dtype: str, gpus: int = 1) -> Memory:
        state = self.value_heads * self.key_dim * self.value_dim * self.state_value_bytes
        return Memory(recurrent=(state + self._channels * (self.convolution - 1) * BYTES_PER_VALUE["bf16"]) / gpus)


Attention = Heads | Latent | Recurrent


@dataclass(frozen=True)
class Mlp:
    width: int  # of the part that every token goes through: beside routed experts, the shared ones together
    is_gated: bool = True
    experts: int = 0
    chosen: int = 0  # experts a token
    expert_width: int = 0

    def matrices(self, hidden: int, gpus: int = 1) -> list[Matrix]:
        width = self.width / gpus
        return [(width * (2 if self.is_gated else 1), hidden), (hidden, width)] if self.width else []

    def expert_values(self, hidden: int) -> int:
        return 3 * hidden * self.expert_width


class LayerGroup(NamedTuple):
    layers: int
    attention: Attention
    mlp: Mlp


@dataclass(frozen=True)
class Model:
    """Two models are equal if their weights have the same shapes."""

    hidden: int
    vocabulary: int
    groups: tuple[LayerGroup, ...]
    tied_embeddings: bool = False
    longest_tokens: int | None = field(default=None, compare=False)
    precisions: Precisions | None = field(default=None, compare=False)  # of a quantized checkpoint
    kv_dtype: str = field(default="bf16", compare=False)  # what the checkpoint asks for

    @property
    def has_experts(self) -> bool:
        return any(group.mlp.experts for group in self.groups)

    @property
    def attention_kinds(self) -> set[str]:
        return {group.attention.kind for group in self.groups}

    @property
    def window_tokens(self) -> int:
        return max(group.attention.window if isinstance(group.attention, Heads) else 0 for group in self.groups)

    @property
    def parameters(self) -> int:
        """Without norms, biases, draft layers or a vision tower."""
        routed = sum(layers * mlp.experts * mlp.expert_values(self.hidden) for layers, _, mlp in self.groups)
        return self._unrouted_parameters + routed

    @property
    def active_parameters(self) -> int:
        routed = sum(layers * mlp.chosen * mlp.expert_values(self.hidden) for layers, _, mlp in self.groups)
        return self._unrouted_parameters + routed

    @property
    def _unrouted_parameters(self) -> int:
        hidden, total = self.hidden, self.vocabulary * self.hidden * (1.0 if self.tied_embeddings else 2.0)
        for layers, attention, mlp in self.groups:
            total += layers * (attention.convolution_values if isinstance(attention, Recurrent) else 0)
            total += layers * values_of([*attention.matrices(hidden), *mlp.matrices(hidden), (mlp.experts, hidden)])
        return round(total)

    def memory(self, kv_dtype: str, gpus: int = 1) -> Memory:
        parts = ([layers * size for size in attention.memory(kv_dtype, gpus)] for layers, attention, _ in self.groups)
        return Memory(*map(sum, zip(*parts, strict=True)))

    @property
    def draft_layer(self) -> LayerGroup:
        """Assumed to be one more of its commonest layers that keep every token, as multi-token prediction has it."""
        group = max(self.groups, key=lambda group: (group.attention.memory("bf16").per_token > 0, group.layers))
        return group._replace(layers=1)

    @property
    def with_draft_layer(self) -> "Model":
        kind = self.draft_layer[1:]
        groups = (group._replace(layers=group.layers + (group[1:] == kind)) for group in self.groups)
        return replace(self, groups=tuple(groups))

    def weights_name(self, precisions: Precisions) -> str:
        """A checkpoint goes by the precision of most of its weights."""
        return (precisions.experts if self.has_experts else precisions.mlp).removesuffix("_block")


@dataclass(frozen=True)
class DenseShape:
    """The short form of a dense model with full attention, in which profiles by layer and the paper's are stored."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    gated_mlp: bool = True
    tied_embeddings: bool = False

    @classmethod
    def of(cls, model: Model) -> "DenseShape | None":
        match model.groups:
            case [(layers, Heads(heads, kv_heads, head_dim, 0, False, False), Mlp(width, is_gated, 0))]:
                sizes = (layers, model.hidden, width, heads, kv_heads, head_dim, model.vocabulary)
                return cls(*sizes, is_gated, model.tied_embeddings)
        return None

    @property
    def model(self) -> Model:
        attention, mlp = Heads(self.heads, self.kv_heads, self.head_dim), Mlp(self.intermediate, self.gated_mlp)
        return Model(self.hidden, self.vocabulary, (LayerGroup(self.layers, attention, mlp),), self.tied_embeddings)


def values_of(matrices: list[Matrix]) -> float:
    return sum(n * k for n, k in matrices)
