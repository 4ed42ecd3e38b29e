"""A model on a scenario's hardware: what one instance can hold, and how fast it computes and moves KV."""

import math
import re
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from pydantic import ValidationError

from cascade import catalog, locations, storage
from cascade.errors import CascadeError, unknown_name
from cascade.fields import POOL_FIELDS
from cascade.models.shape import DenseShape, Model
from cascade.models.sources import load_model
from cascade.profiles.composition import (
    all_reduce_of,
    all_reduce_s,
    compose_step_times,
    crosses_network,
    exchange_of,
    launches_of,
)
from cascade.profiles.drafting import with_drafting
from cascade.profiles.hardware import FORMAT_VERSION, Coverage, HardwareProfile, Sourced
from cascade.profiles.layers import LayerProfile
from cascade.profiles.overheads import SEQUENCE_OVERHEAD_S, Overheads, fitted_overheads, sustained, with_launch_floor
from cascade.profiles.placement import NATIVE_WEIGHTS, KvLayout, check_context, place, rank_kv_tokens
from cascade.profiles.server import ServerProfile, Tier
from cascade.profiles.shard import Shard
from cascade.profiles.step_times import StepTimes
from cascade.scenario import Scenario

if TYPE_CHECKING:  # the live hook imports this module inside vLLM, and has no use for polars
    import polars as pl

Profile = HardwareProfile | LayerProfile | ServerProfile

_KINDS: dict[str, type[Profile]] = {catalog.LAYER_PROFILE: LayerProfile, catalog.SERVER_PROFILE: ServerProfile}

# What a server's profile settles for good.
_MEASURED_IN = ("model", "weights", "kv_dtype")
# Nothing tells a client how large a server's disk is.
_ASSUMED_DISK_GB = 1e6

# Assumed: paged KV moves at half of a GPU's link, and no faster than NIXL has been reported to go over NVLink.
_HANDOFF_SHARE, _MOST_HANDOFF_GB_PER_S = 0.5, 48.0

_LARGE_STEP_TOKENS = 2048
_MOSTLY = 2 / 3
_FAR = 4  # times the most that was measured
_NOTICEABLE_SHARE = 0.01  # of the requests


class LinkSpeed(NamedTuple):
    overhead_s: float
    seconds_per_byte: float  # of HBM that a read fills
    state_s: float = 0.0  # the part of a read's overhead that brings the windows and the recurrent state


@dataclass(frozen=True, eq=False)
class Deployment:
    """All that the engine needs to know of the model and the hardware. To it, an attention rank is an instance."""

    weights: str
    step_times: StepTimes
    kv: KvLayout
    instances_per_node: int
    hbm_blocks: int  # an instance
    dram_blocks: int  # a node
    nvme_blocks: int  # a node
    dram_link: LinkSpeed  # an instance
    nvme_link: LinkSpeed  # a node
    remote_link: LinkSpeed  # a node
    assumed: tuple[str, ...]  # the figures in use that are neither measured, specified nor overridden
    coverage: Coverage | None
    served_model: str | None = None  # if the profile is a server's
    model: Model | None = None  # if it is not
    gpu: str | None = None  # if the step times are composed from its kernels'
    overheads: Overheads = field(default_factory=Overheads)
    scaled_kernels: tuple[str, ...] = ()
    slow_all_reduce: str | None = None
    handoff_gb_per_s: float = math.inf  # an instance, to or from another pool
    undrafted_times: StepTimes | None = None  # if it speculates
    prefill: "Deployment | None" = None  # if this is a decode pool

    @property
    def prefill_pool(self) -> "Deployment":
        """Where the policy and the KV tiers are."""
        return self.prefill or self

    @property
    def kv_bytes_per_token(self) -> float:
        return self.kv.bytes_per_token

    @property
    def hbm_tokens(self) -> int:
        return self.hbm_blocks * self.kv.block_size

    @property
    def longest_context_tokens(self) -> int:
        """That one sequence can have in HBM, beside its state."""
        return self.hbm_tokens - self.kv.least_tokens + self.kv.block_size


def deploy(scenario: Scenario, overheads: Overheads | None = None) -> Deployment:
    """Put the scenario's model on its hardware, or say why it cannot run there."""
    if not scenario.prefill_instances:
        return _deploy_pool(scenario, overheads)
    decode = _one_of_two(scenario.model_copy(update={"dram_gb": 0, "nvme_gb": 0}), overheads, "decode")
    prefill = _one_of_two(scenario.prefill_pool, overheads, "prefill")
    if prefill.weights != decode.weights and not scenario.weights:  # each took its GPU's smallest, but they share one
        wider = next(name for name in reversed(NATIVE_WEIGHTS) if name in (prefill.weights, decode.weights))
        return deploy(scenario.model_copy(update={"weights": wider}), overheads)
    link = () if scenario.kv_transfer_gb_per_s else ("kv_transfer_gb_per_s",)
    return replace(
        decode,
        prefill=prefill,
        assumed=tuple(dict.fromkeys([*prefill.assumed, *decode.assumed, *link])),
        scaled_kernels=tuple(dict.fromkeys([*prefill.scaled_kernels, *decode.scaled_kernels])),
        slow_all_reduce=prefill.slow_all_reduce,
    )


def _one_of_two(pool: Scenario, overheads: Overheads | None, role: str) -> Deployment:
    """An error says which pool it is about, and names that pool's fields."""
    try:
        deployment = _deploy_pool(pool, overheads)
    except CascadeError as error:
        fields = "|".join(name for name in POOL_FIELDS if name != "hardware")
        cause = re.sub(rf"(?<= )({fields})\b", r"prefill_\1", str(error)) if role == "prefill" else error
        raise CascadeError(f"In the {role} pool: {cause}") from None
    if deployment.served_model:
        raise CascadeError(
            f"{pool.hardware} is of a server that does both phases, and has no size or link for a KV transfer. "
            f"Give the {role} pool a GPU's name, or set prefill_instances to 0."
        )
    return deployment


def _deploy_pool(scenario: Scenario, overheads: Overheads | None) -> Deployment:
    profile = load_profile(scenario.hardware)
    if not isinstance(profile, HardwareProfile) and scenario.draft_tokens:
        raise CascadeError(
            f"{scenario.hardware} has no times for drafting. Use a GPU's name, or set draft_tokens to 0."
        )
    if not isinstance(profile, HardwareProfile) and (scenario.expert_parallel, scenario.attention_dp) != (1, 1):
        raise CascadeError(f"{scenario.hardware} is of one deployment. Leave expert_parallel and attention_dp unset.")
    if isinstance(profile, ServerProfile):
        return _as_served(scenario, profile)
    fitted = overheads or fitted_overheads()
    overheads = fitted if scenario.serving_overheads else Overheads()
    if isinstance(profile, LayerProfile):
        # Its tables were measured inside vLLM, and already hold a part of the time for each sequence.
        shard, unmeasured_s = _measured_shard(scenario, profile), fitted.sequence_s - profile.head.sequence_us * 1e-6
        times = replace(profile.step_times, launches=launches_of(shard)).plus_per_sequence(max(0, unmeasured_s))
        return _from_kernels(scenario, profile, shard, times, overheads)
    shard, is_shipped = place(scenario, profile), scenario.hardware in catalog.hardware_names()
    times, scaled = _on_shipped(shard, scenario.hardware) if is_shipped else _composed(shard, profile)
    sequence_s = fitted.sequence_s if scenario.async_scheduling else SEQUENCE_OVERHEAD_S
    times = sustained(times, overheads).plus_per_sequence(sequence_s)
    undrafted = scenario.draft_tokens and _deploy_pool(scenario.model_copy(update={"draft_tokens": 0}), fitted)
    return replace(
        _from_kernels(scenario, profile, shard, times, overheads),
        model=undrafted.model if undrafted else shard.model,
        undrafted_times=undrafted.step_times if undrafted else None,
        gpu=profile.name.removesuffix("_sxm"),
        scaled_kernels=(*scaled, *["all-to-all between nodes"] * crosses_network(shard, profile)),
        slow_all_reduce=_slow_all_reduce(shard, profile, times),
    )


def load_profile(name_or_path: str) -> Profile:
    """A shipped profile by its name, or a file with a profile of any kind."""
    if name_or_path in catalog.hardware_names():
        return _shipped(name_or_path)
    if not catalog.is_path(name_or_path):
        raise unknown_name("hardware", name_or_path, catalog.hardware_names())
    return _read(name_or_path)


@cache
def _shipped(name: str) -> Profile:
    return _read(locations.DATA / "hardware" / f"{name}.json")


@lru_cache(maxsize=128)
def _on_shipped(shard: Shard, name: str) -> tuple[StepTimes, list[str]]:
    """A search or a sweep deploys the same shard many times."""
    return _composed(shard, cast(HardwareProfile, _shipped(name)))


def _composed(shard: Shard, hardware: HardwareProfile) -> tuple[StepTimes, list[str]]:
    times, scaled = compose_step_times(shard, hardware)
    return with_drafting(times, shard, hardware) if shard.draft_tokens else times, scaled


def _read(path: storage.PathLike) -> Profile:
    content = storage.read_json_object(path)
    storage.check_format_version(content.get("format_version"), FORMAT_VERSION, path)
    try:
        return _KINDS.get(str(content.get("kind")), HardwareProfile).model_validate(content)
    except ValidationError as error:
        raise CascadeError(f"{path} is not a hardware profile: {storage.describe_invalid(error)}") from None


def _as_served(scenario: Scenario, profile: ServerProfile) -> Deployment:
    """Each instance is a copy of the measured server, on a node of its own."""
    for name in _MEASURED_IN:
        if getattr(scenario, name) != Scenario.model_fields[name].default:
            raise CascadeError(f"{scenario.hardware} was measured on {profile.model} as served. Leave {name} unset.")
    tiers = profile.tiers
    dram, nvme = (tiers.dram, tiers.nvme) if tiers else (None, None)
    dram_gb = scenario.dram_gb if scenario.dram_gb is not None else tiers.dram_gb if tiers else 0
    nvme_gb = scenario.nvme_gb if scenario.nvme_gb is not None else _ASSUMED_DISK_GB if nvme else 0
    if (dram_gb and not dram) or (nvme_gb and not (nvme or (dram and scenario.nvme_gb_per_s))):
        raise CascadeError(
            f"{scenario.hardware} has no restore times for the DRAM or NVMe tier that the scenario asks for. "
            "Calibrate with --lmcache-url against a server that has it."
        )

    def blocks(gb: float) -> int:
        return int(gb * 1e9 / tiers.kv_bytes_per_token) // scenario.block_size if tiers else 0

    def link(tier: Tier | None, override_gb_per_s: float | None) -> LinkSpeed:
        gb_per_s = override_gb_per_s or (tier.gb_per_s if tier else math.inf)
        return LinkSpeed(tier.overhead_s if tier else 0.0, 1e-9 / gb_per_s)

    assumed = {
        "nvme_gb": nvme and scenario.nvme_gb is None,
        "remote_gb_per_s": tiers and scenario.instances > 1 and not scenario.remote_gb_per_s,
    }
    return Deployment(
        weights="as served",
        step_times=profile.steps.times,
        kv=KvLayout(scenario.block_size, tiers.kv_bytes_per_token if tiers else 0.0),
        instances_per_node=1,
        hbm_blocks=(scenario.hbm_kv_tokens or profile.engine.hbm_kv_tokens) // scenario.block_size,
        dram_blocks=blocks(dram_gb),
        nvme_blocks=blocks(nvme_gb),
        dram_link=link(dram, scenario.dram_gb_per_s),
        nvme_link=link(nvme, scenario.nvme_gb_per_s),
        remote_link=link(dram, scenario.remote_gb_per_s),
        assumed=tuple(name for name, is_assumed in assumed.items() if is_assumed),
        coverage=profile.coverage,
        served_model=profile.model,
    )


def _from_kernels(
    scenario: Scenario, hardware: HardwareProfile | LayerProfile, shard: Shard, times: StepTimes, overheads: Overheads
) -> Deployment:
    figures, kv, ranks = hardware.figures, KvLayout.of(shard, scenario.block_size), shard.attention_dp
    node_gpus = math.ceil(figures.gpus_per_node.value)
    # A rank wider than a node has all its nodes' memory and drives to itself.
    nodes = math.ceil(shard.tensor_parallel / node_gpus)

    def blocks(override_gb: float | None, node_gb: float) -> int:
        gb = node_gb if override_gb is None else override_gb
        return int(nodes * gb * 1e9 / kv.stored_bytes_per_token) // kv.block_size

    def link(overhead_s: float, gb_per_s: float) -> LinkSpeed:
        state_s = kv.state_bytes / 1e9 / gb_per_s
        return LinkSpeed(overhead_s + state_s, 1e-9 / gb_per_s, state_s)

    dram_gb_per_s = (scenario.dram_gb_per_s or figures.dram_gb_per_s_per_gpu.value * shard.gpus) / ranks
    nvme_gb_per_s = scenario.nvme_gb_per_s or figures.nvme_gb_per_s.value
    remote_gb_per_s = scenario.remote_gb_per_s or figures.remote_gb_per_s_per_gpu.value * node_gpus
    handoff_gb_per_s = min(_HANDOFF_SHARE * figures.remote_gb_per_s_per_gpu.value, _MOST_HANDOFF_GB_PER_S) * shard.gpus
    hbm_tokens = scenario.hbm_kv_tokens // ranks if scenario.hbm_kv_tokens else rank_kv_tokens(scenario, shard, figures)
    if hbm_tokens < (least_tokens := math.ceil(kv.least_tokens / kv.block_size) * kv.block_size):
        raise CascadeError(f"One sequence of {scenario.model} needs hbm_kv_tokens of {least_tokens * ranks:,} or more.")
    return Deployment(
        weights=shard.model.weights_name(shard.precisions),
        step_times=with_launch_floor(times, overheads, scenario.cudagraph_tokens),
        kv=kv,
        instances_per_node=max(1, node_gpus // shard.tensor_parallel),
        hbm_blocks=hbm_tokens // kv.block_size,
        dram_blocks=blocks(scenario.dram_gb, figures.dram_gb.value),
        nvme_blocks=blocks(scenario.nvme_gb, figures.nvme_gb.value),
        dram_link=link(figures.dram_overhead_s.value, dram_gb_per_s),
        nvme_link=link(figures.nvme_overhead_s.value, nodes * nvme_gb_per_s * kv.copies),
        remote_link=link(figures.remote_overhead_s.value, nodes * remote_gb_per_s * kv.copies),
        assumed=_assumed_figures(scenario, hardware, shard),
        coverage=hardware.coverage,
        model=shard.model,
        overheads=overheads,
        handoff_gb_per_s=(scenario.kv_transfer_gb_per_s or handoff_gb_per_s) / ranks,
    )


def _measured_shard(scenario: Scenario, profile: LayerProfile) -> Shard:
    """Times by layer hold for one deployment only."""
    shard, model = profile.shard, load_model(scenario.model)
    is_same_model = DenseShape.of(replace(model, tied_embeddings=profile.shape.tied_embeddings)) == profile.shape
    for name, value in profile.deployment:
        asked = getattr(scenario, name)
        if not is_same_model if name == "model" else asked not in (None, value):
            raise CascadeError(
                f"{scenario.hardware} was imported with {name} {value}, not {asked}. "
                f"Leave {name} unset, or import tables that were measured with {asked}."
            )
    check_context(scenario, model)
    if not scenario.hbm_kv_tokens and rank_kv_tokens(scenario, shard, profile.figures) < scenario.block_size:
        raise CascadeError(
            f"{scenario.hardware} leaves no room for KV beside {shard.weight_bytes / 1e9:.0f} GB of weights. "
            "Import it with the GPU's memory, as in --figure hbm_gb=96, or set hbm_kv_tokens."
        )
    return shard


def _assumed_figures(scenario: Scenario, hardware: HardwareProfile | LayerProfile, shard: Shard) -> tuple[str, ...]:
    in_use: dict[str, Sourced] = dict(hardware.figures)
    if isinstance(hardware, HardwareProfile):
        if scenario.tensor_parallel > 1:
            in_use["all_reduce"] = all_reduce_of(scenario.tensor_parallel, hardware)
        if scenario.attention_dp > 1 and (exchange := exchange_of(shard, hardware)):
            in_use["all_to_all"] = exchange
    overridden = {name for name, value in scenario if value is not None}
    if scenario.hbm_kv_tokens is not None:
        overridden |= {"hbm_gb", "hbm_usable_fraction", "hbm_reserved_gb"}
    if scenario.gpu_memory_utilization is not None:
        overridden.add("hbm_usable_fraction")
    if scenario.tensor_parallel == 1:
        overridden |= {"all_reduce_gb_per_s", "all_reduce_overhead_s"}
    if not scenario.remote_restores:
        overridden |= {name for name in in_use if name.startswith("remote_")}
    if scenario.nvme_gb == 0:
        overridden |= {"nvme_gb_per_s", "nvme_overhead_s"}
    if scenario.nvme_gb == scenario.dram_gb == 0:
        overridden |= {name for name in in_use if name.startswith(("dram_", "remote_", "gpus_per_node"))}
    return tuple(name for name, figure in in_use.items() if figure.kind == "assumed" and name not in overridden)


def _slow_all_reduce(shard: Shard, hardware: HardwareProfile, times: StepTimes) -> str | None:
    """Over PCIe, more GPUs can make a prefill slower, which looks like a fault unless it is explained."""
    step_s = times.by_tokens_s[_LARGE_STEP_TOKENS] + times.experts_s[_LARGE_STEP_TOKENS]
    if (share := all_reduce_s(shard, hardware, _LARGE_STEP_TOKENS) / step_s) < _MOSTLY:
        return None
    return (
        f"All-reduces take {share:.0%} of a step of {_LARGE_STEP_TOKENS:,} tokens, as they were measured on "
        f"{shard.tensor_parallel} × {hardware.name}. A lower tensor_parallel may prefill faster."
    )


def extrapolation(scenario: Scenario, coverage: Coverage | None, requests: "pl.DataFrame") -> str | None:
    """A warning if the run went far beyond what its profile measured, or None. It is the same under every policy."""
    if coverage is None:
        return None
    served = requests.filter(requests["generated_tokens"] > 0)
    if served.is_empty():
        return None

    def usual_most(tokens: "pl.Series") -> Any:
        return tokens.quantile(1 - _NOTICEABLE_SHARE, "higher")

    prompt = served["input_tokens"]
    reached = {
        "contexts of {:,} tokens": (usual_most(prompt + served["output_tokens"]), coverage.context_tokens),
        "steps of {:,} tokens": (min(usual_most(prompt), scenario.chunk_size), coverage.batch_tokens),
        "batches of {:,} requests": (served["arrival_decodes"].max(), coverage.sequences),
    }
    far = [what.format(most) for what, (value, most) in reached.items() if (value or 0) >= _FAR * most]
    if not far:
        return None
    return (
        f"{scenario.hardware} was measured up to {' and '.join(far)}. This run goes {_FAR} or more times as far, "
        "and its times there are extrapolated."
    )
