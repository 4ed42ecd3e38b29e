"""A scenario's fields: their types, limits and descriptions, and the rules that hold between them."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, InstanceOf, ValidationInfo, model_validator

from cascade import catalog, storage
from cascade.defaults import PAPER_HARDWARE, PAPER_MAX_MODEL_LEN
from cascade.errors import CascadeError, unknown_name
from cascade.traces.trace import Trace

LOAD_FIELDS = ("load", "qps", "concurrency")
# What was chosen for one trace, and would mislead on another: how to read it, cut it and pace it.
TRACE_BOUND_FIELDS = (
    *("trace_block_size", "trace_time_unit", "trace_columns", "trace_model", "trace_prompts"),
    *(*LOAD_FIELDS, "start_s", "duration_s", "sample", "resample", "length_scale", "warmup_s"),
    *("arrivals", "run_s", "max_gap_s", "ramp_s"),
)
# Each of these has a twin that starts with `prefill_`.
POOL_FIELDS = (
    *("instances", "hardware", "tensor_parallel", "attention_dp", "expert_parallel"),
    *("chunk_size", "hbm_kv_tokens", "cudagraph_tokens"),
)
TWO_POOL_FIELDS = (
    *(f"prefill_{name}" for name in POOL_FIELDS),
    "kv_transfer_gb_per_s",
    "decode_router",
    "local_prefill",
)
# Assumed: the chance that a draft is accepted if the one before it was. It is at the low end of InferenceX's figures.
DRAFT_ACCEPTANCE = 0.7

TimeUnit = Literal["s", "ms", "us", "ns"]
Weights = Literal["nvfp4", "fp8", "bf16", "mxfp4", "int4"]
Preset = Literal["paper", "vllm"]
KvDtype = Literal["fp8", "bf16"]
Arrivals = Literal["open", "sessions"]
Backend = Literal["native", "vidur"]
ExpertLoad = Literal["skewed", "balanced"]
LocalPrefill = Literal["never", "threshold", "budget"]


def columns_in(text: str) -> list[tuple[str, Any]]:
    """`ROLE=NAME`, several with commas between them; or the field's own YAML or JSON."""
    if text.startswith("{") and isinstance(parsed := storage.parse_yaml(text), dict):
        return list(parsed.items())
    pairs = [pair.partition("=") for pair in re.split(r",\s*(?=\w+=)", text)]
    if not all(has_equals for _, has_equals, _ in pairs):
        raise CascadeError(f"Cannot read --trace-columns {text!r}. Write ROLE=NAME, as in input=n_in.")
    return [(role.strip(), name.strip()) for role, _, name in pairs]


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


class ScenarioFields(Settings):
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
    resample: bool = Field(
        False, description="Plays a bootstrap draw of the trace's blocks of time, or of its sessions, by the seed."
    )
    length_scale: Real = Field(1.0, ge=1e-4, le=1, description="Multiplies the length of every prompt and output.")
    warmup_s: Real = Field(0.0, ge=0, description="Requests sent before this time are left out of the metrics.")
    seed: Whole = Field(0, ge=0, description="The random seed for synthetic traces, samples and drawn arrivals.")

    model: str = Field("qwen2.5-72b-mha", description="A model's name, its Hugging Face id, or its config.json.")
    hardware: str = Field(PAPER_HARDWARE, description="A GPU's name, or a hardware profile file.")
    preset: Preset = Field(
        "paper", description="Whose defaults fill the fields that are left unset: paper, or vllm for a stock vLLM's."
    )
    instances: Whole = Field(
        9, ge=1, le=10_000, description="The number of model replicas; with a prefill pool, of those that decode."
    )
    tensor_parallel: Whole = Field(4, ge=1, description="The number of GPUs that share each attention rank's layers.")
    attention_dp: Whole = Field(
        1, ge=1, le=256, description="An instance's attention ranks. Each has its own requests; all share the experts."
    )
    expert_parallel: Whole = Field(
        1, ge=1, description="Among how many of an instance's GPUs the experts are divided. The rest slice each expert."
    )
    expert_load: ExpertLoad | None = Field(
        None,
        description="How tokens fall on the GPUs that divide the experts: skewed or balanced. By default, as in the "
        "measured runs: balanced with attention_dp, and otherwise skewed.",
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
    draft_tokens: Whole = Field(0, ge=0, le=32, description="Speculative decoding: the drafts that a step verifies.")
    accepted_tokens: Real | None = Field(
        None, ge=1, description="The mean tokens that a step yields, the certain one included. Assumed by default."
    )

    prefill_instances: Whole = Field(
        0, ge=0, le=10_000, description="The instances of a separate prefill pool. Above 0, instances only decode."
    )
    prefill_hardware: str | None = Field(None, description="The prefill pool's GPU. By default, the decode pool's.")
    prefill_tensor_parallel: Whole | None = Field(None, ge=1, description="The prefill pool's tensor_parallel.")
    prefill_attention_dp: Whole | None = Field(None, ge=1, le=256, description="The prefill pool's attention_dp.")
    prefill_expert_parallel: Whole | None = Field(
        None, ge=1, description="The prefill pool's expert_parallel. By default, as much of the decode pool's as fits."
    )
    prefill_chunk_size: Whole | None = Field(None, ge=1, le=10**8, description="The prefill pool's chunk_size.")
    prefill_hbm_kv_tokens: Whole | None = Field(None, ge=1, le=10**15, description="The prefill pool's hbm_kv_tokens.")
    prefill_cudagraph_tokens: Whole | None = Field(
        None, ge=0, le=10**8, description="The prefill pool's cudagraph_tokens."
    )
    kv_transfer_gb_per_s: Real | None = Field(
        None, ge=1e-6, description="The bandwidth at which an instance sends or receives KV. Assumed by default."
    )
    decode_router: str = Field(
        "least-loaded", description=f"What picks a prefilled request's decode instance: {', '.join(catalog.ROUTERS)}."
    )
    local_prefill: LocalPrefill | None = Field(
        None,
        description="When a decode instance prefills a request itself: never, threshold (Dynamo's rule) or budget "
        "(Cascade's). By default never, unless your policy has a hook for it.",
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
    remote_restores: bool = Field(True, description="Lets an instance restore from other nodes' DRAM and NVMe.")
    blocking_restore: bool = Field(False, description="Loads a cached prefix at admission, stalling the whole batch.")

    policy: str = Field("cascade", description="The name of a built-in or registered scheduling policy.")
    router: str | None = Field(
        None, description=f"One of {', '.join(catalog.ROUTERS)}. By default, the policy's own router."
    )
    default_router: str = Field(
        catalog.ROUTERS[0], description="The router of a policy that has none of its own. prefix-aware is the paper's."
    )
    live_limits: bool = Field(False, description="Runs only those parts of the policy that the hook in vLLM can run.")
    oracle_eviction: bool = Field(
        False, description="A yardstick that no server can have: the caches evict what is next used last."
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

    @property
    def gpus(self) -> int:
        """The number of GPUs in the whole cluster, of both pools if it has two."""
        own = self.instances * self.tensor_parallel * self.attention_dp
        return own + (self.prefill_pool.gpus if self.prefill_instances else 0)

    @property
    def prefill_pool(self) -> Self:
        """The instances that prefill, as a scenario of their own. Without a prefill pool, those are all of them."""
        if not self.prefill_instances:
            return self
        twins = {name: getattr(self, f"prefill_{name}") for name in POOL_FIELDS}
        pool = {name: getattr(self, name) if value is None else value for name, value in twins.items()}
        if self.prefill_expert_parallel is None:
            pool["expert_parallel"] = math.gcd(self.expert_parallel, pool["tensor_parallel"] * pool["attention_dp"])
        return self.model_copy(update={**pool, "prefill_instances": 0})

    @property
    def most_running(self) -> int:
        """The most requests that a rank runs at once: `max_batch_size`, or as many as have room in a step."""
        return max(1, min(self.max_batch_size, self.chunk_size // (1 + self.draft_tokens)))

    @property
    def tokens_a_step(self) -> float:
        """What a step yields for a request, on average: `accepted_tokens`, or the assumed figure."""
        assumed = round(sum(DRAFT_ACCEPTANCE**drafts for drafts in range(1 + self.draft_tokens)), 2)
        return (self.accepted_tokens or assumed) if self.draft_tokens else 1.0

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
        if self.chunk_size <= self.draft_tokens:
            raise ValueError(f"chunk_size must be more than draft_tokens ({self.draft_tokens}), since a step has both.")
        if self.draft_tokens and self.tokens_a_step > 1 + self.draft_tokens:
            raise ValueError(
                f"accepted_tokens ({self.accepted_tokens:g}) can be at most {1 + self.draft_tokens}: a step yields one "
                f"token and at most its {self.draft_tokens} drafts. Lower it, or raise draft_tokens."
            )
        for prefix, pool in (("", self), ("prefill_", self.prefill_pool)):
            if (gpus := pool.tensor_parallel * pool.attention_dp) % pool.expert_parallel:
                raise ValueError(
                    f"{prefix}expert_parallel ({pool.expert_parallel}) must divide an instance's {gpus} GPUs, which "
                    f"are {prefix}tensor_parallel × {prefix}attention_dp. Raise one of those, or lower "
                    f"{prefix}expert_parallel."
                )
            if pool.hbm_kv_tokens is not None and pool.hbm_kv_tokens < self.block_size:
                raise ValueError(f"{prefix}hbm_kv_tokens must hold at least one block of {self.block_size} tokens.")
        return self
