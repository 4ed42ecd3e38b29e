"""The stored form of a profile by layer: one model's kernel times, at one tensor parallelism on one kind of GPU."""

from typing import Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from cascade.fields import KvDtype, Weights
from cascade.models.shape import BYTES_PER_VALUE, DenseShape
from cascade.profiles.hardware import (
    FIRST_VERSION,
    Amount,
    Coverage,
    Figure,
    Figures,
    PositiveFigure,
    Sourced,
    Stored,
    check_axis,
)
from cascade.profiles.shard import Shard, precisions_for
from cascade.profiles.step_times import TABLE_TOKENS, AttentionTerms, StepTimes, along, never_falling


class MeasuredDeployment(Stored):
    """Under the names that a Scenario has for them."""

    model: str
    tensor_parallel: PositiveInt
    weights: Weights
    kv_dtype: KvDtype

    def shard_of(self, shape: DenseShape) -> Shard:
        return Shard(shape.model, precisions_for(shape.model, self.weights), self.kv_dtype, self.tensor_parallel)


class LayerFigures(Figures):
    all_reduce_gb_per_s: PositiveFigure  # from one GPU to its neighbour
    all_reduce_overhead_s: Figure  # of each hop in the ring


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
    format_version: int = FIRST_VERSION
    kind: Literal["layers"] = "layers"
    name: str
    deployment: MeasuredDeployment
    shape: DenseShape
    figures: LayerFigures
    dense: DenseTable
    head: HeadLine
    decode_only: AttentionLine
    mixed: AttentionLine
    coverage: Coverage

    @property
    def shard(self) -> Shard:
        return self.deployment.shard_of(self.shape)

    @property
    def step_times(self) -> StepTimes:
        """In the kernels alone."""
        tokens, layers, gpus = np.arange(TABLE_TOKENS + 1), self.shape.layers, self.deployment.tensor_parallel
        by_tokens_s = (along(tokens, self.dense.tokens, self.dense.latency_us) + self.head.base_us) * 1e-6
        # A ring takes gpus − 1 hops to gather what all hold, and an all-reduce twice as many: to sum, and to share.
        hop_s, gb_per_s = self.figures.all_reduce_overhead_s.value, self.figures.all_reduce_gb_per_s.value
        value_s = BYTES_PER_VALUE["bf16"] * (gpus - 1) / gpus / gb_per_s / 1e9
        by_tokens_s += 2 * layers * 2 * ((gpus - 1) * hop_s + tokens * self.shape.hidden * value_s)
        logits_s = self.shape.vocabulary * value_s
        times = StepTimes(never_falling(by_tokens_s), self.decode_only.terms(layers), self.mixed.terms(layers))
        return times.plus_per_sequence(self.head.sequence_us * 1e-6 + logits_s)
