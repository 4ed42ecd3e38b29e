"""A deployment's step times, composed from its GPU's kernel times."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cascade.errors import CascadeError
from cascade.profiles.hardware import AttentionFit, GemmTable, HardwareProfile, KernelFigures
from cascade.profiles.models import BYTES_PER_VALUE, Shard

Floats = NDArray[np.float64]

TABLE_TOKENS = 16_384

# Only a sequence's last token goes through the output head, and a usual batch has no more sequences.
_SAMPLED_TOKENS = 128

# What the engine spends on a running sequence in each step, outside the measured kernels: sampling and bookkeeping.
# The one constant that is fitted to measured runs. benchmarks/sequence_overhead.py repeats the fit.
SEQUENCE_OVERHEAD_S = 30e-6


class AttentionTerms(NamedTuple):
    """Attention time over all layers, for one kind of step."""

    base_s: float
    prefill_token_s: float
    prefill_pair_s: float  # for each pair of a query and a token of its context
    decode_sequence_s: float
    decode_context_s: float  # for each token of the decodes' contexts


@dataclass(frozen=True, eq=False)
class StepTimes:
    by_tokens_s: Floats  # all but attention, for 0 to TABLE_TOKENS tokens in the batch
    decode_only: AttentionTerms
    mixed: AttentionTerms

    def plus_per_sequence(self, seconds: float) -> "StepTimes":
        kinds = (self.decode_only, self.mixed)
        return StepTimes(
            self.by_tokens_s, *(terms._replace(decode_sequence_s=terms.decode_sequence_s + seconds) for terms in kinds)
        )


def compose_step_times(shard: Shard, hardware: HardwareProfile) -> StepTimes:
    """In the kernels alone."""
    tokens = np.arange(TABLE_TOKENS + 1, dtype=np.float64)
    layer_us = sum(_gemm_us(hardware.gemm, shard.weights, n, k, tokens) for n, k in shard.layer_matrices)
    layer_us += _elementwise_us(shard, hardware.figures, tokens)
    if shard.gpus > 1:
        curve = hardware.all_reduce[shard.gpus]
        layer_us += 2 * along(tokens * shard.model.hidden, curve.elements, curve.latency_us)
    head_us = _gemm_us(hardware.gemm, "bf16", *shard.head_matrix, np.minimum(tokens, _SAMPLED_TOKENS))
    by_tokens_s = never_falling(shard.model.layers * layer_us + head_us) * 1e-6

    head_dim = shard.model.head_dim
    prefill = _nearest(hardware.attention.prefill, shard, hardware.name)
    decode = _nearest(hardware.attention.decode, shard, hardware.name)
    # Prefill attention is bound by arithmetic, and decode attention by the KV bytes that it reads.
    by_flops = shard.heads * head_dim / (prefill.heads * prefill.head_dim)
    by_bytes = shard.kv_heads * head_dim / (decode.kv_heads * decode.head_dim)
    to_s = shard.model.layers * 1e-6
    decodes = (decode.item_us * by_bytes * to_s, decode.context_us * by_bytes * to_s)
    prefills = (prefill.item_us * by_flops * to_s, prefill.context_us * by_flops * to_s)
    return StepTimes(
        by_tokens_s=by_tokens_s,
        decode_only=AttentionTerms(decode.base_us * to_s, 0.0, 0.0, *decodes),
        # A mixed step is one pass, so it pays one fixed cost.
        mixed=AttentionTerms(max(prefill.base_us, decode.base_us) * to_s, *prefills, *decodes),
    )


def along(at: ArrayLike, knots: list[int], times: ArrayLike) -> Floats:
    """Linear between the knots, level before the first, and proportional past the last."""
    points = np.asarray(at, np.float64)
    interpolated: Floats = np.interp(points, knots, np.asarray(times)) * np.maximum(1, points / knots[-1])
    return interpolated


def _gemm_us(table: GemmTable, precision: str, n: float, k: float, tokens: Floats) -> Floats:
    n_weights, k_weights = (
        np.array([along(width, table.widths, unit) for unit in np.eye(len(table.widths))]) for width in (n, k)
    )
    by_tokens = np.einsum("n,k,nkm->m", n_weights, k_weights, np.array(table.latency_us[precision]))
    return along(tokens, table.tokens, by_tokens)


def _elementwise_us(shard: Shard, figures: KernelFigures, tokens: Floats) -> Floats:
    """A layer's small kernels, by the values that each reads and writes for a token."""
    model = shard.model
    norm = 4 * model.hidden  # it also adds the residual
    activation = (3 if model.gated_mlp else 2) * shard.intermediate
    rotary_embedding = 2 * (shard.heads + shard.kv_heads) * model.head_dim
    kv_write = 4 * shard.kv_heads * model.head_dim
    kernels = (norm, norm, activation, rotary_embedding, kv_write)
    bytes_per_s = figures.hbm_gb_per_s.value * 1e9 * figures.elementwise_efficiency.value
    token_s = sum(kernels) * BYTES_PER_VALUE["bf16"] / bytes_per_s
    return (len(kernels) * figures.elementwise_overhead_s.value + tokens * token_s) * 1e6


def never_falling(times: Floats) -> Floats:
    """Level out measurement noise, favouring neither side: more tokens never take less time."""
    levelled: Floats = (np.maximum.accumulate(times) + np.minimum.accumulate(times[::-1])[::-1]) / 2
    return levelled


def _nearest(fits: list[AttentionFit], shard: Shard, hardware_name: str) -> AttentionFit:
    def distance(fit: AttentionFit) -> tuple[float, ...]:
        group, fit_group = shard.heads / shard.kv_heads, fit.heads / fit.kv_heads
        return (
            abs(math.log2(fit.head_dim / shard.model.head_dim)),
            abs(math.log2(fit_group / group)) + abs(math.log2(fit.kv_heads / shard.kv_heads)),
        )

    candidates = [fit for fit in fits if fit.kv_dtype == shard.kv_dtype]
    if not candidates:
        raise CascadeError(f"{hardware_name} has no attention times for {shard.kv_dtype} KV. Change kv_dtype.")
    return min(candidates, key=distance)
