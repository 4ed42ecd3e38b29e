"""Everything that defines one run."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar, get_args

import yaml
from pydantic import ValidationError, ValidationInfo, field_serializer, field_validator

from cascade import catalog, storage
from cascade.defaults import BRINGERS, BROUGHT_FIELDS, brought_defaults
from cascade.errors import CascadeError, unknown_name
from cascade.fields import (
    LOAD_FIELDS,
    Arrivals,
    Backend,
    ExpertLoad,
    KvDtype,
    LocalPrefill,
    Preset,
    ScenarioFields,
    Weights,
)
from cascade.models.sources import unknown_model
from cascade.traces.trace import Trace

AnyScenario = TypeVar("AnyScenario", bound="Scenario")

FORMAT_VERSION = 1
# The fields that say how to load the trace, and what `load_trace` calls them.
LOADING_FIELDS = {
    "trace": "source",
    "trace_block_size": "block_size",
    "trace_time_unit": "time_unit",
    "trace_columns": "columns",
    "trace_model": "model",
    "trace_prompts": "prompts",
    "paper_traces": "paper_traces",
    "seed": "seed",
}
_PROFILE_DEFAULTS = "profile_defaults"  # the key under which a stored scenario records the defaults that were brought


class Scenario(ScenarioFields):
    """Everything that defines one run: a workload, a cluster and a policy.

    Every field has a default, and is also a flag of `cascade run`. Set at most one of `load`, `qps` and
    `concurrency`. A scenario is checked when it is made, and a bad value raises `CascadeError`. It cannot be changed
    afterwards: `replace` returns a changed copy.
    """

    def __init__(self, /, **fields: Any) -> None:
        if _is_in_memory(fields.get("trace")):
            from cascade.traces.loading import load_trace

            fields["trace"] = load_trace(
                **{LOADING_FIELDS[name]: fields[name] for name in fields.keys() & LOADING_FIELDS}
            )
        self._validate({**brought_defaults(fields), **fields}, stored=False)
        self.model_fields_set.intersection_update(fields)

    def __hash__(self) -> int:
        return hash(tuple(value for name, value in self if not isinstance(value, Mapping)))

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in self if name in self.model_fields_set]

    def replace(self, /, **changes: Any) -> Self:
        """Return a validated copy with these fields changed.

        A new `load`, `qps` or `concurrency` replaces whichever of the three was set. A new `hardware`, `model` or
        `preset` replaces the defaults that the old one brought, and keeps every field that you set yourself.
        """
        chosen = {name: value for name, value in self if name in self.model_fields_set}
        if any(changes.get(name) is not None for name in LOAD_FIELDS):
            chosen = {name: value for name, value in chosen.items() if name not in LOAD_FIELDS}
        # Carried over, since the profile's file may no longer be at hand.
        defaults = {} if changes.keys() & BRINGERS else {name: getattr(self, name) for name in BROUGHT_FIELDS}
        if self.preset == "vllm" and changes.keys() & {"chunk_size", "max_batch_size", "draft_tokens"}:
            defaults = {}  # vLLM derives others from these
        copy = type(self)(**{**defaults, **chosen, **changes})
        copy.model_fields_set.intersection_update({*chosen, *changes})
        return copy

    def to_yaml(self) -> str:
        """Return the scenario as YAML. It lists every field, so it keeps its meaning if the defaults change."""
        return as_yaml(stored_fields(self))

    @classmethod
    def from_yaml(cls, text: str) -> Self:
        """Read a scenario from YAML. A field that is left out keeps its default. Of `policies`, it gets the last."""
        fields = storage.parse_yaml(text)
        if not isinstance(fields, dict):
            raise CascadeError("A scenario is a mapping of fields, such as `instances: 4`.")
        if {"format_version", "router"} <= fields.keys():
            fields = _as_it_was_saved(fields)
        storage.check_format_version(fields.pop("format_version", 1), FORMAT_VERSION, "The scenario")
        if policies := _pop_policies(fields):
            fields["policy"] = policies[-1]
        from_profile = _pop_profile_defaults(fields)
        scenario = cls(**{str(name): value for name, value in fields.items()})
        scenario.model_fields_set.difference_update(from_profile)
        return scenario

    def save(self, path: storage.PathLike) -> None:
        """Write the scenario to a YAML file, which `load_file` and `cascade run` read."""
        storage.write_atomically(path, self.to_yaml().encode())

    @classmethod
    def load_file(cls, path: storage.PathLike) -> Self:
        """Read a scenario from a YAML file."""
        return _from_file(cls, storage.read_text(path), path)

    def _validate(self, fields: Mapping[str, Any], *, stored: bool) -> None:
        try:
            self.__pydantic_validator__.validate_python(fields, self_instance=self, context={"stored": stored})
        except ValidationError as error:
            raise CascadeError(storage.describe_invalid(error)) from None

    @field_validator("trace", "model", "hardware", mode="before")
    @classmethod
    def _known_name_or_path(cls, value: object, info: ValidationInfo) -> object:
        if info.field_name == "trace" and isinstance(value, Trace):
            return value
        if info.field_name == "trace" and isinstance(value, list | tuple) and value:
            return tuple(_name_or_path(part, "trace", info) for part in value)
        if info.field_name == "trace" and isinstance(value, Mapping) and value:
            return {str(name): _name_or_path(part, "trace", info) for name, part in value.items()}
        return _name_or_path(value, str(info.field_name), info)

    @field_validator("prefill_hardware", mode="before")
    @classmethod
    def _known_hardware(cls, value: object, info: ValidationInfo) -> object:
        return None if value is None else _name_or_path(value, "hardware", info)

    @field_validator("paper_traces", mode="before")
    @classmethod
    def _known_origin(cls, value: object, info: ValidationInfo) -> object:
        catalog.check_paper_traces(value)
        if isinstance(value, Mapping):
            return {name: _name_or_path(part, "trace", info) for name, part in value.items()}
        return value

    @field_validator(
        *("policy", "router", "default_router", "decode_router", "local_prefill", "expert_load"),
        *("weights", "kv_dtype", "backend", "arrivals", "preset"),
        mode="before",
    )
    @classmethod
    def _known_choice(cls, value: object, info: ValidationInfo) -> object:
        known = {
            "policy": catalog.policy_names,
            "router": catalog.ROUTERS,
            "default_router": catalog.ROUTERS,
            "decode_router": catalog.ROUTERS,
            "local_prefill": get_args(LocalPrefill),
            "expert_load": get_args(ExpertLoad),
            "weights": get_args(Weights),
            "kv_dtype": get_args(KvDtype),
            "backend": get_args(Backend),
            "arrivals": get_args(Arrivals),
            "preset": get_args(Preset),
        }[str(info.field_name)]
        if value is not None and value not in known and not _is_stored(info):
            raise unknown_name(str(info.field_name), value, known)
        return value

    @field_serializer("trace")
    def _trace_by_name(self, trace: object) -> Any:
        return trace.name if isinstance(trace, Trace) else trace


def as_yaml(fields: Mapping[str, Any]) -> str:
    return yaml.safe_dump({"format_version": FORMAT_VERSION, **fields}, sort_keys=False, allow_unicode=True)


def load_with_policies(path: storage.PathLike) -> tuple[Scenario, list[str]]:
    """A scenario file, and the policies that it lists to be compared. It is read once, since it may be a pipe."""
    text = storage.read_text(path)
    return _from_file(Scenario, text, path), _pop_policies(storage.parse_yaml(text))


def _from_file(kind: type[AnyScenario], text: str, path: storage.PathLike) -> AnyScenario:
    try:
        return kind.from_yaml(text)
    except CascadeError as error:
        raise CascadeError(f"{path}: {error}") from None


def _pop_policies(fields: dict[str, Any]) -> list[str]:
    if "policies" not in fields:
        return []
    if "policy" in fields:
        raise CascadeError("Give policy or policies, not both.")
    if not isinstance(policies := fields.pop("policies"), list) or not policies:
        raise CascadeError("policies must be a list of names, as in `policies: [fcfs, cascade]`.")
    return list(map(str, policies))


def scenario_fields(scenario: Scenario) -> dict[str, Any]:
    """The scenario as plain data. A loaded trace becomes its name and the options that load it again."""
    recipe = scenario.trace.recipe if isinstance(scenario.trace, Trace) else None
    return {**scenario.model_dump(mode="json"), **(recipe or {})}


def stored_fields(scenario: Scenario) -> dict[str, Any]:
    """`scenario_fields`, with a record of the values that the profile, the model or the preset brought."""
    fields = scenario_fields(scenario)
    brought = [name for name in brought_defaults(fields) if name not in scenario.model_fields_set]
    return {**fields, _PROFILE_DEFAULTS: {name: fields[name] for name in brought}} if brought else fields


def with_absolute_paths(fields: Mapping[str, Any]) -> dict[str, Any]:
    def absolute(value: Any, names: Sequence[str]) -> Any:
        if isinstance(value, Mapping):
            return {key: absolute(part, names) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return [absolute(part, names) for part in value]
        is_path = isinstance(value, str) and value not in names and catalog.is_path(value)
        return os.path.abspath(storage.expanded(value)) if is_path else value  # noqa: PTH100

    traces, gpus, model = catalog.all_trace_names(), catalog.hardware_names(), fields.get("model", "")
    names = {"trace": traces, "paper_traces": traces, "hardware": gpus, "prefill_hardware": gpus}
    names["model"] = [model] if catalog.is_hub_id(model) else catalog.model_names()
    return {name: absolute(value, names[name]) if name in names else value for name, value in fields.items()}


def stored_scenario(fields: Mapping[str, Any]) -> Scenario:
    """The scenario of a saved result, whose files and policy need not exist here."""
    scenario, fields = Scenario.__new__(Scenario), _as_it_was_saved(fields)
    from_profile = _pop_profile_defaults(fields)
    scenario._validate(fields, stored=True)
    scenario.model_fields_set.difference_update(from_profile)
    return scenario


def _as_it_was_saved(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A scenario that was saved without these fields ran under the paper's router, and to any length. It still does."""
    is_unchecked = (
        "preset" not in fields and "max_model_len" in fields and fields.get("model") not in catalog.model_names()
    )
    return {"default_router": catalog.PAPER_ROUTER, **({"extended_context": True} if is_unchecked else {}), **fields}


def _pop_profile_defaults(fields: dict[str, Any]) -> list[str]:
    """The stored fields that still hold what the profile brought. One that was edited since is the user's own."""
    brought = fields.pop(_PROFILE_DEFAULTS, {})
    if not isinstance(brought, dict):
        raise CascadeError(f"{_PROFILE_DEFAULTS} must be a mapping of fields to values. It is safe to delete it.")
    return [name for name in BROUGHT_FIELDS if name in brought and brought[name] == fields.get(name)]


def _is_in_memory(trace: object) -> bool:
    """Whether it has a part that no scenario file could name, so that it is loaded at once."""
    if isinstance(trace, Mapping):
        return any(isinstance(part, Trace | list | tuple) or catalog.is_frame(part) for part in trace.values())
    return catalog.is_frame(trace)


def _name_or_path(value: object, kind: str, info: ValidationInfo) -> str:
    if isinstance(value, os.PathLike):
        return catalog.path_text(value)
    if not isinstance(value, str):
        raise ValueError(f"{info.field_name}: should be a name or a path, not {type(value).__name__}.")
    known = {
        "trace": catalog.all_trace_names(),
        "model": catalog.model_names(),
        "hardware": catalog.hardware_names(),
    }[kind]
    if value not in known and not catalog.is_path(value) and not _is_stored(info):
        raise unknown_model(value) if kind == "model" else unknown_name(kind, value, known)
    return value


def _is_stored(info: ValidationInfo) -> bool:
    return bool(info.context and info.context.get("stored"))
