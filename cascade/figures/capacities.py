"""Service capacities for the studies, with every policy tuned."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import polars as pl

from cascade.figures.operating_point import clusters
from cascade.figures.runs import GOODPUT_SHARE, Run, summaries
from cascade.figures.setup import Setup, draw_of
from cascade.runs.batch import run_or_raise
from cascade.runs.rules import FAIR, SERVICE, Rule
from cascade.runs.search import NEAR, PRECISION, Question, bracket, edge
from cascade.runs.sweep import with_targets_of
from cascade.runs.trials import Steps, carried_out, side_by_side
from cascade.runs.tuning import settings_of, tuned_edge
from cascade.scenario import Scenario

OVERLOAD = 1.25  # times the baseline's service capacity

_FAR = 1.1  # a search's first stride


class Case(NamedTuple):
    model: str
    trace: str
    change: str = ""  # to the deployment


Cases = Mapping[Case, Scenario]
_Tuned = dict[tuple[Case, str], Scenario]  # by policy too
_Rows = list[tuple[dict[str, Any], Scenario]]


def cases_of(setup: Setup) -> dict[Case, Scenario]:
    return {Case(*pair): cluster for pair, cluster in clusters(setup).items()}


def capacities(setup: Setup, cases: Cases, *, with_untuned: bool = False) -> pl.DataFrame:
    """Each case, policy and seed at its service capacity. `capacity_ratio` is against the tuned baseline.

    `chunk` is `best` for the tuned settings, and `own` for the case's. Those and the fair capacity are of one seed.
    """
    searches = {
        (case, policy): _measured(setup, case, tuned, cases[case] if with_untuned else None)
        for (case, policy), tuned in _tuned(setup, cases).items()
    }
    found = carried_out(side_by_side(searches), scheduler=setup.scheduler)
    table = _summaries(setup, [row for rows in found.values() for row in rows])
    table = table.cast({"capacity_load": pl.Float64, "fair_capacity_load": pl.Float64})
    load = pl.col("capacity_load")
    reference = load.filter(policy=setup.baseline, chunk="best").first().over(*Case._fields, "seed")
    figures = pl.col("goodput_share", "worst_class_violation_rate", "lost_rate", "ttft_p99_s")
    return table.with_columns(pl.when(load.is_not_null()).then(figures), capacity_ratio=load / reference)


def overloaded(setup: Setup, cases: Cases) -> pl.DataFrame:
    """Every tuned policy beyond the baseline's service capacity; or at the case's own load, where that has none."""
    tuned = _tuned(setup, cases)
    searches = {case: _on_every_seed(setup, case, tuned[case, setup.baseline]) for case in cases}
    loads = carried_out(side_by_side(searches), scheduler=setup.scheduler)
    rows = [
        (
            _labels(setup, case, scenario, seed),
            _drawn(scenario, seed, round(OVERLOAD * load, 4) if load else cases[case].load),
        )
        for (case, _), scenario in tuned.items()
        for seed, load in loads[case].items()
    ]
    return _summaries(setup, rows)


def geometric_mean(column: str) -> pl.Expr:
    return pl.col(column).log().mean().exp()


def _tuned(setup: Setup, cases: Cases) -> _Tuned:
    """Each at its capacity on the first seed. All keep their case's targets, which a chunk size would move."""

    def tuned(case: Case, policy: str) -> Steps[Scenario]:
        (start,) = with_targets_of(
            cases[case], [cases[case].replace(policy=policy, seed=setup.seeds_for(case.trace)[0])]
        )
        trials = yield from tuned_edge(start, Question("load", SERVICE), setup.overrides, _FAR)
        passed, _ = bracket(trials, "load")
        return trials[passed].scenario if passed else start

    searches = {(case, policy): tuned(case, policy) for case in cases for policy in setup.policies}
    return carried_out(side_by_side(searches), scheduler=setup.scheduler)


def _measured(setup: Setup, case: Case, tuned: Scenario, untuned: Scenario | None) -> Steps[_Rows]:
    loads = yield from _on_every_seed(setup, case, tuned)
    first = next(iter(loads))
    fair = yield from _capacity(_drawn(tuned, first, loads[first]), FAIR, _FAR)
    found = [("best", tuned, seed, load, fair if seed == first else None) for seed, load in loads.items()]
    if untuned:
        (own,) = with_targets_of(untuned, [untuned.replace(policy=tuned.policy, seed=first)])
        found.append(("own", own, first, (yield from _capacity(own, SERVICE, _FAR)), None))
    return [
        (
            _labels(setup, case, scenario, seed)
            | {"chunk": chunk, "capacity_load": load, "fair_capacity_load": by_fair},
            _drawn(scenario, seed, load),
        )
        for chunk, scenario, seed, load, by_fair in found
    ]


def _on_every_seed(setup: Setup, case: Case, tuned: Scenario) -> Steps[dict[int, float | None]]:
    first, *others = setup.seeds_for(case.trace)
    load = yield from _capacity(tuned, SERVICE, PRECISION)
    searches = {seed: _capacity(_drawn(tuned, seed, load), SERVICE, NEAR) for seed in others}
    return {first: load} | (yield from side_by_side(searches))


def _capacity(start: Scenario, rule: Rule, stride: float) -> Steps[float | None]:
    return bracket((yield from edge(start, Question("load", rule), stride)), "load")[0]


def _drawn(scenario: Scenario, seed: int, load: float | None) -> Scenario:
    return with_targets_of(scenario, [scenario.replace(**draw_of(seed), load=load or scenario.load)])[0]


def _summaries(setup: Setup, rows: _Rows) -> pl.DataFrame:
    outcomes = run_or_raise([scenario for _, scenario in rows], setup.scheduler)
    table = summaries([Run(labels, outcome) for (labels, _), outcome in zip(rows, outcomes, strict=True)])
    return table.with_columns(
        goodput_share=GOODPUT_SHARE,
        worst_class_violation_rate=pl.max_horizontal(pl.selectors.starts_with("violation_rate_by_class.")),
    )


def _labels(setup: Setup, case: Case, scenario: Scenario, seed: int) -> dict[str, Any]:
    place = {"model": setup.model_label(case.model), "trace": setup.trace_label(case.trace), "change": case.change}
    settings = settings_of(scenario)
    return {**place, "policy": scenario.policy, **settings, "router": settings["router"] or "its own", "seed": seed}
