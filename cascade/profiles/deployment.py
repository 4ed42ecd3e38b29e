"""A model on a scenario's hardware: what one instance can hold, and how fast it computes and moves KV."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ValidationError

from cascade import catalog, locations, storage
from cascade.errors import CascadeError, unknown_name
from cascade.profiles.hardware import FORMAT_VERSION, Coverage, Figures, HardwareProfile, Sourced
from cascade.profiles.layers import LayerProfile
from cascade.profiles.models import BYTES_PER_VALUE, Shard, load_model
from cascade.profiles.server import ServerProfile, Tier
from cascade.profiles.step_times import SEQUENCE_OVERHEAD_S, StepTimes, compose_step_times
from cascade.scenario import Scenario

if TYPE_CHECKING:  # the live hook imports this module inside vLLM, and has no use for polars
    import polars as pl

Profile = HardwareProfile | LayerProfile | ServerProfile

_KINDS: dict[str, type[Profile]] = {catalog.LAYER_PROFILE: LayerProfile, catalog.SERVER_PROFILE: ServerProfile}

# What a server's profile settles for good.
_MEASURED_IN = ("model", "weights", "kv_dtype")
# Nothing tells a client how large a server's disk is.
_ASSUMED_DISK_GB = 1e6

_FAR = 4  # times the most that was measured
_NOTICEABLE_SHARE = 0.01  # of the requests


class LinkSpeed(NamedTuple):
    overhead_s: float
    seconds_per_byte: float


@dataclass(frozen=True, eq=False)
class Deployment:
    """All that the engine needs to know of the model and the hardware."""

    weights: str
    step_times: StepTimes
    kv_bytes_per_token: float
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


def deploy(scenario: Scenario) -> Deployment:
    """Put the scenario's model on its hardware, or say why it cannot run there."""
    profile = load_profile(scenario.hardware)
    if isinstance(profile, ServerProfile):
        return _as_served(scenario, profile)
    if isinstance(profile, LayerProfile):
        shard = _measured_shard(scenario, profile)
        return _from_kernels(scenario, profile, shard, profile.step_times)
    shard = _fit_shard(scenario, profile)
    return _from_kernels(scenario, profile, shard, compose_step_times(shard, profile))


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
        kv_bytes_per_token=tiers.kv_bytes_per_token if tiers else 0.0,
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
    scenario: Scenario, hardware: HardwareProfile | LayerProfile, shard: Shard, kernel_times: StepTimes
) -> Deployment:
    figures = hardware.figures
    kv_bytes_per_token = shard.kv_bytes_per_token * shard.gpus
    node_gpus = math.ceil(figures.gpus_per_node.value)
    # An instance wider than a node has all its nodes' memory and drives to itself.
    nodes = math.ceil(shard.gpus / node_gpus)

    def blocks(override_gb: float | None, node_gb: float) -> int:
        gb = node_gb if override_gb is None else override_gb
        return int(nodes * gb * 1e9 / kv_bytes_per_token) // scenario.block_size

    def link(overhead_s: float, gb_per_s: float) -> LinkSpeed:
        return LinkSpeed(overhead_s, 1e-9 / gb_per_s)

    dram_gb_per_s = scenario.dram_gb_per_s or figures.dram_gb_per_s_per_gpu.value * shard.gpus
    nvme_gb_per_s = scenario.nvme_gb_per_s or figures.nvme_gb_per_s.value
    remote_gb_per_s = scenario.remote_gb_per_s or figures.remote_gb_per_s_per_gpu.value * node_gpus
    return Deployment(
        weights=shard.weights,
        step_times=kernel_times.plus_per_sequence(SEQUENCE_OVERHEAD_S),
        kv_bytes_per_token=kv_bytes_per_token,
        instances_per_node=max(1, node_gpus // shard.gpus),
        hbm_blocks=(scenario.hbm_kv_tokens or _hbm_kv_tokens(shard, figures)) // scenario.block_size,
        dram_blocks=blocks(scenario.dram_gb, figures.dram_gb.value),
        nvme_blocks=blocks(scenario.nvme_gb, figures.nvme_gb.value),
        dram_link=link(figures.dram_overhead_s.value, dram_gb_per_s),
        nvme_link=link(figures.nvme_overhead_s.value, nodes * nvme_gb_per_s),
        remote_link=link(figures.remote_overhead_s.value, nodes * remote_gb_per_s),
        assumed=_assumed_figures(scenario, hardware),
        coverage=hardware.coverage,
    )


def _measured_shard(scenario: Scenario, profile: LayerProfile) -> Shard:
    """Times by layer hold for one deployment only."""
    shard, measured = profile.shard, profile.deployment
    for name, value in measured:
        asked = getattr(scenario, name)
        if load_model(asked) != shard.model if name == "model" else asked not in (None, value):
            raise CascadeError(
                f"{scenario.hardware} was imported with {name} {value}, not {asked}. "
                f"Leave {name} unset, or import tables that were measured with {asked}."
            )
    if not scenario.hbm_kv_tokens and _hbm_kv_tokens(shard, profile.figures) < scenario.block_size:
        raise CascadeError(
            f"{scenario.hardware} leaves no room for KV beside {shard.weight_bytes / 1e9:.0f} GB of weights. "
            "Import it with the GPU's memory, as in --figure hbm_gb=96, or set hbm_kv_tokens."
        )
    return shard


def _fit_shard(scenario: Scenario, hardware: HardwareProfile) -> Shard:
    """The model's shard, if this GPU can run it."""
    precisions = [precision for precision in BYTES_PER_VALUE if precision in hardware.gemm.latency_us]
    weights = scenario.weights or precisions[0]
    if weights not in precisions:
        raise CascadeError(f"{hardware.name} has no {weights} kernels. Set weights to {_either(precisions)}.")

    shard = Shard(load_model(scenario.model), scenario.tensor_parallel, weights, scenario.kv_dtype)
    widths = [gpus for gpus in (1, *hardware.all_reduce) if replace(shard, gpus=gpus).splits_evenly]
    if shard.gpus not in widths:
        cause = (
            f"{hardware.name} has no all-reduce times for {shard.gpus} GPUs"
            if shard.splits_evenly
            else f"The attention heads of {scenario.model} do not divide among {shard.gpus} GPUs"
        )
        raise CascadeError(f"{cause}. Set tensor_parallel to {_either(widths)}.")

    def fits(gpus: int) -> bool:
        return _hbm_kv_tokens(replace(shard, gpus=gpus), hardware.figures) >= scenario.block_size

    if not fits(shard.gpus):
        wider = list(filter(fits, widths))
        remedy = f"Set tensor_parallel to {_either(wider)}" if wider else "Choose smaller weights or a larger GPU"
        raise CascadeError(
            f"{scenario.model} in {weights} does not fit on {shard.gpus} × {hardware.name}: its weights take "
            f"{shard.weight_bytes / 1e9:.0f} GB a GPU, and weights and KV cache together may take "
            f"{_usable_bytes(hardware.figures) / 1e9:.0f} GB. {remedy}."
        )
    return shard


def _usable_bytes(figures: Figures) -> float:
    return (figures.hbm_gb.value * figures.hbm_usable_fraction.value - figures.hbm_reserved_gb.value) * 1e9


def _hbm_kv_tokens(shard: Shard, figures: Figures) -> int:
    return int((_usable_bytes(figures) - shard.weight_bytes) / shard.kv_bytes_per_token)


def _assumed_figures(scenario: Scenario, hardware: HardwareProfile | LayerProfile) -> tuple[str, ...]:
    in_use: dict[str, Sourced] = dict(hardware.figures)
    if scenario.tensor_parallel > 1 and isinstance(hardware, HardwareProfile):
        in_use["all_reduce"] = hardware.all_reduce[scenario.tensor_parallel]
    overridden = {name for name, value in scenario if value is not None}
    if scenario.hbm_kv_tokens is not None:
        overridden |= {"hbm_gb", "hbm_usable_fraction", "hbm_reserved_gb"}
    if scenario.tensor_parallel == 1:
        overridden |= {"all_reduce_gb_per_s", "all_reduce_overhead_s"}
    if scenario.nvme_gb == 0:
        overridden |= {"nvme_gb_per_s", "nvme_overhead_s"}
    if scenario.nvme_gb == scenario.dram_gb == 0:
        overridden |= {name for name in in_use if name.startswith(("dram_", "remote_", "gpus_per_node"))}
    return tuple(name for name, figure in in_use.items() if figure.kind == "assumed" and name not in overridden)


def _either(choices: list[int] | list[str]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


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
