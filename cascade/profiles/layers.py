"""The stored form of a profile by layer: one model's kernel times, at one tensor parallelism on one kind of GPU."""

from typing import Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from cascade.profiles.hardware import (
    FORMAT_VERSION,
    Amount,
    Coverage,
    Figure,
    Figures,
    PositiveFigure,
    Sourced,
    Stored,
    check_axis,
)
from cascade.profiles.models import BYTES_PER_VALUE, ModelShape, Shard
from cascade.profiles.step_times import TABLE_TOKENS, AttentionTerms, StepTimes, along, never_falling
from cascade.scenario import KvDtype, Weights


class MeasuredDeployment(Stored):
    """Under the names that a Scenario has for them."""

    model: str
    tensor_parallel: PositiveInt
    weights: Weights
    kv_dtype: KvDtype


class LayerFigures(Figures):
    all_reduce_gb_per_s: PositiveFigure  # from one GPU to its neighbour
    all_reduce_overhead_s: Figure


class DenseTable(Sourced):
    """All the layers but for attention, by the tokens in the batch."""

    tokens: list[PositiveInt]
    latency_us: list[Amount]

    @model_validator(mode="after")
    def _is_a_curve(self) -> Self:
        check_axis("dense.tokens", self.tokens, self.latency_us)
        return self


class HeadLine(Sourced):
    """The output head and the sampler."""

    base_us: Amount
    sequence_us: Amount


class AttentionLine(Sourced):
    """One layer's, in one kind of step."""

    base_us: Amount
    prefill_token_us: Amount
    prefill_pair_us: Amount
    decode_sequence_us: Amount
    decode_context_us: Amount

    def terms(self, layers: int) -> AttentionTerms:
        return AttentionTerms(*(layers * 1e-6 * value for name, value in self if name.endswith("_us")))


class LayerProfile(Stored):
    format_version: int = FORMAT_VERSION
    kind: Literal["layers"] = "layers"
    name: str
    deployment: MeasuredDeployment
    shape: ModelShape
    figures: LayerFigures
    dense: DenseTable
    head: HeadLine
    decode_only: AttentionLine
    mixed: AttentionLine
    coverage: Coverage

    @property
    def shard(self) -> Shard:
        return Shard(self.shape, self.deployment.tensor_parallel, self.deployment.weights, self.deployment.kv_dtype)

    @property
    def step_times(self) -> StepTimes:
        """In the kernels alone."""
        tokens, layers, gpus = np.arange(TABLE_TOKENS + 1), self.shape.layers, self.deployment.tensor_parallel
        by_tokens_s = (along(tokens, self.dense.tokens, self.dense.latency_us) + self.head.base_us) * 1e-6
        if gpus > 1:
            # In a ring, each GPU sends all but its own part twice: to sum the parts, and to share the sums.
            sent_gb = tokens * self.shape.hidden * BYTES_PER_VALUE["bf16"] * 2 * (gpus - 1) / gpus / 1e9
            all_reduce_s = self.figures.all_reduce_overhead_s.value + sent_gb / self.figures.all_reduce_gb_per_s.value
            by_tokens_s += 2 * layers * all_reduce_s
        times = StepTimes(never_falling(by_tokens_s), self.decode_only.terms(layers), self.mixed.terms(layers))
        return times.plus_per_sequence(self.head.sequence_us * 1e-6)
