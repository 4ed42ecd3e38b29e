"""Tables of closed-loop benchmarks: each row is a deployment, a number of clients, and the mean times measured."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from cascade import catalog, locations
from cascade.backends.experiment import Experiment, assemble, trace_of
from cascade.errors import CascadeError
from cascade.models.sources import load_model
from cascade.profiles.deployment import deploy
from cascade.profiles.importers.measurements import read_measurements
from cascade.profiles.overheads import Overheads
from cascade.scenario import Scenario
from cascade.traces.loading import load_trace

SHIPPED = [locations.DATA / "measured" / f"{name}_closed_loop.csv" for name in ("vllm_llama70b", "moe")]
# Nothing is fitted to these.
SHIPPED_TWO_POOLS = locations.DATA / "measured" / "disaggregated_closed_loop.csv"

# What a plain vLLM server is, whatever else is said of it.
ONE_VLLM = {"instances": 1, "preset": "vllm", "dram_gb": 0, "nvme_gb": 0}
# As in InferenceX's recipes, which the shipped points follow, and in vLLM up to 0.19.
USUAL = {
    **{"kv_dtype": "fp8", "chunk_size": 8192, "cudagraph_tokens": 512, "gpu_memory_utilization": 0.9},
    **{"shortest_percent": 80, "requests_per_client": 10},
}
# As in most of srt-slurm's recipes: large prefill steps without CUDA graphs, and a graph for every decode step.
_USUAL_TWO_POOLS = {"prefill_chunk_size": 16_384, "prefill_cudagraph_tokens": 0, "cudagraph_tokens": 8192}
_RENAMED = {"workers": "instances", "prefill_workers": "prefill_instances", "speculation": "draft_tokens"}
_TUNED_GRAPH_TOKENS = 2048  # in the recipes that set chunk_tokens
_SYNONYMS = {"ttft_mean_ms": "ttft_ms", "tpot_mean_ms": "tpot_ms"}
_LENGTHS = ("input_tokens", "output_tokens")
_MOST_REQUESTS = 1_000_000


def read_points(path: Path) -> pl.DataFrame:
    return read_measurements(
        path,
        texts=("hardware", "model"),
        counts=("tensor_parallel", "concurrency", *_LENGTHS),
        times=("ttft_ms", "tpot_ms"),
        synonyms=_SYNONYMS,
    )


@contextmanager
def blaming(path: Path, point: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except CascadeError as error:
        raise CascadeError(f"{path}, line {point['line']}: {error}") from None


def is_confirmed(point: Mapping[str, Any]) -> bool:
    """Where a table names checkpoints, a row without one matched no recipe, and its layout may be wrong."""
    return point.get("checkpoint") != ""


def experiment_of(scenario: Scenario, overheads: Overheads | None) -> Experiment:
    return assemble(scenario, trace_of(scenario), deploy(scenario, overheads))


def scenario_of(point: Mapping[str, Any], overrides: Mapping[str, Any]) -> Scenario:
    """Any column that is named after a Scenario's field sets it. Lengths are drawn evenly, up to the stated ones."""
    given = usual_for(point) | recorded(point)
    percent, per_client = (_whole(given, name) for name in ("shortest_percent", "requests_per_client"))
    count = point["concurrency"] * per_client
    if percent > 100 or not 0 < count <= _MOST_REQUESTS or 0 in (point[name] for name in _LENGTHS):
        raise CascadeError(
            "Lengths must be at least 1, shortest_percent must be at most 100, "
            f"and a point must have 1 to {_MOST_REQUESTS:,} requests."
        )
    draw = np.random.default_rng(0)
    lengths = {name: draw.integers(max(1, point[name] * percent // 100), point[name] + 1, count) for name in _LENGTHS}
    fields = {name: value for name, value in given.items() if name in Scenario.model_fields and value is not None}
    trace = load_trace(pl.DataFrame({"arrival_s": np.zeros(count), **lengths}))
    most_sequences = min(point["concurrency"], _whole({**fields, **overrides}, "chunk_size"))
    usual = {**ONE_VLLM, "prefix_caching": False, "max_batch_size": most_sequences}
    scenario = Scenario(**{**usual, **fields, **overrides, "trace": trace})
    for prefix, pool in {
        "": scenario,
        **({"prefill_": scenario.prefill_pool} if scenario.prefill_instances else {}),
    }.items():
        name, gpus = f"{prefix}gpus_per_worker", pool.tensor_parallel * pool.attention_dp
        if name in given and not overrides and _whole(given, name) != gpus:
            raise CascadeError(f"{name} must be {prefix}tensor_parallel × {prefix}attention_dp, which is {gpus}.")
    return scenario


def usual_for(point: Mapping[str, Any]) -> dict[str, Any]:
    return USUAL | (_USUAL_TWO_POOLS if recorded(point).get("prefill_instances", "0") != "0" else {})


def recorded(point: Mapping[str, Any]) -> dict[str, Any]:
    """A row's cells that are not blank, with InferenceX's columns under a Scenario's names."""
    # pandas writes the whole numbers of a column that has blanks as 2048.0.
    cells = {
        name: re.sub(r"^(\d+)\.0$", r"\1", cell) if isinstance(cell, str) else cell for name, cell in point.items()
    }
    cells = {name: cell for name, cell in cells.items() if cell != ""}
    if cells.get("speculation") == "none":
        cells["speculation"] = "0"
    cells = {field: cells[name] for name, field in _RENAMED.items() if name in cells} | cells
    if cells.get("checkpoint") in catalog.model_ids():
        if load_model(cells["checkpoint"]) != load_model(cells["model"]):
            raise CascadeError(f"{cells['checkpoint']} is not a checkpoint of {cells['model']}. Correct one of them.")
        cells = {"kv_dtype": None, **cells, "model": cells["checkpoint"]}
    if "chunk_tokens" in cells:
        cells = {"chunk_size": cells["chunk_tokens"], "cudagraph_tokens": _TUNED_GRAPH_TOKENS, **cells}
    if "shortest_fraction" in cells:
        try:
            cells["shortest_percent"] = round(100 * float(cells["shortest_fraction"].replace(",", ".")))
        except (ValueError, OverflowError):
            raise CascadeError(f"shortest_fraction must be a number, not {cells['shortest_fraction']!r:.40}.") from None
    return cells


def _whole(given: Mapping[str, Any], name: str) -> int:
    if not str(given[name]).isdecimal():
        raise CascadeError(f"{name} must be a whole number, not {given[name]!r:.40}.")
    return int(given[name])
