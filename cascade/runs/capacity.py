"""The highest load, the most concurrent sessions or the smallest cluster that still meets the SLO."""

import math
import re
import statistics
from collections.abc import Iterable
from typing import Any, get_args

import polars as pl

from cascade import catalog
from cascade.backends.experiment import Experiment, assemble
from cascade.charts import tables
from cascade.charts.capacity_table import page_of_capacity
from cascade.errors import CascadeError, unknown_name
from cascade.profiles.deployment import deploy
from cascade.result import ANSWERS, CAVEATS, CapacityRecord, Find, Thresholds
from cascade.runs.capacity_problems import doubts, why_none
from cascade.runs.execution import warn_of_caveats
from cascade.runs.jobs import Job
from cascade.runs.keys import Keys
from cascade.runs.rules import FAIR, Rule
from cascade.runs.search import Trial, Trials, attainments, bracket, search
from cascade.runs.sweep import with_targets_of
from cascade.scenario import Scenario
from cascade.traces.trace import Trace
from cascade.workload import depends_on_seed

_FIRST_CLIENTS_AN_INSTANCE = 8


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
    attainment: float = FAIR.attainment,
    bin_attainment: float = FAIR.bin_attainment,
    seeds: int = 3,
    gpu_hour_price: float | None = None,
    scheduler: Any = None,
    progress: bool = True,
) -> Capacity:
    """Find, for each policy, the highest load or concurrency that the cluster serves, or the fewest instances.

    Every run of the search has the same SLO targets. Runs are cached on disk, as those of `sweep` are.

    Args:
        scenario: The workload and the cluster. The search starts from its load, instances or concurrency.
        policies: The names of the policies. The default is the paper's four.
        find: `load`, `instances` or `concurrency`. The last counts sessions if the scenario's `arrivals` says so.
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
    trace = _loaded(scenario)
    start, field, highest = _start(scenario, trace, find)
    draws = seeds if depends_on_seed(start) or (start.qps and not trace.has_arrivals) else 1
    seed_range = range(scenario.seed, scenario.seed + draws)
    by_seed = with_targets_of(start, (start.replace(seed=seed) for seed in seed_range))
    starts = {(name, drawn.seed): drawn.replace(policy=name) for name in names for drawn in by_seed}
    rule = Rule("fair", *thresholds)
    searches = search(starts, find, rule, field=field, highest=highest, scheduler=scheduler, progress=progress)

    by_policy = [[searches[name, seed] for seed in seed_range] for name in names]
    deciding = [_deciding_run(each, find) for each in by_policy]
    rows = [_row(find, each, run, gpu_hour_price) for each, run in zip(by_policy, deciding, strict=True)]
    runs = [
        {
            **{"policy": name, "seed": seed, find: value, **attainments(trial.summary)},
            **{"lost_rate": trial.summary["lost_rate"], "passes": not trial.shortfall},
        }
        for (name, seed), trials in searches.items()
        for value, trial in sorted(trials.items())
    ]
    caveats = _distinct_caveats(deciding)
    warn_of_caveats(caveats)
    provenance = {**deciding[0].provenance, **{key: deciding[0].summary[key] for key in ("trace", "stand_in")}}
    provenance |= {key: message for caveat in reversed(caveats) for key, message in caveat.items()}
    if field == "qps":
        provenance["load_is_qps"] = True
    table = pl.DataFrame(rows, infer_schema_length=None).cast({"limited_by": pl.String, "problem": pl.String})
    return Capacity(scenario, find, thresholds, table, pl.DataFrame(runs), provenance)


def _check(
    scenario: Scenario, names: list[str], find: str, thresholds: Thresholds, seeds: int, price: float | None
) -> None:
    if not names:
        raise CascadeError("Name at least one policy to find the capacity of.")
    if find not in get_args(Find):
        raise unknown_name("thing to find", find, get_args(Find))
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
            "Leave concurrency unset, or search for the highest concurrency or the fewest instances instead."
        )


def _loaded(scenario: Scenario) -> Trace:
    """As the search's runs will load it, so that a file is read once."""
    return Job("", scenario, Keys().trace_checksum(scenario)).load_trace()


def _experiment(scenario: Scenario) -> Experiment:
    return assemble(scenario, _loaded(scenario), deploy(scenario))


def _start(scenario: Scenario, trace: Trace, find: Find) -> tuple[Scenario, str, float]:
    """The first scenario to try, the field to vary, and its highest value that makes sense."""
    if find == "load" and not trace.has_arrivals:  # there is no rate to multiply, so load 1 is a request a second
        return scenario.replace(qps=scenario.qps or scenario.load or 1.0), "qps", math.inf
    if find != "concurrency":
        return scenario, find, math.inf
    clients, most = scenario.concurrency or _FIRST_CLIENTS_AN_INSTANCE * scenario.instances, math.inf
    if not scenario.run_s:
        alone = _experiment(scenario.replace(concurrency=1))
        most = len(alone.sessions.start_s if alone.sessions else alone.trace)
    return scenario.replace(concurrency=min(clients, most)), find, most


def _deciding_run(by_seed: list[Trials], find: Find) -> Trial:
    """The answer of the seed that did worst; or, if some seed has no answer, its easiest run."""
    answers = []
    for trials in by_seed:
        passed, failed = bracket(trials, find)
        if passed is None:
            assert failed is not None
            return trials[failed]
        answers.append((-passed if find == "instances" else passed, trials[passed]))
    return min(answers, key=lambda answer: answer[0])[1]


def _distinct_caveats(runs: list[Trial]) -> list[dict[str, str]]:
    """The policies' warnings, less those that differ from an earlier one only in their figures."""
    found: dict[str, dict[str, str]] = {}
    for run in runs:
        for key in filter(run.provenance.__contains__, CAVEATS):
            found.setdefault(re.sub(r"\b\d[\d,.]*", "", run.provenance[key]), {key: run.provenance[key]})
    return list(found.values())


def _row(find: Find, by_seed: list[Trials], deciding: Trial, price: float | None) -> dict[str, Any]:
    name, scenario = ANSWERS[find], deciding.scenario
    figures = (name, f"{name}_min", f"{name}_max", "qps", "gpus", "gpu_hours", "cost", "cost_per_million_tokens")
    row: dict[str, Any] = {"policy": scenario.policy, **dict.fromkeys((*figures, "lost_rate", "limited_by", "problem"))}
    row |= {"seeds": len(by_seed), "trace": deciding.summary["trace"], "stand_in": deciding.summary["stand_in"]}
    if deciding.shortfall:
        return {**row, "problem": why_none(deciding, find)}

    brackets = [bracket(trials, find) for trials in by_seed]
    found = [passed for passed, _ in brackets if passed is not None]
    limits = [trials[failed] if failed else None for trials, (_, failed) in zip(by_seed, brackets, strict=True)]
    # A count must do for every seed, and so the worst stands for them.
    row[name] = statistics.fmean(found) if find == "load" else getattr(scenario, find)
    if len(found) > 1:
        row |= {f"{name}_min": min(found), f"{name}_max": max(found)}
    answers = [trials[value] for trials, value in zip(by_seed, found, strict=True)]
    summaries = [answer.summary for answer in ([deciding] if find == "concurrency" else answers)]
    row["qps"] = statistics.fmean(summary["requests"] / summary["window_s"] for summary in summaries)
    row["lost_rate"] = statistics.fmean(summary["lost_rate"] for summary in summaries)
    row["gpus"] = deciding.summary["gpus"]
    hours = statistics.fmean(summary["window_s"] for summary in summaries) / 3600
    row["gpu_hours"] = row["gpus"] * hours
    if price is not None:
        good_tokens = statistics.fmean(summary["goodput_tokens_per_s"] * summary["window_s"] for summary in summaries)
        row |= {
            "cost": price * row["gpu_hours"],
            "cost_per_million_tokens": price * row["gpu_hours"] / good_tokens * 1e6,
        }
    row["limited_by"] = statistics.mode(trial.shortfall for trial in limits if trial) if any(limits) else None
    experiment = None if scenario.run_s else _experiment(scenario)
    row["problem"] = " ".join(doubts(experiment, deciding, find, limits)) or None
    return row
