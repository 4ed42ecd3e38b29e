"""The highest load, the most concurrent sessions or the smallest cluster that still meets the SLO."""

import math
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, get_args

import numpy as np
import polars as pl

from cascade import catalog
from cascade.backends.experiment import Experiment, assemble
from cascade.charts import tables
from cascade.charts.capacity_table import page_of_capacity
from cascade.charts.labels import with_held_origins
from cascade.errors import CascadeError, unknown_name, warn_at_users_line, without_own_frames
from cascade.profiles.deployment import deploy
from cascade.result import ANSWERS, CAVEATS, LATENCIES, CapacityRecord, Find, RuleName, Thresholds
from cascade.runs.capacity_problems import doubts, fails_service_rule, too_small_to_decide, why_none
from cascade.runs.execution import warn_of_caveats
from cascade.runs.intervals import interval
from cascade.runs.jobs import loaded_trace
from cascade.runs.least_work import capacity_bound
from cascade.runs.rules import FAIR, SERVICE, Rule, worst_groups
from cascade.runs.search import NEAR, PRECISION, Question, Trials, attainments, bracket, edge
from cascade.runs.sweep import is_changed_by_seed, with_targets_of
from cascade.runs.trials import Steps, Trial, carried_out, side_by_side
from cascade.runs.tuning import TUNED_FIELDS, held_fields, settings_of, tuned_edge
from cascade.scenario import Scenario
from cascade.traces.trace import conversations
from cascade.workload import selected

_FIRST_CLIENTS_AN_INSTANCE = 8
_FEWEST_TO_RESAMPLE = 20  # sessions
_ENDS = ("", "_min", "_max", "_low", "_high")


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


@without_own_frames
def capacity(
    scenario: Scenario,
    policies: Iterable[str] = catalog.PAPER_POLICIES,
    *,
    find: Find = "load",
    rule: RuleName = "fair",
    tune: bool = False,
    oracle: bool = False,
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
        rule: `service` protects every class, and limits lost requests to 1%. Use it to size a cluster. `fair` does
            neither, and warns if its answer fails the service rule.
        tune: Whether each policy gets its best chunk size, batch size and router. Those that you set are held.
        oracle: Whether to search again with an eviction that knows the future. It is a yardstick, and no policy.
        attainment: The share that must meet their SLO: of each class, or under the fair rule of all requests.
        bin_attainment: The share that must meet it in every bin of input length.
        seeds: How many searches make the interval. On a recorded trace, all but the first are on resamples of it.
        gpu_hour_price: The price of one GPU for an hour, which adds costs to the table.
        scheduler: A Dask scheduler's address, or a `distributed.Client`. By default the runs use local threads.
        progress: Whether to show progress bars on standard error.
    """
    names = list(dict.fromkeys([policies] if isinstance(policies, str) else policies))
    thresholds = Thresholds(attainment, bin_attainment)
    _check(scenario, names, find, thresholds, seeds, gpu_hour_price)
    if rule not in get_args(RuleName):
        raise unknown_name("rule", rule, get_args(RuleName))
    start, question = _start(scenario, find, Rule(rule, *thresholds))
    draws, held = _draws(start, seeds), [name for name in TUNED_FIELDS if name in held_fields(scenario)]
    searches = {name: _search(start.replace(policy=name), draws, question, held if tune else None) for name in names}
    found = carried_out(side_by_side(searches), scheduler=scheduler, progress=progress)

    are_resamples = draws[-1]["resample"] and not start.resample
    counted = {name: each[:1] if are_resamples else each for name, each in found.items()}
    deciding = [_deciding_run(each, find) for each in counted.values()]
    answered = {name: _answers(each, find) for name, each in counted.items()}
    foreseen = carried_out(_with_oracle(answered if oracle else {}, question), scheduler=scheduler, progress=progress)
    rows = [
        _row(question, each, run, gpu_hour_price, are_resamples)
        | {"settings": settings_of(run.scenario) if tune else None}
        | _against_first(each, found[names[0]], find, are_resamples=are_resamples)
        | _against_bound(answered[name], question)
        | ({"with_oracle_eviction": foreseen[name]} if oracle else {})
        for (name, each), run in zip(found.items(), deciding, strict=True)
    ]
    runs = [
        {
            **{"policy": name, "seed": trial.scenario.seed, find: value, **attainments(trial.summary)},
            "worst_class_attainment": worst_groups(trial.summary, SERVICE)[0].attainment,
            **{key: trial.summary[key] for key in ("lost_rate", *LATENCIES)},
            **{"passes": not trial.shortfall, "resample": trial.scenario.resample},
        }
        for name, by_seed in found.items()
        for trials in by_seed
        for value, trial in sorted(trials.items())
    ]
    caveats = _distinct_caveats(deciding)
    warn_of_caveats(caveats)
    provenance = {**deciding[0].provenance, **{key: deciding[0].summary[key] for key in ("trace", "stand_in")}}
    provenance = with_held_origins(provenance, scenario)
    played = {key: deciding[0].summary.get(key) for key in ("requests", "sessions", "window_s", "arrival_window_s")}
    provenance["played"] = played | {"load": deciding[0].scenario.load}
    provenance |= {key: message for caveat in reversed(caveats) for key, message in caveat.items()}
    remarks = {"load_is_qps": question.is_by_qps, "resampled": are_resamples, "held": held * tune}
    remarks["too_few_to_resample"] = len(draws) < seeds and _FEWEST_TO_RESAMPLE
    remarks["fails_service_rule"] = rule == "fair" and fails_service_rule(deciding)
    provenance |= {key: remark for key, remark in remarks.items() if remark}
    if "fails_service_rule" in provenance:
        warn_at_users_line(provenance["fails_service_rule"])
    table = pl.DataFrame(rows, infer_schema_length=None).cast({"limited_by": pl.String, "problem": pl.String})
    return Capacity(scenario, find, thresholds, table, pl.DataFrame(runs, infer_schema_length=None), provenance, rule)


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


def _experiment(scenario: Scenario) -> Experiment:
    return assemble(scenario, loaded_trace(scenario), deploy(scenario))


def _start(scenario: Scenario, find: Find, rule: Rule) -> tuple[Scenario, Question]:
    if find == "load" and not loaded_trace(scenario).has_arrivals:  # so load 1 is a request a second
        return scenario.replace(qps=scenario.qps or scenario.load or 1.0), Question(find, rule, is_by_qps=True)
    if find != "concurrency":
        return scenario, Question(find, rule)
    clients, most = scenario.concurrency or _FIRST_CLIENTS_AN_INSTANCE * scenario.instances, math.inf
    if not scenario.run_s:
        alone = _experiment(scenario.replace(concurrency=1))
        most = len(alone.sessions.start_s if alone.sessions else alone.trace)
    return scenario.replace(concurrency=min(clients, most)), Question(find, rule, highest=most)


def _draws(start: Scenario, seeds: int) -> list[dict[str, Any]]:
    """The fields that tell one search from the next."""
    trace, is_drawn = loaded_trace(start), is_changed_by_seed(start)
    if not is_drawn and len(np.unique(conversations(selected(start, trace)))) < _FEWEST_TO_RESAMPLE:
        seeds = 1
    return [
        {"seed": start.seed + later, "resample": start.resample or bool(later and not is_drawn)}
        for later in range(seeds)
    ]


def _search(
    start: Scenario, draws: list[dict[str, Any]], question: Question, held: Sequence[str] | None
) -> Steps[list[Trials]]:
    """Unless `held` is None, the first draw is tuned, and the others keep its settings."""
    if held is None and not draws[-1]["resample"]:
        drawn = with_targets_of(start, (start.replace(**draw) for draw in draws))
        return list((yield from side_by_side({at: edge(one, question) for at, one in enumerate(drawn)})).values())
    first = yield from (edge(start, question) if held is None else tuned_edge(start, question, held))
    answer = _deciding_run([first], question.find)
    drawn = [] if answer.shortfall else with_targets_of(start, (answer.scenario.replace(**draw) for draw in draws[1:]))
    others = yield from side_by_side({at: _near(one, question) for at, one in enumerate(drawn)})
    return [first, *filter(None, others.values())]


def _near(start: Scenario, question: Question) -> Steps[Trials]:
    """Empty for a resample that cannot be played, such as one that ends within the warm-up."""
    try:
        return (yield from edge(start, question, NEAR))
    except CascadeError:
        if start.resample:
            return {}
        raise


def _answers(by_seed: list[Trials], find: Find) -> list[Scenario]:
    """Each seed's, or none if one has none."""
    passed = [(trials, bracket(trials, find)[0]) for trials in by_seed]
    return [trials[value].scenario for trials, value in passed if value] if all(value for _, value in passed) else []


def _over_seeds(values: Sequence[float | None], find: Find) -> float | None:
    """A load is a mean. A count must do for every seed, and so the worst stands for them."""
    if not (known := [value for value in values if value]) or len(known) < len(values):
        return None
    return {"load": statistics.fmean(known), "concurrency": int(min(known)), "instances": math.ceil(max(known))}[find]


def _against_first(
    by_seed: list[Trials], first: list[Trials], find: Find, *, are_resamples: bool
) -> dict[str, float | None]:
    """Paired by seed, which takes out the luck that both policies share."""

    def answers(searches: list[Trials]) -> dict[int, float | None]:
        return {next(iter(trials.values())).scenario.seed: bracket(trials, find)[0] for trials in searches}

    own, others = answers(by_seed), answers(first)
    ratios = [value / other for seed, value in own.items() if value and (other := others.get(seed))]
    ends: tuple[float | None, ...] = (None, None, None)
    if by_seed is not first and len(ratios) == len(own) == len(others):
        precision = 1 if find == "instances" else PRECISION
        around = interval(ratios, are_resamples=are_resamples, precision=precision) if ratios[1:] else ends[1:]
        ends = (ratios[0] if are_resamples else statistics.fmean(ratios), *around)
    return dict(zip(("ratio_to_first", "ratio_to_first_low", "ratio_to_first_high"), ends, strict=True))


def _against_bound(answers: list[Scenario], question: Question) -> dict[str, float | None]:
    find = question.find
    own = _over_seeds([getattr(answer, question.field) for answer in answers], find)
    bound = _over_seeds([capacity_bound(answer, find, question.rule) for answer in answers], find)
    return {
        "bound": bound,
        "bound_share": (bound / own if find == "instances" else own / bound) if own and bound else None,
    }


def _with_oracle(answered: dict[str, list[Scenario]], question: Question) -> Steps[dict[str, float | None]]:
    def search(answers: list[Scenario]) -> Steps[float | None]:
        starts = (answer.replace(oracle_eviction=True) for answer in answers)
        found = yield from side_by_side({at: edge(start, question, NEAR) for at, start in enumerate(starts)})
        return _over_seeds([bracket(trials, question.find)[0] for trials in found.values()], question.find)

    return side_by_side({name: search(answers) for name, answers in answered.items()})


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


def _row(
    question: Question, by_seed: list[Trials], deciding: Trial, price: float | None, are_resamples: bool
) -> dict[str, Any]:
    find, rule, name, scenario = question.find, question.rule, ANSWERS[question.find], deciding.scenario
    figures = (*(name + end for end in _ENDS), "qps", "gpus", "gpu_hours", "cost", "cost_per_million_tokens")
    row: dict[str, Any] = {"policy": scenario.policy, **dict.fromkeys((*figures, *LATENCIES, "lost_rate"))}
    row |= {"limited_by": None, "problem": None, "rule": rule.name, "seeds": len(by_seed)}
    row |= {key: deciding.summary[key] for key in ("trace", "stand_in")}
    if deciding.shortfall:
        row["problem"] = why_none(deciding, find, rule)
    else:
        row |= _answer(find, by_seed[:1] if are_resamples else by_seed, deciding, price)
        row["problem"] = " ".join(filter(None, [row["problem"], too_small_to_decide(deciding.summary, rule)])) or None
        found = [passed for trials in by_seed if (passed := bracket(trials, find)[0])]
        if len(found) < len(by_seed):
            failures = (
                f"{len(by_seed) - len(found)} of {len(by_seed) - 1} resamples of the trace have no answer at all."
            )
            row["problem"] = " ".join(filter(None, [row["problem"], failures, "This one passes only narrowly."]))
        elif len(found) > 1:
            precision = 1 if find == "instances" else PRECISION
            ends = (min(found), max(found), *interval(found, are_resamples=are_resamples, precision=precision))
            row |= {name + end: value for end, value in zip(_ENDS[1:], ends, strict=True)}
    if find == "load":
        row |= {f"fair_{name}{end}": row[name + end] if rule.name == "fair" else None for end in _ENDS[:3]}
    return row


def _answer(find: Find, by_seed: list[Trials], deciding: Trial, price: float | None) -> dict[str, Any]:
    scenario, brackets = deciding.scenario, [bracket(trials, find) for trials in by_seed]
    found = [passed for passed, _ in brackets if passed is not None]
    limits = [trials[failed] if failed else None for trials, (_, failed) in zip(by_seed, brackets, strict=True)]
    row: dict[str, Any] = {ANSWERS[find]: _over_seeds(found, find)}
    answers = [trials[value] for trials, value in zip(by_seed, found, strict=True)]
    summaries = [answer.summary for answer in ([deciding] if find == "concurrency" else answers)]
    row["qps"] = statistics.fmean(summary["requests"] / summary["arrival_window_s"] for summary in summaries)
    for key in (*LATENCIES, "lost_rate"):
        known = [summary[key] for summary in summaries if summary[key] is not None]
        row[key] = statistics.fmean(known) if known else None
    row["gpus"] = deciding.summary["gpus"]
    row["gpu_hours"] = row["gpus"] * statistics.fmean(summary["window_s"] for summary in summaries) / 3600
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
