"""Looking up one layer's kernels in a GPU's tables. A shape that was not measured is scaled from the nearest."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cascade.errors import CascadeError
from cascade.models.shape import BYTES_PER_VALUE, Attention, Heads, Latent, Matrix, Mlp, Recurrent
from cascade.profiles.hardware import AttentionFit, AttentionTable, ExpertCurve, GemmTable, HardwareProfile
from cascade.profiles.shard import Shard
from cascade.profiles.step_times import Floats, along

UNPACKED = ("int4", "mxfp4")  # to bf16 before the product, so that they run on any GPU
MEASURED_LATENT = Latent(heads=128, query_rank=1536, kv_rank=512, key_dim=128, rope_dim=64, value_dim=128)
_STAND_INS = {"fp8": ["fp8_block"], "fp8_block": ["fp8"], "int4": ["mxfp4"], "mxfp4": ["int4"]}


class Line(NamedTuple):
    """A layer's attention in prefill or in decode, in µs."""

    base: float
    item: float
    context: float
    window: float


class Kernels:
    def __init__(self, hardware: HardwareProfile) -> None:
        self._hardware = hardware
        self.scaled: dict[str, None] = {}  # what had no measurements of its own, in order

    def products_us(self, matrices: Iterable[Matrix], precision: str, tokens: Floats) -> list[Floats]:
        return [self._product_us(matrix, precision, tokens) for matrix in matrices]

    def experts_us(self, mlp: Mlp, shard: Shard, tokens: Floats) -> Floats:
        """On the busiest GPU. The tables' router is skewed; a balanced one leaves only the imbalance of chance."""
        skewed_us, shares = self._skewed_experts_us(mlp, shard, tokens), shard.expert_parallel
        if not shard.has_balanced_experts or shares == 1:
            return skewed_us
        undivided = replace(shard, tensor_parallel=shard.gpus // shares, attention_dp=1, expert_parallel=1)
        # The expected most of so many draws from a normal law, which stands for the binomial.
        by_chance = np.sqrt(2 * math.log(shares) * (shares - 1) / np.maximum(1, tokens * mlp.chosen))
        share = np.minimum(1, (1 + by_chance) / shares)
        return np.minimum(
            skewed_us, _scaled(self._skewed_experts_us(mlp, undivided, tokens), share, self._least_experts_us)
        )

    @cached_property
    def _least_experts_us(self) -> float:
        assert self._hardware.experts
        return min(min(curve.latency_us) for curve in self._hardware.experts.curves)

    def _skewed_experts_us(self, mlp: Mlp, shard: Shard, tokens: Floats) -> Floats:
        if not (table := self._hardware.experts):
            raise self._lacks("experts")
        shape = {"hidden": shard.model.hidden, "width": mlp.expert_width, "experts": mlp.experts, "chosen": mlp.chosen}
        layout = {"slices": shard.gpus // shard.expert_parallel, "shares": shard.expert_parallel}
        wanted = ExpertCurve(precision=shard.precisions.experts, **shape, **layout, latency_us=[])
        nearest = min(table.curves, key=lambda curve: _between_experts(curve, wanted))
        measured_us = along(tokens, table.tokens, nearest.latency_us)
        if not any(_between_experts(nearest, wanted)):
            return measured_us
        self.scaled["experts"] = None
        ratio = self._experts_roofline(wanted, tokens) / self._experts_roofline(nearest, tokens)
        return _scaled(measured_us, ratio, self._least_experts_us)

    def attention_us(self, attention: Attention, shard: Shard) -> tuple[Line, Line]:
        """Beside its projections. Prefill is bound by arithmetic, and decode by the bytes that it reads."""
        if isinstance(attention, Heads):
            return self._of_heads(attention, shard)
        return self._of_latent(attention, shard) if isinstance(attention, Latent) else self._of_gdn(attention, shard)

    def _product_us(self, matrix: Matrix, precision: str, tokens: Floats) -> Floats:
        table = self._hardware.gemm
        if precision in table.latency_us:
            return gemm_us(table, precision, matrix, tokens)
        self.scaled[f"{precision} matrix products"] = None
        if precision not in UNPACKED:
            return gemm_us(table, self._computed_in(precision), matrix, tokens)
        # Reading, unpacking and computing overlap badly, and no such kernel beats the GPU's own 4-bit one.
        values, nothing = math.prod(matrix), np.zeros_like(tokens)
        unpacked_s = self._roofline_s(values, nothing, precision)
        unpacked_s += self._roofline_s(0, values * tokens, precision) * self._unpacking_slowdown
        ratio = unpacked_s / self._roofline_s(values, values * tokens, "bf16")
        scaled_us = _scaled(gemm_us(table, "bf16", matrix, tokens), ratio, table.latency_us["bf16"][0][0][0])
        return np.maximum(scaled_us, gemm_us(table, "nvfp4", matrix, tokens) if "nvfp4" in table.latency_us else 0)

    @cached_property
    def _unpacking_slowdown(self) -> float:
        """Of large products, as the GPU's 4-bit experts show it against its bf16 ones."""
        if not (table := self._hardware.experts):
            return 1.0
        most = np.array(table.tokens[-1:], np.float64)
        unpacked, plain = (
            [
                curve.latency_us[-1] / self._experts_roofline(curve, most)[0]
                for curve in table.curves
                if curve.precision in kinds and curve.slices == curve.shares == 1
            ]
            for kinds in (UNPACKED, ("bf16",))
        )
        return max(1.0, float(np.median(unpacked) / np.median(plain))) if unpacked and plain else 1.0

    def _computed_in(self, precision: str) -> str:
        return next(
            each
            for each in (precision, precision.removesuffix("_block"), "bf16")
            if each in self._hardware.gemm.latency_us
        )

    def _roofline_s(self, values_read: Floats | float, multiplications: Floats, precision: str) -> Floats:
        table, figures = self._hardware.gemm, self._hardware.figures
        computing_s = multiplications / table.multiplications_per_s(self._computed_in(precision))
        return np.maximum(values_read * BYTES_PER_VALUE[precision] / (figures.hbm_gb_per_s.value * 1e9), computing_s)

    def _experts_roofline(self, curve: ExpertCurve, tokens: Floats) -> Floats:
        tokens, values = np.maximum(tokens, 1), 3 * curve.hidden * curve.width / curve.slices
        in_use = curve.experts * (1 - (1 - curve.chosen / curve.experts) ** tokens) / curve.shares
        return self._roofline_s(
            np.maximum(in_use, 1) * values, tokens * curve.chosen / curve.shares * values, curve.precision
        )

    def _of_heads(self, attention: Heads, shard: Shard) -> tuple[Line, Line]:
        (heads, kv_heads), head_dim = attention.on_one_of(shard.tensor_parallel), attention.head_dim

        def distance(fit: AttentionFit) -> tuple[float, ...]:
            return (
                _octaves(fit.head_dim, head_dim),
                fit.window != attention.window,
                _octaves(fit.heads / fit.kv_heads, heads / kv_heads) + _octaves(fit.kv_heads, kv_heads),
            )

        prefill, decode = (
            self._nearest([fit for fit in fits if fit.window in (0, attention.window)], distance, attention, shard)
            for fits in (self._hardware.attention.prefill, self._hardware.attention.decode)
        )
        lines = (
            _line(prefill, heads * head_dim / (prefill.heads * prefill.head_dim)),
            _line(decode, kv_heads * head_dim / (decode.kv_heads * decode.head_dim)),
        )
        # A lone layer's KV can stay in a large L2 cache while it is timed, which a whole model's cannot.
        token_bytes = sum(attention.memory(shard.kv_dtype, shard.tensor_parallel))
        least_us = token_bytes / self._hardware.figures.hbm_gb_per_s.value / 1e3
        lines = lines[0], lines[1]._replace(context=max(lines[1].context, least_us - lines[1].window))
        if not attention.window:
            return lines
        first, second = (line._replace(context=0.0, window=line.window + line.context) for line in lines)
        return first, second

    def _of_latent(self, attention: Latent, shard: Shard) -> tuple[Line, Line]:
        table = self._table(self._hardware.sparse if attention.top_k else self._hardware.latent, attention)
        heads, measured = attention.heads // shard.tensor_parallel, MEASURED_LATENT

        def distance(fit: AttentionFit) -> tuple[float, ...]:
            return (
                abs(fit.index_heads - attention.index_heads),
                _octaves(fit.heads, heads),
                fit.window != attention.top_k,
            )

        prefill, decode = (self._nearest(fits, distance, attention, shard) for fits in (table.prefill, table.decode))
        by_bytes = (attention.kv_rank + attention.rope_dim) / (measured.kv_rank + measured.rope_dim)
        # Sparse attention never expands the latent vectors, so the sizes of its heads do not matter.
        by_flops = by_bytes if attention.top_k else expanded_dim(attention) / expanded_dim(measured)
        if (by_bytes, by_flops) != (1, 1):
            self.scaled[f"{attention.kind} attention"] = None
        return _line(prefill, by_flops * heads / prefill.heads), _line(decode, by_bytes * max(1, heads / decode.heads))

    def _of_gdn(self, attention: Recurrent, shard: Shard) -> tuple[Line, Line]:
        table = self._table(self._hardware.recurrent, attention)
        heads, key_heads = (count / shard.tensor_parallel for count in (attention.value_heads, attention.key_heads))

        def distance(fit: AttentionFit) -> tuple[float, ...]:
            sizes = _octaves(fit.head_dim**2, attention.key_dim * attention.value_dim)
            return sizes, _octaves(fit.heads, heads), _octaves(fit.kv_heads, key_heads)

        fits = (self._nearest(fits, distance, attention, None) for fits in (table.prefill, table.decode))
        values = heads * attention.key_dim * attention.value_dim
        prefill, decode = (_line(fit, values / (fit.heads * fit.head_dim**2)) for fit in fits)
        return prefill, decode

    def _table(self, table: AttentionTable | None, attention: Attention) -> AttentionTable:
        if table is None:
            raise self._lacks(f"{attention.kind} attention")
        if table.kind == "assumed":
            self.scaled[f"{attention.kind} attention"] = None
        return table

    def _nearest(
        self,
        fits: list[AttentionFit],
        distance: Callable[[AttentionFit], tuple[float, ...]],
        attention: Attention,
        shard: Shard | None,
    ) -> AttentionFit:
        """Without a shard, the precision of the KV does not matter."""
        candidates = [fit for fit in fits if shard is None or fit.kv_dtype == shard.kv_dtype]
        if not candidates:
            raise CascadeError(
                f"{self._hardware.name} has no {attention.kind} attention times for {shard and shard.kv_dtype} KV. "
                "Change kv_dtype."
            )
        nearest = min(candidates, key=distance)
        if any(distance(nearest)):
            self.scaled[f"{attention.kind} attention"] = None
        return nearest

    def _lacks(self, what: str) -> CascadeError:
        return CascadeError(
            f"{self._hardware.name} has no times for {what}. Choose another GPU or model. "
            "A profile of your own gets them if you import it again from a built-in GPU that has them."
        )


def gemm_us(table: GemmTable, precision: str, matrix: Matrix, tokens: Floats) -> Floats:
    n_weights, k_weights = (
        np.array([along(width, table.widths, unit) for unit in np.eye(len(table.widths))]) for width in matrix
    )
    by_tokens = np.einsum("n,k,nkm->m", n_weights, k_weights, np.array(table.latency_us[precision]))
    return along(tokens, table.tokens, by_tokens)


def expanded_dim(attention: Latent) -> int:
    return attention.key_dim + attention.rope_dim + attention.value_dim


def _scaled(measured_us: Floats, ratio: Floats, fixed_us: float) -> Floats:
    """The smallest kernel's time is the cost of any kernel, and does not scale."""
    return fixed_us + np.maximum(measured_us - fixed_us, 0) * ratio


def _line(fit: AttentionFit, factor: float) -> Line:
    return Line(fit.base_us, fit.item_us * factor, fit.context_us * factor, fit.window_us * factor)


def _octaves(one: float, other: float) -> float:
    return abs(math.log2(one / other))


def _between_experts(curve: ExpertCurve, wanted: ExpertCurve) -> tuple[float, ...]:
    """The same kernel matters most; then what one GPU has to do; then the exact shape."""
    stand_ins = [wanted.precision, *_STAND_INS.get(wanted.precision, ()), "bf16", curve.precision]
    on_one_gpu = (
        _octaves(curve.hidden, wanted.hidden)
        + _octaves(curve.width / curve.slices, wanted.width / wanted.slices)
        + _octaves(curve.experts / curve.shares, wanted.experts / wanted.shares)
        + _octaves(curve.chosen / curve.shares, wanted.chosen / wanted.shares)
    )
    return (
        stand_ins.index(curve.precision),
        on_one_gpu,
        _octaves(curve.shares, wanted.shares),
        _octaves(curve.slices, wanted.slices),
    )
