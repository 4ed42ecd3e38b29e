"""What vLLM spends beyond its kernels' measured times: the only constants that are fitted to end-to-end runs."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from cascade import locations, storage
from cascade.models.shape import Model
from cascade.profiles.step_times import Floats, StepTimes

FIT_FILE = locations.DATA / "fit.json"

# Sampling and bookkeeping for a running sequence in each step, where the GPU waits for them. It is the multiple of
# 5 µs at which the Llama-70B benchmarks' median TPOT error is nearest to zero, without the overheads below.
SEQUENCE_OVERHEAD_S = 30e-6

# About where a matrix product turns from reading its weights to computing.
_RIDGE_TOKENS = 256


class Overheads(NamedTuple):
    request_s: float = 0.0  # before a request reaches the scheduler: HTTP, and passing it between processes
    prompt_token_s: float = 0.0  # and tokenizing
    launch_s: float = 0.0  # the host's time for a kernel that is not in a CUDA graph
    sustained_slowdown: float = 0.0  # of arithmetic, in a whole model at the GPU's power limit against a lone kernel
    sequence_s: float = 0.0  # in place of SEQUENCE_OVERHEAD_S, under asynchronous scheduling


@cache
def shipped_fit() -> dict[str, Any]:
    return storage.read_json_object(FIT_FILE)


def fitted_overheads() -> Overheads:
    return Overheads(**shipped_fit()["overheads"])


def overheads_without(model: Model) -> Overheads:
    """Those that were fitted to every measured model but this one."""
    others = (each["overheads"] for each in shipped_fit()["left_out"] if each["parameters"] == model.parameters)
    return Overheads(**next(others, shipped_fit()["overheads"]))


def with_launch_floor(times: StepTimes, overheads: Overheads, graph_tokens: int) -> StepTimes:
    return replace(times, launch_floor_s=times.launches * overheads.launch_s, graph_tokens=graph_tokens)


def sustained(times: StepTimes, overheads: Overheads) -> StepTimes:
    """Only what is bound by arithmetic slows down: a large batch's products, and prefill attention."""
    factor = 1 + overheads.sustained_slowdown

    def slowed(table_s: Floats) -> Floats:
        slower_s: Floats = table_s + np.maximum(table_s - table_s[_RIDGE_TOKENS], 0) * overheads.sustained_slowdown
        return slower_s

    mixed, window = times.mixed, times.window
    return replace(
        times,
        by_tokens_s=slowed(times.by_tokens_s),
        experts_s=slowed(times.experts_s),
        drafting_s=slowed(times.drafting_s),
        mixed=mixed._replace(
            prefill_token_s=mixed.prefill_token_s * factor, prefill_pair_s=mixed.prefill_pair_s * factor
        ),
        window=window._replace(prefill_pair_s=window.prefill_pair_s * factor),
    )
