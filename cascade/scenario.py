"""Everything that defines one run."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    ValidationError,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from cascade import catalog, storage
from cascade.defaults import BRINGERS, BROUGHT_FIELDS, PAPER_HARDWARE, PAPER_MAX_MODEL_LEN, brought_defaults
from cascade.errors import CascadeError, unknown_name
from cascade.models.sources import unknown_model
from cascade.traces.trace import Trace

FORMAT_VERSION = 1
LOAD_FIELDS = ("load", "qps", "concurrency")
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

TimeUnit = Literal["s", "ms", "us", "ns"]
Weights = Literal["nvfp4", "fp8", "bf16", "mxfp4", "int4"]
Preset = Literal["paper", "vllm"]
KvDtype = Literal["fp8", "bf16"]
Arrivals = Literal["open", "sessions"]
Backend = Literal["native", "vidur"]


def _not_a_truth_value(value: object, info: ValidationInfo) -> object:
    if isinstance(value, bool):  # YAML reads "off" and "no" as False, which would pass for 0
        raise ValueError(f"{info.field_name}: should be a number, not {value}.")
    return value


Whole = Annotated[int, BeforeValidator(_not_a_truth_value)]
Real = Annotated[float, BeforeValidator(_not_a_truth_value)]


class Settings(BaseModel):
    """A frozen set of typed fields, which suggests the nearest name for a misspelt one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _suggest_fields(cls, fields: Any) -> Any:
        for name in fields if isinstance(fields, Mapping) else ():
            if name not in cls.model_fields:
                raise unknown_name("field", name, cls.model_fields)
        return fields


class Slo(Settings):
    """The latency targets of a class of requests. A target that is left out keeps its default."""

    ttft_s: Real | None = Field(None, gt=0, description="The longest time to first token, in seconds.")
    tpot_s: Real | None = Field(None, gt=0, description="The longest mean time per output token, in seconds.")


class Scenario(Settings):
    """Everything that defines one run: a workload, a cluster and a policy.

    Every field has a default, and is also a flag of `cascade run`. Set at most one of `load`, `qps` and
    `concurrency`. A scenario is checked when it is made, and a bad value raises `CascadeError`. It cannot be changed
    afterwards: `replace` returns a changed copy.
    """

    trace: str | InstanceOf[Trace] | tuple[str, ...] | Mapping[str, str] = Field(
        "mixed",
        description="The requests to play: a trace's name; a file, folder, archive, pattern or list of files; "
        "or a mapping from class to trace.",
    )
    trace_block_size: Whole | None = Field(
        None, ge=1, le=2**30, description="Tokens per prefix hash in the trace file. Inferred by default."
    )
    trace_time_unit: TimeUnit | None = Field(
        None, description="The unit of the file's arrival times: s, ms, us or ns. Inferred by default."
    )
    trace_columns: Mapping[str, str | None] = Field(
        {}, description="The file's column for each role, where its name is not recognised."
    )
    trace_model: str | None = Field(
        None, description="Whose requests to keep, from a log of several models: a name, a pattern, or all."
    )
    trace_prompts: Literal["whole", "new", "growing"] | None = Field(
        None,
        description="What a session's input lengths count: whole prompts, only new text, or growing prompts that "
        "each start with the turn before. Inferred by default.",
    )
    paper_traces: str | Mapping[str, str] = Field(
        catalog.STAND_INS,
        description="Where the paper's traces come from: stand-ins (synthetic), bailian, or a file for each class.",
    )
    arrivals: Arrivals = Field(
        "open", description="open sends each request at its own time. sessions sends a turn when the one before ends."
    )
    load: Real | None = Field(None, ge=1e-6, le=1e9, description="Multiplies the trace's arrival rate.")
    qps: Real | None = Field(None, ge=1e-6, le=1e9, description="Scales the arrivals to this many requests a second.")
    concurrency: Whole | None = Field(
        None, ge=1, le=10**9, description="This many clients each start a request, or a session, when their last ends."
    )
    run_s: Real | None = Field(
        None, gt=0, le=1e9, description="Sessions keep starting for this long, and no turn is sent after it."
    )
    max_gap_s: Real | None = Field(None, ge=0, description="Caps the think and tool time before a session's turn.")
    ramp_s: Real | None = Field(
        None, ge=0, description="With concurrency, the first sessions start one by one over this much of the warm-up."
    )
    timeout_s: Real | None = Field(
        None, gt=0, le=1e9, description="A client gives up after this long without a first token."
    )
    retries: Whole = Field(0, ge=0, le=100, description="How often a client that gave up sends its request again.")
    start_s: Real = Field(0.0, ge=0, description="Skips this many seconds at the start of the trace.")
    duration_s: Real | None = Field(None, gt=0, description="Plays only this many seconds of the trace.")
    sample: Real = Field(1.0, gt=0, le=1, description="The share of requests to keep. Conversations stay whole.")
    length_scale: Real = Field(1.0, ge=1e-4, le=1, description="Multiplies the length of every prompt and output.")
    warmup_s: Real = Field(0.0, ge=0, description="Requests sent before this time are left out of the metrics.")
    seed: Whole = Field(0, ge=0, description="The random seed for synthetic traces, samples and drawn arrivals.")

    model: str = Field("qwen2.5-72b-mha", description="A model's name, its Hugging Face id, or its config.json.")
    hardware: str = Field(PAPER_HARDWARE, description="A GPU's name, or a hardware profile file.")
    preset: Preset = Field(
        "paper", description="Whose defaults fill the fields that are left unset: paper, or vllm for a stock vLLM's."
    )
    instances: Whole = Field(9, ge=1, le=10_000, description="The number of model replicas.")
    tensor_parallel: Whole = Field(4, ge=1, description="The number of GPUs that share each attention rank's layers.")
    attention_dp: Whole = Field(
        1, ge=1, le=256, description="An instance's attention ranks. Each has its own requests; all share the experts."
    )
    expert_parallel: Whole = Field(
        1, ge=1, description="Among how many of an instance's GPUs the experts are divided. The rest slice each expert."
    )
    weights: Weights | None = Field(
        None,
        description="The weights' precision: bf16, fp8, nvfp4, mxfp4 or int4. By default, a quantized checkpoint's "
        "own; or else bf16 under the vllm preset, and the smallest that the GPU computes in under the paper's.",
    )
    kv_dtype: KvDtype = Field("fp8", description="The KV cache's precision: fp8 or bf16.")
    chunk_size: Whole = Field(512, ge=1, le=10**8, description="The most tokens in one step, decodes included.")
    max_batch_size: Whole = Field(128, ge=1, le=16_384, description="The most requests that a rank runs at once.")
    block_size: Whole = Field(16, ge=1, le=4096, description="The number of tokens in a KV cache block.")
    max_model_len: Whole = Field(
        PAPER_MAX_MODEL_LEN, ge=2, le=10**8, description="The most tokens in a request, input and output together."
    )
    extended_context: bool = Field(False, description="Allows a max_model_len beyond the model's own, as with YaRN.")
    async_scheduling: bool = Field(
        False, description="Plans each step while the one before it runs, so that a new request joins a step later."
    )
    serving_overheads: bool = Field(
        False, description="Adds what vLLM spends beyond its kernels' times, as fitted to measured runs."
    )
    cudagraph_tokens: Whole = Field(
        512, ge=0, le=10**8, description="The largest step that has a CUDA graph. It matters with serving_overheads."
    )

    hbm_kv_tokens: Whole | None = Field(
        None, ge=1, le=10**15, description="Tokens of KV cache that fit in an instance's GPU memory."
    )
    gpu_memory_utilization: Real | None = Field(
        None, gt=0, le=1, description="The share of a GPU's memory that vLLM may take. By default, the profile's."
    )
    prefix_caching: bool = Field(True, description="Reuses the KV of prefixes that were computed before.")
    dram_gb: Real | None = Field(None, ge=0, le=1e12, description="A node's DRAM for KV cache. 0 turns it off.")
    nvme_gb: Real | None = Field(None, ge=0, le=1e12, description="A node's NVMe for KV cache. 0 turns it off.")
    dram_gb_per_s: Real | None = Field(None, ge=1e-6, description="The bandwidth from DRAM to an instance's GPUs.")
    nvme_gb_per_s: Real | None = Field(None, ge=1e-6, description="The bandwidth from a node's NVMe to its DRAM.")
    remote_gb_per_s: Real | None = Field(None, ge=1e-6, description="The bandwidth into a node from other nodes.")
    blocking_restore: bool = Field(False, description="Loads a cached prefix at admission, stalling the whole batch.")

    policy: str = Field("cascade", description="The name of a built-in or registered scheduling policy.")
    router: str | None = Field(
        None, description=f"One of {', '.join(catalog.ROUTERS)}. By default, the policy's own router."
    )
    default_router: str = Field(
        catalog.ROUTERS[0], description="The router of a policy that has none of its own. prefix-aware is the paper's."
    )
    guardband: Real | None = Field(
        None, ge=1, le=1e6, description="The safety factor on predicted prefill time (γ of Eq. 3). Derived by default."
    )
    estimator_bias: Real = Field(1.0, ge=0.01, le=100, description="Multiplies every time that a policy predicts.")
    tier2_share: Real = Field(
        0.001,
        ge=0,
        le=1,
        description="The share of prefill tokens reserved for Tier-2: requests predicted to miss their target.",
    )
    slo: Mapping[str, Slo] = Field({}, description="Latency targets by class. `default` stands for every class.")
    fallback_slo: Mapping[str, Slo] = Field(
        {}, description="Targets by class to use instead of derived ones. Any stated target comes before these."
    )
    backend: Backend = Field("native", description="The simulator to run on: native or vidur.")

    def __init__(self, **fields: Any) -> None:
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

    @property
    def gpus(self) -> int:
        """The number of GPUs in the whole cluster."""
        return self.instances * self.tensor_parallel * self.attention_dp

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with these fields changed.

        A new `load`, `qps` or `concurrency` replaces whichever of the three was set. A new `hardware`, `model` or
        `preset` replaces the defaults that the old one brought, and keeps every field that you set yourself.
        """
        chosen = {name: value for name, value in self if name in self.model_fields_set}
        if any(changes.get(name) is not None for name in LOAD_FIELDS):
            chosen = {name: value for name, value in chosen.items() if name not in LOAD_FIELDS}
        # Carried over, since the profile's file may no longer be at hand.
        defaults = {} if changes.keys() & BRINGERS else {name: getattr(self, name) for name in BROUGHT_FIELDS}
        if self.preset == "vllm" and changes.keys() & {"chunk_size", "max_batch_size"}:
            defaults = {}  # vLLM derives others from these
        copy = type(self)(**{**defaults, **chosen, **changes})
        copy.model_fields_set.intersection_update({*chosen, *changes})
        return copy

    def to_yaml(self) -> str:
        """Return the scenario as YAML. It lists every field, so it keeps its meaning if the defaults change."""
        fields = {"format_version": FORMAT_VERSION, **stored_fields(self)}
        return yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)

    @classmethod
    def from_yaml(cls, text: str) -> Self:
        """Read a scenario from YAML. A field that is left out keeps its default."""
        fields = storage.parse_yaml(text)
        if not isinstance(fields, dict):
            raise CascadeError("A scenario is a mapping of fields, such as `instances: 4`.")
        if {"format_version", "router"} <= fields.keys():
            fields = _as_it_was_saved(fields)
        storage.check_format_version(fields.pop("format_version", 1), FORMAT_VERSION, "The scenario")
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
        text = storage.read_text(path)
        try:
            return cls.from_yaml(text)
        except CascadeError as error:
            raise CascadeError(f"{path}: {error}") from None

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

    @field_validator("paper_traces", mode="before")
    @classmethod
    def _known_origin(cls, value: object, info: ValidationInfo) -> object:
        catalog.check_paper_traces(value)
        if isinstance(value, Mapping):
            return {name: _name_or_path(part, "trace", info) for name, part in value.items()}
        return value

    @field_validator(
        "policy", "router", "default_router", "weights", "kv_dtype", "backend", "arrivals", "preset", mode="before"
    )
    @classmethod
    def _known_choice(cls, value: object, info: ValidationInfo) -> object:
        known = {
            "policy": catalog.policy_names,
            "router": catalog.ROUTERS,
            "default_router": catalog.ROUTERS,
            "weights": get_args(Weights),
            "kv_dtype": get_args(KvDtype),
            "backend": get_args(Backend),
            "arrivals": get_args(Arrivals),
            "preset": get_args(Preset),
        }[str(info.field_name)]
        if value is not None and value not in known and not _is_stored(info):
            raise unknown_name(str(info.field_name), value, known)
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(given := [name for name in LOAD_FIELDS if getattr(self, name) is not None]) > 1:
            raise ValueError(f"Give at most one of load, qps and concurrency, not {' and '.join(given)}.")
        for name in ("run_s", "max_gap_s", "ramp_s"):
            if getattr(self, name) is not None and self.arrivals != "sessions":
                raise ValueError(f"{name} applies only to sessions. Set arrivals to sessions, or leave {name} unset.")
        if self.run_s and self.warmup_s >= self.run_s:
            raise ValueError(f"warmup_s ({self.warmup_s:g}) must be less than run_s ({self.run_s:g}).")
        if self.ramp_s and self.ramp_s > self.warmup_s:
            raise ValueError(f"The cluster is lightly loaded during ramp_s. Set warmup_s to at least {self.ramp_s:g}.")
        if self.retries and self.timeout_s is None:
            raise ValueError("A client retries only after it gives up, so retries needs a timeout_s.")
        if self.chunk_size < self.max_batch_size:
            raise ValueError(
                f"chunk_size ({self.chunk_size}) must be at least max_batch_size ({self.max_batch_size}), "
                "because every running request takes a token of each step."
            )
        if (gpus := self.tensor_parallel * self.attention_dp) % self.expert_parallel:
            raise ValueError(
                f"expert_parallel ({self.expert_parallel}) must divide an instance's {gpus} GPUs, which are "
                "tensor_parallel × attention_dp. Raise one of those, or lower expert_parallel."
            )
        if self.hbm_kv_tokens is not None and self.hbm_kv_tokens < self.block_size:
            raise ValueError(f"hbm_kv_tokens must hold at least one block of {self.block_size} tokens.")
        return self

    @field_serializer("trace")
    def _trace_by_name(self, trace: object) -> Any:
        return trace.name if isinstance(trace, Trace) else trace


def scenario_fields(scenario: Scenario) -> dict[str, Any]:
    """The scenario as plain data. A loaded trace becomes its name and the options that load it again."""
    recipe = scenario.trace.recipe if isinstance(scenario.trace, Trace) else None
    return {**scenario.model_dump(mode="json"), **(recipe or {})}


def stored_fields(scenario: Scenario) -> dict[str, Any]:
    """`scenario_fields`, with a record of the values that the profile, the model or the preset brought."""
    fields = scenario_fields(scenario)
    brought = [name for name in brought_defaults(fields) if name not in scenario.model_fields_set]
    return {**fields, _PROFILE_DEFAULTS: {name: fields[name] for name in brought}} if brought else fields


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
