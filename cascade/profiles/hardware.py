"""The stored form of a hardware profile, in which every figure has its source; and what all profiles share."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from cascade import catalog, storage
from cascade.models.shape import BYTES_PER_VALUE

FORMAT_VERSION = 2
FIRST_VERSION = 1  # profiles by layer, and of servers, have not changed since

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

    def multiplications_per_s(self, precision: str) -> float:
        """In the largest product."""
        return self.widths[-1] ** 2 * self.tokens[-1] / max(self.latency_us[precision][-1][-1][-1], 1) * 1e6


class AttentionFit(Stored):
    """One layer's attention time on one GPU, as straight lines through the measurements."""

    kv_dtype: str
    head_dim: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    base_us: Amount
    item_us: Amount  # for each token of a prefill, or each sequence of a decode
    context_us: Amount  # for each pair of a query and a token of its context
    window: int = 0  # the most tokens that a query attends to, if that is limited
    window_us: Amount = 0.0  # for each pair within those
    index_heads: int = 0  # of sparse attention's indexer


class AttentionTable(Sourced):
    prefill: list[AttentionFit]
    decode: list[AttentionFit]


class ExpertCurve(Stored):
    """A layer's routed experts on one GPU, which has a slice of each of its share of them."""

    precision: str
    hidden: PositiveInt
    width: PositiveInt
    experts: PositiveInt
    chosen: PositiveInt
    slices: PositiveInt
    shares: PositiveInt
    latency_us: list[Amount]


class ExpertTable(Sourced):
    tokens: list[PositiveInt]
    curves: list[ExpertCurve] = Field(min_length=1)

    @model_validator(mode="after")
    def _has_whole_curves(self) -> Self:
        for curve in self.curves:
            check_axis("experts.tokens", self.tokens, curve.latency_us)
            if curve.precision not in BYTES_PER_VALUE:
                raise ValueError(f"experts.curves has the unknown precision {curve.precision!r:.40}.")
        return self


class Collective(Sourced):
    elements: list[PositiveInt]
    latency_us: list[Amount]

    @model_validator(mode="after")
    def _is_a_curve(self) -> Self:
        check_axis("elements", self.elements, self.latency_us)
        return self


class HardwareProfile(Stored):
    format_version: int = FORMAT_VERSION
    name: str
    credit: str
    figures: KernelFigures
    gemm: GemmTable
    attention: AttentionTable
    all_reduce: dict[int, Collective]  # by the number of GPUs
    coverage: Coverage | None = None
    experts: ExpertTable | None = None
    # What each kind of layer takes beside its projections:
    latent: AttentionTable | None = None
    sparse: AttentionTable | None = None
    recurrent: AttentionTable | None = None
    # Tokens' way to their experts and back, by the number of GPUs:
    gather_scatter: dict[int, Collective] = {}  # by the elements of all of them
    all_to_all: dict[int, Collective] = {}  # by the elements that one sends


def check_axis(name: str, values: list[int], times: list[float] | None = None) -> None:
    if len(values) < 2 or values != sorted(set(values)):
        raise ValueError(f"{name} must be two or more rising values.")
    if times is not None and len(times) != len(values):
        raise ValueError(f"{name} has {len(values)} values and {len(times)} times, but each value needs one time.")


def to_json(profile: Stored) -> str:
    """With each innermost list or object, and each curve of experts, on one line."""
    spread = json.dumps(profile.model_dump(mode="json"), indent=1)
    innermost = r'\{\s*"precision"[^{}]*\}|[\[{][^\[\]{}]*[\]}]'
    return re.sub(innermost, lambda match: re.sub(r"\n *", "", match[0]), spread) + "\n"


def save_profile(profile: Stored, path: storage.PathLike) -> None:
    storage.write_atomically(path, to_json(profile).encode())
