"""A figure's parameters, checked."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from cascade import catalog, storage
from cascade.errors import CascadeError, printable, unknown_name
from cascade.fields import LOAD_FIELDS
from cascade.scenario import Scenario
from cascade.traces.loading import PaperTraces, is_synthetic
from cascade.workload import depends_on_seed

OperatingPoint = Literal["matched", "as-stated"]
OPERATING_POINTS: tuple[OperatingPoint, ...] = get_args(OperatingPoint)

QUICK_DURATION_S = 1200
_FULL_SEEDS = 3
# Vidur is hundreds of times slower.
_VIDUR_DURATION_S = 120
_QUICK_VIDUR_DURATION_S = 20
_SET_ELSEWHERE = {
    "model": "models",
    "trace": "traces",
    "policy": "policies",
    "seed": "seeds",
    "resample": "seeds",
    "backend": "backend",
    **dict.fromkeys(LOAD_FIELDS, "operating_point"),
}


class Setup(BaseModel):
    """A list may also be given as one name, or as names with commas between them, as from a command line."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    models: tuple[str, ...] = tuple(catalog.shipped("paper")["mixed_instances"])
    traces: tuple[str, ...] = ("mixed",)
    policies: tuple[str, ...] = catalog.PAPER_POLICIES
    operating_point: OperatingPoint = "matched"
    seeds: tuple[int, ...] | None = None
    quick: bool = False
    backend: str = "native"
    overrides: dict[str, Any] = Field(default_factory=dict)
    scheduler: Any = None

    @classmethod
    def checked(cls, parameters: dict[str, Any]) -> Self:
        for name in parameters.keys() - cls.model_fields.keys():
            raise unknown_name("parameter", name, cls.model_fields)
        try:
            return cls(**parameters)
        except ValidationError as error:
            raise CascadeError(storage.describe_invalid(error)) from None

    @property
    def baseline(self) -> str:
        """The policy whose goodput counts as 1."""
        return self.policies[0]

    @property
    def subject(self) -> str:
        """The policy that a conclusion is about."""
        return "cascade" if "cascade" in self.policies else self.policies[-1]

    @property
    def has_synthetic_traces(self) -> bool:
        return any(map(self.is_synthetic, self.traces))

    @property
    def paper_traces(self) -> PaperTraces:
        return self.scenario(self.models[0], self.traces[0]).paper_traces

    @property
    def is_on_vidur(self) -> bool:
        return self.backend == "vidur"

    def seeds_for(self, trace: str) -> tuple[int, ...]:
        """A recorded trace runs as it is, and then is resampled for each further seed that was asked for."""
        seeds = self.seeds or tuple(range(1 if self.quick or self.is_on_vidur else _FULL_SEEDS))
        if depends_on_seed(self.scenario(self.models[0], trace)):
            return seeds
        return (seeds[0], *(~seed for seed in (self.seeds or ())[1:]))

    def is_synthetic(self, trace: str) -> bool:
        return is_synthetic(trace, self.paper_traces)

    def scenario(self, model: str, trace: str) -> Scenario:
        """Before the operating point gives it a size and a load."""
        quick_s, full_s = (_QUICK_VIDUR_DURATION_S, _VIDUR_DURATION_S) if self.is_on_vidur else (QUICK_DURATION_S, None)
        usual: dict[str, Any] = {
            "duration_s": quick_s if self.quick else full_s,
            "default_router": catalog.PAPER_ROUTER,
        }
        return Scenario(**{**usual, **self.overrides}, model=model, trace=trace, backend=self.backend)

    def model_label(self, model: str) -> str:
        return _label(model, self.models)

    def trace_label(self, trace: str) -> str:
        return _label(trace, self.traces)

    @field_validator("models", "traces", "policies", "seeds", mode="before")
    @classmethod
    def _as_a_list(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name == "seeds" and (value is None or str(value).strip().isdecimal()):
            if value is not None and int(value) == 0:
                raise ValueError("seeds is a count of at least 1, or a list. For seed 0 alone, write [0].")
            return value and range(int(value))
        if isinstance(value, str):
            value = [value] if os.path.exists(value) else [part.strip() for part in value.split(",")]  # noqa: PTH110
        elif isinstance(value, os.PathLike):
            value = [value]
        if not isinstance(value, Sequence) or not value:
            raise ValueError(f"{info.field_name} should be a list of one or more values, not {value!r:.80}.")
        return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]

    @field_validator("models", "traces", "policies", "seeds")
    @classmethod
    def _without_repeats(cls, values: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
        return values and tuple(dict.fromkeys(values))

    @field_validator("operating_point", mode="before")
    @classmethod
    def _known_point(cls, value: object) -> object:
        if value not in OPERATING_POINTS:
            raise unknown_name("operating point", value, OPERATING_POINTS)
        return value

    @model_validator(mode="after")
    def _makes_valid_scenarios(self) -> Self:
        for name in self.overrides.keys() & _SET_ELSEWHERE:
            raise ValueError(f"overrides cannot set {name}. Use the parameter {_SET_ELSEWHERE[name]}.")
        base = self.scenario(self.models[0], self.traces[0])
        lists = {"model": self.models, "trace": self.traces, "policy": self.policies, "seed": self.seeds or ()}
        for field, values in lists.items():
            for value in values:
                base.replace(**{field: value})
        return self


def draw_of(seed: int) -> dict[str, Any]:
    """The fields for one of `seeds_for`, where a negative one stands for a resample."""
    return {"seed": seed} if seed >= 0 else {"seed": ~seed, "resample": True}


def _label(name: str, among: Sequence[str]) -> str:
    """A file's own name, unless another has it too."""
    short = Path(name).name
    return printable(short if sum(Path(other).name == short for other in among) == 1 else name)
