"""Dividing a model among an instance's GPUs, and what room that leaves for KV. If it cannot run, what would."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cascade.errors import CascadeError
from cascade.models.quantization import UNKNOWN
from cascade.models.shape import Memory, Model, Precisions
from cascade.models.sources import load_model
from cascade.profiles.composition import exchange_of, tensor_parallel_widths
from cascade.profiles.hardware import Figures, HardwareProfile
from cascade.profiles.kernels import UNPACKED
from cascade.profiles.shard import Shard, precisions_for
from cascade.scenario import Scenario

NATIVE_WEIGHTS = ("nvfp4", "fp8", "bf16")  # the smallest first
_MOST_RANKS = 64
_BLOCK_ALIGNMENT = 16


class KvLayout(NamedTuple):
    """What an attention rank keeps of a sequence, in bytes over all its GPUs."""

    block_size: int
    bytes_per_token: float  # in the layers that keep every token
    window_tokens: int = 0
    window_bytes_per_token: float = 0.0
    recurrent_bytes: float = 0.0
    copies: int = 1  # in HBM, of what a lower tier keeps once
    draft_tokens: int = 0

    @classmethod
    def of(cls, shard: Shard, block_size: int) -> "KvLayout":
        memory = shard.rank_memory
        if not memory.per_token:  # blocks need a layer that keeps every token, so the windowed ones do
            memory = Memory(memory.per_window_token, 0.0, memory.recurrent)
        if memory.recurrent:
            # vLLM has one size of page, so a layer's block grows until it can hold a layer's state.
            linear, others = (
                sum(group.layers for group in shard.model.groups if (group.attention.kind == "linear") == is_linear)
                for is_linear in (True, False)
            )
            page_tokens = memory.recurrent / linear / (memory.per_token / others)
            block_size = max(block_size, math.ceil(page_tokens / _BLOCK_ALIGNMENT) * _BLOCK_ALIGNMENT)
        return cls(
            block_size, memory.per_token, shard.model.window_tokens, *memory[1:], shard.copies, shard.draft_tokens
        )

    @property
    def state_bytes(self) -> float:
        """What a sequence needs beside its blocks, once its windows are full."""
        return self.window_tokens * self.window_bytes_per_token + self.recurrent_bytes

    def state_blocks(self, tokens: ArrayLike) -> NDArray[np.int64]:
        """The most of that, in blocks of HBM, that a sequence of so many tokens comes to hold."""
        state_bytes = np.minimum(tokens, self.window_tokens) * self.window_bytes_per_token + self.recurrent_bytes
        blocks: NDArray[np.int64] = np.ceil(state_bytes / (self.block_size * self.bytes_per_token or 1)).astype(
            np.int64
        )
        return blocks

    @property
    def draft_blocks(self) -> int:
        """What a running sequence keeps for its drafts: their KV, and for each a recurrent state to fall back to."""
        draft_bytes = self.bytes_per_token + self.window_bytes_per_token + self.recurrent_bytes
        return math.ceil(self.draft_tokens * draft_bytes / (self.block_size * self.bytes_per_token or 1))

    @property
    def least_tokens(self) -> int:
        """The HBM that one sequence of one block needs. Its last step can accept drafts beyond its end."""
        return (
            1 + int(self.state_blocks(self.window_tokens)) + self.draft_blocks
        ) * self.block_size + self.draft_tokens

    @property
    def written_bytes_per_token(self) -> float:
        """A lower tier keeps a state for every block, so that a restore can end at any of them."""
        window = self.window_bytes_per_token * min(1, self.window_tokens / self.block_size)
        return self.bytes_per_token + window + self.recurrent_bytes / self.block_size

    @property
    def stored_bytes_per_token(self) -> float:
        return self.written_bytes_per_token / self.copies


def place(scenario: Scenario, hardware: HardwareProfile) -> Shard:
    model = load_model(scenario.model)
    check_context(scenario, model)
    layout = (scenario.tensor_parallel, scenario.attention_dp, scenario.expert_parallel, scenario.draft_tokens)
    is_balanced = scenario.expert_load == "balanced" if scenario.expert_load else scenario.attention_dp > 1
    served = model.with_draft_layer if scenario.draft_tokens else model
    shard = Shard(served, _precisions(scenario, model, hardware), scenario.kv_dtype, *layout, is_balanced)
    widths = [gpus for gpus in tensor_parallel_widths(hardware) if replace(shard, tensor_parallel=gpus).splits_evenly]
    if shard.tensor_parallel not in widths:
        cause = (
            f"{hardware.name} has no all-reduce times for {shard.tensor_parallel} GPUs"
            if shard.splits_evenly
            else f"The attention heads of {scenario.model} do not divide among {shard.tensor_parallel} GPUs"
        )
        wider = " For more GPUs, raise attention_dp and expert_parallel." if model.has_experts else ""
        raise CascadeError(f"{cause}. Set tensor_parallel to {_either(widths)}.{wider}")
    _check_experts(scenario, shard, hardware)
    if (short_bytes := _short_bytes(scenario, shard, hardware.figures)) > 0:
        usable_gb = _usable_bytes(scenario, hardware.figures) / 1e9
        raise CascadeError(
            f"{scenario.model} in {model.weights_name(shard.precisions)} does not fit on {shard.gpus} × "
            f"{hardware.name}, by {short_bytes / 1e9:,.1f} GB a GPU: its weights take {shard.weight_bytes / 1e9:,.0f} "
            f"GB a GPU, and weights and KV cache together may take {usable_gb:.0f} GB. "
            f"{_what_would_fit(scenario, shard, hardware, widths)}."
        )
    return shard


def check_context(scenario: Scenario, model: Model) -> None:
    if model.longest_tokens and scenario.max_model_len > model.longest_tokens and not scenario.extended_context:
        raise CascadeError(
            f"max_model_len is {scenario.max_model_len:,}, and {scenario.model} reaches {model.longest_tokens:,} "
            "tokens. Lower it; or set extended_context, if you serve the model with a stretched rotary embedding."
        )


def rank_kv_tokens(scenario: Scenario, shard: Shard, figures: Figures) -> int:
    """Windowed layers also hold the tokens of the step under way."""
    layout = KvLayout.of(shard, scenario.block_size)
    free_bytes = (_usable_bytes(scenario, figures) - shard.weight_bytes) * shard.tensor_parallel
    in_step_bytes = min(scenario.chunk_size, scenario.max_model_len) * layout.window_bytes_per_token
    return int((free_bytes - in_step_bytes) / layout.bytes_per_token)


def _usable_bytes(scenario: Scenario, figures: Figures) -> float:
    share = scenario.gpu_memory_utilization or figures.hbm_usable_fraction.value
    return (figures.hbm_gb.value * share - figures.hbm_reserved_gb.value) * 1e9


def _short_bytes(scenario: Scenario, shard: Shard, figures: Figures) -> float:
    layout = KvLayout.of(shard, scenario.block_size)
    short_tokens = layout.least_tokens - rank_kv_tokens(scenario, shard, figures)
    return short_tokens * layout.bytes_per_token / shard.tensor_parallel


def _precisions(scenario: Scenario, model: Model, hardware: HardwareProfile) -> Precisions:
    native = [precision for precision in NATIVE_WEIGHTS if precision in hardware.gemm.latency_us]
    unquantized = "bf16" if scenario.preset == "vllm" else native[0]
    weights = scenario.weights or (model.weights_name(model.precisions) if model.precisions else unquantized)
    precisions = precisions_for(model, weights)
    for precision in precisions:
        if precision.removesuffix("_block") not in (*native, *UNPACKED):
            cause = (
                f"{scenario.model} is quantized with {precision.removeprefix(UNKNOWN)!r:.40}, which has no step times"
                if precision.startswith(UNKNOWN)
                else f"{hardware.name} has no {precision.removesuffix('_block')} kernels"
            )
            raise CascadeError(f"{cause}. Set weights to {_either(native)}; or to {_either(list(UNPACKED))}.")
    return precisions


def _check_experts(scenario: Scenario, shard: Shard, hardware: HardwareProfile) -> None:
    experts = max(group.mlp.experts for group in shard.model.groups)
    if not experts and (shard.expert_parallel, shard.attention_dp) != (1, 1):
        raise CascadeError(
            f"{scenario.model} has no experts, so expert_parallel and attention_dp must be 1. "
            "For more copies of it, raise instances."
        )
    if shard.expert_parallel > max(1, experts):
        raise CascadeError(f"{scenario.model} has {experts} experts. Set expert_parallel to at most that.")
    if shard.attention_dp > 1 and not exchange_of(shard, hardware):
        remedies = [f"Use {_either(list(hardware.gather_scatter))} GPUs an instance"] if hardware.gather_scatter else []
        if hardware.all_to_all and shard.gpus > hardware.figures.gpus_per_node.value:
            remedies.insert(0, f"Set expert_parallel to {shard.gpus}, or lower tensor_parallel or attention_dp")
        raise CascadeError(
            f"An instance has {shard.gpus} GPUs (tensor_parallel {shard.tensor_parallel} × attention_dp "
            f"{shard.attention_dp}), and {hardware.name} has no times for so many to exchange tokens in this layout. "
            f"{next(iter(remedies), 'Set attention_dp to 1')}."
        )


def _what_would_fit(scenario: Scenario, shard: Shard, hardware: HardwareProfile, widths: list[int]) -> str:
    def fits(layout: Shard) -> bool:
        has_times = layout.attention_dp == 1 or exchange_of(layout, hardware)
        return bool(has_times) and _short_bytes(scenario, layout, hardware.figures) <= 0

    wider = [gpus for gpus in widths if gpus >= shard.tensor_parallel and fits(replace(shard, tensor_parallel=gpus))]
    if measured := [gpus for gpus in wider if gpus == 1 or gpus in hardware.all_reduce]:
        return f"Set tensor_parallel to {_either(measured)}"
    experts = max(group.mlp.experts for group in shard.model.groups)
    for gpus in (2**power for power in range(1, _MOST_RANKS.bit_length()) if 2**power <= experts):
        for width in (width for width in widths if width < gpus):
            if fits(replace(shard, tensor_parallel=width, attention_dp=gpus // width, expert_parallel=gpus)):
                return (
                    f"It fits on {gpus} GPUs: set tensor_parallel to {width}, attention_dp to {gpus // width} and "
                    f"expert_parallel to {gpus}"
                )
    if wider:
        return f"Set tensor_parallel to {_either(wider)}"
    is_limited = "gpu_memory_utilization" in scenario.model_fields_set
    return "Choose smaller weights or a larger GPU" + ", or raise gpu_memory_utilization" * is_limited


def _either(choices: list[int] | list[str]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
