"""The search for the highest load, or the smallest cluster, that still meets the SLO."""

import math
import statistics
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import polars as pl

from cascade import catalog
from cascade.charts import tables
from cascade.charts.capacity_table import page_of_capacity
from cascade.errors import CascadeError, unknown_name
from cascade.result import LENGTH_BINS, CapacityRecord, Find, Thresholds
from cascade.runs.batch import run_batch
from cascade.runs.execution import warn_of_caveats
from cascade.runs.sweep import with_targets_of
from cascade.scenario import Scenario, depends_on_seed

Key = TypeVar("Key", bound=Hashable)

_LOAD_PRECISION = 1.02
_LOADS = (1 / 1024, 4096)
_MOST_INSTANCES = 1024
# Neither a lighter load nor more instances help a request that fails even alone.
_INCURABLE = ("infeasible", "rejected")
_NOTHING_TO_GAIN = 0.001
_WIDE_SPAN = 1.9  # of what was tried, before giving up


class Trial(NamedTuple):
    summary: dict[str, Any]
    provenance: dict[str, Any]
    shortfall: str | None  # the threshold that it missed


Trials = dict[float, Trial]  # by load, or by instances

FAIR = Thresholds(overall=0.9, by_length=0.8)


def search(
    starts: Mapping[Key, Scenario],
    find: Find = "load",
    thresholds: Thresholds = FAIR,
    *,
    stride: float = 2,
    upwards_only: bool = False,
    scheduler: Any = None,
    progress: bool = True,
) -> dict[Key, Trials]:
    """From each scenario's own load or size. A start that is known to be near can take a small first `stride`.

    With `upwards_only`, a search whose start fails ends there.
    """
    searches: dict[Key, Trials] = {key: {} for key in starts}
    # The searches advance together, to keep the cores busy.
    trying = {key: getattr(start, find) or 1.0 for key, start in starts.items()}
    while trying:
        batch = [starts[key].replace(**{find: value}) for key, value in trying.items()]
        outcomes = run_batch(batch, scheduler=scheduler, progress=progress)
        for (key, value), outcome in zip(trying.items(), outcomes, strict=True):
            if "error" in outcome:
                raise CascadeError(outcome["error"])
            summary = outcome["summary"]
            searches[key][value] = Trial(summary, outcome["provenance"], _shortfall(summary, thresholds))
        going_on = (key for key in trying if not upwards_only or bracket(searches[key], find)[0])
        trying = {key: guess for key in going_on if (guess := _next_guess(searches[key], find, thresholds, stride))}
    return searches


def attainments(summary: dict[str, Any]) -> dict[str, Any]:
    rates = zip(summary["violation_rate_by_length"], LENGTH_BINS, strict=True)
    rate, name = max((rate, name) for rate, name in rates if rate is not None)
    return {"attainment": 1 - summary["violation_rate"], "worst_bin_attainment": 1 - rate, "worst_bin": name}


def _shortfall(summary: dict[str, Any], thresholds: Thresholds) -> str | None:
    attained, rounding = attainments(summary), 1e-12
    if attained["attainment"] < thresholds.overall - rounding:
        return "all requests"
    return (
        f"lengths {attained['worst_bin']}"
        if attained["worst_bin_attainment"] < thresholds.by_length - rounding
        else None
    )


def bracket(trials: Trials, find: Find) -> tuple[float | None, float | None]:
    """The most demanding value that passed, and the least demanding one beyond it that failed."""
    by_demand = sorted(trials, reverse=find == "instances")
    passed = [at for at, value in enumerate(by_demand) if not trials[value].shortfall]
    beyond = passed[-1] + 1 if passed else 0
    return by_demand[passed[-1]] if passed else None, by_demand[beyond] if beyond < len(by_demand) else None


def _next_guess(trials: Trials, find: Find, thresholds: Thresholds, stride: float) -> float | None:
    """Go in growing strides until one run passes and another fails, and then bisect. None when done."""
    passed, failed = bracket(trials, find)
    by_load, factor = find == "load", min(2, stride ** len(trials))
    if passed is None:
        failed = min(trials) if by_load else max(trials)
        if max(trials) / min(trials) > _WIDE_SPAN and _is_hopeless(trials[failed].summary, thresholds):
            return None
        guess = _rounded(failed / factor) if by_load else failed * 2
    elif failed is None:
        guess = _rounded(passed * factor) if by_load else passed // 2
    elif by_load and failed / passed <= _LOAD_PRECISION:
        return None
    else:
        guess = _rounded(math.sqrt(passed * failed)) if by_load else (passed + failed) // 2
    low, high = _LOADS if by_load else (1, _MOST_INSTANCES)
    guess = min(max(guess, low), high)
    return None if guess in trials else guess


def _rounded(load: float) -> float:
    return float(f"{load:.4g}")


def _is_hopeless(summary: dict[str, Any], thresholds: Thresholds) -> bool:
    """A lighter load can still cure an infeasible request by keeping its prefix cached, so wait until it is light."""
    incurable = (sum(summary["violations_by_cause"][cause] for cause in _INCURABLE) - summary["shed"]) / summary[
        "requests"
    ]
    curable = summary["violation_rate"] - incurable
    return bool(incurable and curable < _NOTHING_TO_GAIN) or (
        incurable > 1 - thresholds.overall and curable < incurable / 10
    )


_WHY = {
    "infeasible": "would be late even alone on an instance; loosen the TTFT target, or raise tensor_parallel",
    "rejected": "are shed, or do not fit in HBM or in max_model_len",
    "tpot": "miss their TPOT target; loosen it, or lower chunk_size",
}


class Capacity(CapacityRecord):
    """What `capacity` found. It prints as a table, and `cascade.charts.attainment` draws it.

    Attributes:
        table: A Polars table with one row for each policy.
        runs: A Polars table of every run that the search made.
    """

    def __repr__(self) -> str:
        return tables.as_text(page_of_capacity(self))

    def _repr_html_(self) -> str:
        return tables.as_html(page_of_capacity(self))


def capacity(
    scenario: Scenario,
    policies: Iterable[str] = catalog.PAPER_POLICIES,
    *,
    find: Find = "load",
    attainment: float = FAIR.overall,
    bin_attainment: float = FAIR.by_length,
    seeds: int = 3,
    gpu_hour_price: float | None = None,
    scheduler: Any = None,
    progress: bool = True,
) -> Capacity:
    """Find, for each policy, the highest load that the cluster can serve, or the fewest instances for its load.

    Every run of the search has the same SLO targets. Runs are cached on disk, as those of `sweep` are.

    Args:
        scenario: The workload and the cluster. The search starts from its load, or from its number of instances.
        policies: The names of the policies. The default is the paper's four.
        find: Either `load` or `instances`.
        attainment: The share of all requests that must meet their SLO for a run to pass.
        bin_attainment: The share that must meet it in every bin of input length.
        seeds: How many seeds to search, if the trace is synthetic or sampled.
        gpu_hour_price: The price of one GPU for an hour, which adds costs to the table.
        scheduler: A Dask scheduler's address, or a `distributed.Client`. By default the runs use local threads.
        progress: Whether to show progress bars on standard error.
    """
    names = list(dict.fromkeys([policies] if isinstance(policies, str) else policies))
    thresholds = Thresholds(attainment, bin_attainment)
    _check(scenario, names, find, thresholds, seeds, gpu_hour_price)
    draws = seeds if depends_on_seed(scenario) else 1
    seed_range = range(scenario.seed, scenario.seed + draws)
    by_seed = with_targets_of(scenario, (scenario.replace(seed=seed) for seed in seed_range))
    starts = {(name, drawn.seed): drawn.replace(policy=name) for name in names for drawn in by_seed}
    searches = search(starts, find, thresholds, scheduler=scheduler, progress=progress)
    tried = [trial for trials in searches.values() for trial in trials.values()]
    warn_of_caveats(trial.provenance for trial in tried)

    rows = [
        _row(scenario, find, [trials for (policy, _), trials in searches.items() if policy == name], gpu_hour_price)
        for name in names
    ]
    runs = [
        {"policy": name, "seed": seed, find: value, **attainments(trial.summary), "passes": not trial.shortfall}
        for (name, seed), trials in searches.items()
        for value, trial in sorted(trials.items())
    ]
    provenance = {**tried[-1].provenance, **{key: tried[-1].summary[key] for key in ("trace", "stand_in")}}
    table = pl.DataFrame(rows, infer_schema_length=None).cast({"limited_by": pl.String, "problem": pl.String})
    return Capacity(scenario, find, thresholds, table, pl.DataFrame(runs), provenance)


def _check(
    scenario: Scenario, names: list[str], find: str, thresholds: Thresholds, seeds: int, price: float | None
) -> None:
    if not names:
        raise CascadeError("Name at least one policy to find the capacity of.")
    if find not in ("load", "instances"):
        raise unknown_name("thing to find", find, ("load", "instances"))
    if not (0 < thresholds.overall <= 1 and 0 <= thresholds.by_length <= 1):
        raise CascadeError(
            "attainment and bin_attainment must be fractions, such as 0.9, "
            f"not {thresholds.overall:g} and {thresholds.by_length:g}."
        )
    if not isinstance(seeds, int) or seeds < 1:
        raise CascadeError(f"seeds is how many seeds to search. It must be at least 1, not {seeds!r}.")
    if price is not None and not 0 <= price < math.inf:
        raise CascadeError(f"The price of a GPU-hour must be zero or more, not {price}.")
    if find == "load" and scenario.concurrency:
        raise CascadeError(
            "Closed-loop clients set their own pace, so there is no load to raise. "
            "Leave concurrency unset, or search for the fewest instances instead."
        )


def _row(scenario: Scenario, find: Find, by_seed: list[Trials], price: float | None) -> dict[str, Any]:
    brackets = [bracket(trials, find) for trials in by_seed]
    found = [passed for passed, _ in brackets if passed is not None]
    limits = [trials[failed] for trials, (_, failed) in zip(by_seed, brackets, strict=True) if failed is not None]
    some = next(iter(by_seed[0].values())).summary
    name = "fair_capacity_load" if find == "load" else "fewest_instances"
    figures = (name, f"{name}_min", f"{name}_max", "qps", "gpus", "gpu_hours", "cost", "cost_per_million_tokens")
    row: dict[str, Any] = {"policy": some["policy"], **dict.fromkeys((*figures, "limited_by", "problem"))}
    row |= {"seeds": len(by_seed), "trace": some["trace"], "stand_in": some["stand_in"]}
    for trials, (passed, failed) in zip(by_seed, brackets, strict=True):
        if passed is None and failed is not None:
            return {**row, "problem": _why_none(trials[failed], find, failed)}

    # A cluster must do for every seed, and so the largest stands for them.
    row[name] = statistics.fmean(found) if find == "load" else int(max(found))
    if len(found) > 1:
        row |= {f"{name}_min": min(found), f"{name}_max": max(found)}
    summaries = [trials[value].summary for trials, value in zip(by_seed, found, strict=True)]
    row["qps"] = statistics.fmean(summary["requests"] / summary["window_s"] for summary in summaries)
    row["gpus"] = (scenario.instances if find == "load" else row[name]) * scenario.tensor_parallel
    hours = statistics.fmean(summary["window_s"] for summary in summaries) / 3600
    row["gpu_hours"] = row["gpus"] * hours
    if price is not None:
        good_tokens = statistics.fmean(summary["goodput_tokens_per_s"] * summary["window_s"] for summary in summaries)
        row |= {
            "cost": price * row["gpu_hours"],
            "cost_per_million_tokens": price * row["gpu_hours"] / good_tokens * 1e6,
        }
    row["limited_by"] = statistics.mode(trial.shortfall for trial in limits) if limits else None
    if find == "load" and len(limits) < len(by_seed):
        row["problem"] = "The trace is too short to overload this cluster: it passes at the highest load that is tried."
    return row


def _why_none(easiest: Trial, find: Find, value: float) -> str:
    summary, attained = easiest.summary, attainments(easiest.summary)
    cause, count = max(summary["violations_by_cause"].items(), key=lambda item: item[1])
    return (
        f"No {'load' if find == 'load' else 'size'} meets the SLO. "
        f"{f'At load {value:.3g}' if find == 'load' else f'With {value:,} instances'}, {attained['attainment']:.1%} of "
        f"requests meet it, and {attained['worst_bin_attainment']:.1%} of lengths {attained['worst_bin']}: "
        f"{count:,} requests {_WHY.get(cause, f'are late, with the cause {cause}')}."
    )
