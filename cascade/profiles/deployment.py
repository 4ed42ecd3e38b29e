"""A model on a GPU: what one instance can hold, and how fast it computes and moves KV."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from cascade.errors import CascadeError
from cascade.profiles.hardware import Figures, HardwareProfile, Sourced, load_hardware
from cascade.profiles.models import load_model
from cascade.profiles.shard import BYTES_PER_VALUE, Shard
from cascade.profiles.step_times import StepTimes, compose_step_times
from cascade.scenario import Scenario


class LinkSpeed(NamedTuple):
    overhead_s: float
    seconds_per_byte: float


@dataclass(frozen=True, eq=False)
class Deployment:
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


def deploy(scenario: Scenario) -> Deployment:
    hardware = load_hardware(scenario.hardware)
    figures = hardware.figures
    shard = _fit_shard(scenario, hardware)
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
        step_times=compose_step_times(shard, hardware),
        kv_bytes_per_token=kv_bytes_per_token,
        instances_per_node=max(1, node_gpus // shard.gpus),
        hbm_blocks=(scenario.hbm_kv_tokens or _hbm_kv_tokens(shard, figures)) // scenario.block_size,
        dram_blocks=blocks(scenario.dram_gb, figures.dram_gb.value),
        nvme_blocks=blocks(scenario.nvme_gb, figures.nvme_gb.value),
        dram_link=link(figures.dram_overhead_s.value, dram_gb_per_s),
        nvme_link=link(figures.nvme_overhead_s.value, nodes * nvme_gb_per_s),
        remote_link=link(figures.remote_overhead_s.value, nodes * remote_gb_per_s),
        assumed=_assumed_figures(scenario, hardware),
    )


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


def _assumed_figures(scenario: Scenario, hardware: HardwareProfile) -> tuple[str, ...]:
    in_use: dict[str, Sourced] = dict(hardware.figures)
    if scenario.tensor_parallel > 1:
        in_use["all_reduce"] = hardware.all_reduce[scenario.tensor_parallel]
    overridden = {name for name, value in scenario if value is not None}
    if scenario.hbm_kv_tokens is not None:
        overridden |= {"hbm_usable_fraction", "hbm_reserved_gb"}
    if scenario.nvme_gb == 0:
        overridden |= {"nvme_gb_per_s", "nvme_overhead_s"}
    return tuple(name for name, figure in in_use.items() if figure.kind == "assumed" and name not in overridden)


def _either(choices: list[int] | list[str]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
