"""A deployment's step times in the kernels alone: the sum over its model's groups of layers."""

import math

import numpy as np

from cascade.models.shape import BYTES_PER_VALUE, Attention, Heads, Latent, Mlp
from cascade.profiles.hardware import Collective, HardwareProfile, KernelFigures
from cascade.profiles.kernels import Kernels, Line, expanded_dim
from cascade.profiles.shard import Shard
from cascade.profiles.step_times import (
    TABLE_TOKENS,
    AttentionTerms,
    Floats,
    StepTimes,
    WindowTerms,
    along,
    never_falling,
)

# Only a sequence's last token goes through the output head, and a usual batch has no more sequences.
_SAMPLED_TOKENS = 128
# Up to here, DeepEP sends a token to each of its experts; beyond, once to each node.
_LOW_LATENCY_TOKENS = 256
_SENT_BYTES = BYTES_PER_VALUE["fp8"] + BYTES_PER_VALUE["bf16"]  # a value, there and back
_BETWEEN_NODES_US = 20.0  # assumed: the latency that InfiniBand adds to an all-reduce
# A layer's kernels beside its matrix products. Routed experts have top-k, sorting, two products, activation and a sum.
_LAUNCHES = {"full": 3, "sliding-window": 3, "MLA": 5, "sparse": 8, "linear": 3, "norms": 2, "experts": 6}


def compose_step_times(shard: Shard, hardware: HardwareProfile) -> tuple[StepTimes, list[str]]:
    """With the kernels that had to be scaled from other shapes."""
    kernels, tokens = Kernels(hardware), np.arange(TABLE_TOKENS + 1, dtype=np.float64)
    groups, hidden = shard.model.groups, shard.model.hidden
    layers_us = sum(
        layers * _layer_us(shard, attention, mlp, kernels, hardware, tokens) for layers, attention, mlp in groups
    )
    rank_us = layers_us + kernels.products_us([shard.head_matrix], "bf16", np.minimum(tokens, _SAMPLED_TOKENS))[0]
    experts_us = np.zeros_like(tokens)
    for layers, _, mlp in groups:
        if mlp.experts:
            experts_us += layers * kernels.experts_us(mlp, shard, tokens)
        if mlp.experts and shard.attention_dp > 1:
            exchange = exchange_of(shard, hardware)
            assert exchange
            if exchange is hardware.gather_scatter.get(shard.gpus):
                experts_us += layers * _collective_us(exchange, tokens * hidden)
            else:
                rank_us += layers * _all_to_all_us(shard, mlp, exchange, hardware, tokens / shard.tensor_parallel)
    if shard.attention_dp == 1:
        rank_us, experts_us = rank_us + experts_us, np.zeros_like(tokens)

    decode_only, mixed, window = _attention_terms(shard, kernels)
    times = StepTimes(
        by_tokens_s=never_falling(rank_us) * 1e-6,
        decode_only=decode_only,
        mixed=mixed,
        window=window,
        reread_pairs=_reread_pairs(groups[0].attention),
        ranks=shard.attention_dp,
        experts_s=never_falling(experts_us) * 1e-6,
        launches=launches_of(shard),
    )
    return times, list(kernels.scaled)


def exchange_of(shard: Shard, hardware: HardwareProfile) -> Collective | None:
    """Within a node, vLLM's default: all ranks gather all tokens. Wider expert parallelism uses all-to-all kernels."""
    is_wide = shard.gpus > hardware.figures.gpus_per_node.value
    if not (is_wide and shard.expert_parallel == shard.gpus and hardware.all_to_all):
        return hardware.gather_scatter.get(shard.gpus)
    widths = sorted(hardware.all_to_all)
    return hardware.all_to_all[next((gpus for gpus in widths if gpus >= shard.gpus), widths[-1])]


def tensor_parallel_widths(hardware: HardwareProfile) -> list[int]:
    """Those that were measured; and twice the widest, if that is two whole nodes."""
    widths = [1, *hardware.all_reduce]
    return widths + [2 * max(widths)] * (max(widths) == hardware.figures.gpus_per_node.value)


def all_reduce_of(gpus: int, hardware: HardwareProfile) -> Collective:
    """Two nodes each reduce by themselves, and in between every GPU exchanges its part with its twin in the other."""
    if gpus in hardware.all_reduce:
        return hardware.all_reduce[gpus]
    in_node, gb_per_s = hardware.all_reduce[gpus // 2], hardware.figures.remote_gb_per_s_per_gpu.value
    between_us = np.array(in_node.elements) * BYTES_PER_VALUE["bf16"] / (gpus // 2) / gb_per_s / 1e3 + _BETWEEN_NODES_US
    latency_us = (between_us + in_node.latency_us).tolist()
    return Collective(
        kind="assumed", source="one node's, and the network", elements=in_node.elements, latency_us=latency_us
    )


def crosses_network(shard: Shard, hardware: HardwareProfile) -> bool:
    """Whether its all-to-all is wider than any that was measured."""
    return shard.gpus > max([*hardware.all_to_all, *hardware.gather_scatter, shard.tensor_parallel])


def all_reduce_s(shard: Shard, hardware: HardwareProfile, tokens: int) -> float:
    """Of all the layers."""
    layers = sum(group.layers for group in shard.model.groups)
    return layers * float(_all_reduces_us(shard, hardware, np.array([tokens], np.float64))[0]) * 1e-6


def launches_of(shard: Shard) -> int:
    total = 0
    for layers, attention, mlp in shard.model.groups:
        products = len(attention.matrices(1)) + len(mlp.matrices(1)) + bool(mlp.experts)
        others = (
            _LAUNCHES[attention.kind] + _LAUNCHES["norms"] + bool(mlp.width) + _LAUNCHES["experts"] * bool(mlp.experts)
        )
        total += layers * (products + others + 2 * (shard.gpus > 1) + 3 * _norms_across_heads(attention))
    return total


def _layer_us(
    shard: Shard, attention: Attention, mlp: Mlp, kernels: Kernels, hardware: HardwareProfile, tokens: Floats
) -> Floats:
    """All that one rank does by itself, but for attention."""
    hidden, gpus = shard.model.hidden, shard.tensor_parallel
    products = [
        *kernels.products_us(attention.matrices(hidden, gpus), shard.precision_of(attention), tokens),
        *kernels.products_us(mlp.matrices(hidden, gpus), shard.precision_of(mlp), tokens),
        *kernels.products_us([(mlp.experts, hidden)] if mlp.experts else [], "bf16", tokens),
    ]
    layer_us = sum(products) + _elementwise_us(shard, attention, mlp, hardware.figures, tokens)
    if _norms_across_heads(attention) and gpus > 1:
        layer_us += _collective_us(all_reduce_of(gpus, hardware), 2 * tokens)
    return layer_us + _all_reduces_us(shard, hardware, tokens)


def _norms_across_heads(attention: Attention) -> bool:
    return isinstance(attention, Heads) and attention.norms_across_heads


def _all_reduces_us(shard: Shard, hardware: HardwareProfile, tokens: Floats) -> Floats:
    if shard.tensor_parallel == 1:
        return np.zeros_like(tokens)
    return 2 * _collective_us(all_reduce_of(shard.tensor_parallel, hardware), tokens * shard.model.hidden)


def _elementwise_us(shard: Shard, attention: Attention, mlp: Mlp, figures: KernelFigures, tokens: Floats) -> Floats:
    """A layer's small kernels, by the values that each reads and writes for a token. MLA's rows include its own."""
    gpus, norm = shard.tensor_parallel, 4 * shard.model.hidden  # it also adds the residual
    kernels: list[float] = [norm, norm]
    if mlp.width:
        kernels.append((3 if mlp.is_gated else 2) * (mlp.width / gpus))
    if isinstance(attention, Heads):
        heads, kv_heads = attention.on_one_of(gpus)
        rotary_embedding, kv_write = 2 * (heads + kv_heads) * attention.head_dim, 4 * kv_heads * attention.head_dim
        kernels += [rotary_embedding, kv_write]
        if attention.norms_across_heads:
            kernels += [rotary_embedding / 2, rotary_embedding]  # the variances, and then the scaling
    elif not isinstance(attention, Latent):
        kernels.append(3 * attention.value_heads * attention.value_dim / gpus)  # the gated norm of its output
    bytes_per_s = figures.hbm_gb_per_s.value * 1e9 * figures.elementwise_efficiency.value
    token_s = sum(kernels) * BYTES_PER_VALUE["bf16"] / bytes_per_s
    return (len(kernels) * figures.elementwise_overhead_s.value + tokens * token_s) * 1e6


def _collective_us(curve: Collective, elements: Floats) -> Floats:
    return along(elements, curve.elements, curve.latency_us)


def _all_to_all_us(shard: Shard, mlp: Mlp, curve: Collective, hardware: HardwareProfile, tokens: Floats) -> Floats:
    """For the tokens that one GPU sends. What leaves the measured group also has to cross the network."""
    hidden, islands = shard.model.hidden, math.ceil(shard.gpus / max(hardware.all_to_all))
    copies = np.where(tokens <= _LOW_LATENCY_TOKENS, mlp.chosen, min(mlp.chosen, islands)) * (1 - 1 / islands)
    sent_gb = np.maximum.accumulate(tokens * copies) * hidden * _SENT_BYTES / 1e9
    network_us: Floats = sent_gb / hardware.figures.remote_gb_per_s_per_gpu.value * 1e6
    return _collective_us(curve, tokens * mlp.chosen * hidden) + network_us


def _attention_terms(shard: Shard, kernels: Kernels) -> tuple[AttentionTerms, AttentionTerms, WindowTerms]:
    prefill_s, decode_s, mixed_base_s = np.zeros(len(Line._fields)), np.zeros(len(Line._fields)), 0.0
    window_tokens = shard.model.window_tokens
    for layers, attention, _ in shard.model.groups:
        prefill_us, decode_us = kernels.attention_us(attention, shard)
        prefill_s += np.array(prefill_us) * (layers * 1e-6)
        decode_s += np.array(decode_us) * (layers * 1e-6)
        # A mixed step is one pass, so it pays one fixed cost.
        mixed_base_s += max(prefill_us.base, decode_us.base) * (layers * 1e-6)
        window_tokens = attention.top_k if isinstance(attention, Latent) else window_tokens
    prefill, decode = Line(*prefill_s.tolist()), Line(*decode_s.tolist())
    return (
        AttentionTerms(decode.base, 0.0, 0.0, decode.item, decode.context),
        AttentionTerms(mixed_base_s, prefill.item, prefill.context, decode.item, decode.context),
        WindowTerms(window_tokens, prefill.window, decode.window),
    )


def _reread_pairs(attention: Attention) -> float:
    """MLA's rows have no cached prefix, so expanding one is priced by its arithmetic, against a pair's."""
    if not isinstance(attention, Latent) or attention.top_k:
        return 0.0
    return attention.kv_rank * (attention.key_dim + attention.value_dim) / expanded_dim(attention)
