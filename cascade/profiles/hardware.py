"""The stored form of a hardware profile, in which every figure has its source; and what all profiles share."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from cascade import catalog, storage

FORMAT_VERSION = 1

Amount = Annotated[float, Field(ge=0)]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Coverage(Stored):
    """The most that was measured. Times beyond it are extrapolated."""

    batch_tokens: PositiveInt
    sequences: PositiveInt
    context_tokens: PositiveInt


class Sourced(Stored):
    kind: Literal["measured", "spec", "assumed"]
    source: str


class Figure(Sourced):
    value: Amount


class PositiveFigure(Sourced):
    value: Annotated[float, Field(gt=0)]


class Figures(Stored):
    gpus_per_node: PositiveFigure
    hbm_gb: PositiveFigure  # a GPU
    hbm_usable_fraction: PositiveFigure
    hbm_reserved_gb: Figure  # a GPU: activations and communication buffers
    dram_gb: Figure  # a node
    dram_gb_per_s_per_gpu: PositiveFigure
    dram_overhead_s: Figure
    nvme_gb: Figure  # a node
    nvme_gb_per_s: PositiveFigure  # a node
    nvme_overhead_s: Figure
    remote_gb_per_s_per_gpu: PositiveFigure
    remote_overhead_s: Figure

    @classmethod
    def usual_but_for(cls, known: dict[str, Any]) -> Self:
        usual = {name: {**figure, "kind": "assumed"} for name, figure in catalog.shipped("usual_node").items()}
        return cls(**{name: known.get(name) or usual[name] for name in cls.model_fields})


class KernelFigures(Figures):
    hbm_gb_per_s: PositiveFigure
    elementwise_efficiency: PositiveFigure  # the share of that speed which small kernels reach
    elementwise_overhead_s: Figure


class GemmTable(Sourced):
    """Times of a (tokens × k) by (k × n) product, with n and k both taken from `widths`."""

    tokens: list[PositiveInt]
    widths: list[PositiveInt]
    latency_us: dict[str, list[list[list[Amount]]]]  # precision, n, k, tokens

    @model_validator(mode="after")
    def _is_a_full_grid(self) -> Self:
        check_axis("gemm.tokens", self.tokens)
        check_axis("gemm.widths", self.widths)
        if "bf16" not in self.latency_us:
            raise ValueError("gemm.latency_us needs bf16, in which the output head runs.")
        for precision, grid in self.latency_us.items():
            is_square = {len(grid), *map(len, grid)} == {len(self.widths)}
            if not is_square or any(len(times) != len(self.tokens) for row in grid for times in row):
                raise ValueError(f"gemm.latency_us.{precision} must be widths × widths × tokens.")
        return self


class AttentionFit(Stored):
    """One layer's attention time on one GPU, as straight lines through the measurements."""

    kv_dtype: str
    head_dim: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    base_us: Amount
    item_us: Amount  # for each token of a prefill, or each sequence of a decode
    context_us: Amount  # for each pair of a query and a token of its context


class AttentionTable(Sourced):
    prefill: list[AttentionFit]
    decode: list[AttentionFit]


class AllReduceTable(Sourced):
    elements: list[PositiveInt]
    latency_us: list[Amount]

    @model_validator(mode="after")
    def _is_a_curve(self) -> Self:
        check_axis("all_reduce.elements", self.elements, self.latency_us)
        return self


class HardwareProfile(Stored):
    format_version: int = FORMAT_VERSION
    name: str
    credit: str
    figures: KernelFigures
    gemm: GemmTable
    attention: AttentionTable
    all_reduce: dict[int, AllReduceTable]  # by the number of GPUs
    coverage: Coverage | None = None


def check_axis(name: str, values: list[int], times: list[float] | None = None) -> None:
    if len(values) < 2 or values != sorted(set(values)):
        raise ValueError(f"{name} must be two or more rising values.")
    if times is not None and len(times) != len(values):
        raise ValueError(f"{name} has {len(values)} values and {len(times)} times, but each value needs one time.")


def to_json(profile: Stored) -> str:
    """With each innermost list or object on one line."""
    spread = json.dumps(profile.model_dump(mode="json"), indent=1)
    return re.sub(r"[\[{][^\[\]{}]*[\]}]", lambda match: re.sub(r"\n *", "", match[0]), spread) + "\n"


def save_profile(profile: Stored, path: storage.PathLike) -> None:
    storage.write_atomically(path, to_json(profile).encode())
