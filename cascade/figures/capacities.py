"""Fair capacities for the studies. Each search starts from the answer to a like one, which saves most of its runs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import polars as pl

from cascade.figures.operating_point import clusters
from cascade.figures.runs import GOODPUT_SHARE, Run, summaries
from cascade.figures.setup import Setup
from cascade.runs.batch import run_or_raise
from cascade.runs.search import bracket, search
from cascade.runs.sweep import with_targets_of
from cascade.scenario import Scenario
from cascade.scheduler.policies import get_policy
from cascade.scheduler.policies.fcfs import fixed_chunk

OVERLOAD = 1.25  # times the baseline's fair capacity
CHUNK_SIZES = (256, 512, 1024, 2048)

_FAR, _NEAR = 1.08, 1.04  # a search's first stride


class Case(NamedTuple):
    model: str
    trace: str
    change: str = ""  # to the deployment


class _Search(NamedTuple):
    case: Case
    policy: str
    chunk_size: int
    seed: int


Cases = Mapping[Case, Scenario]
_Found = dict[_Search, float | None]


def cases_of(setup: Setup) -> dict[Case, Scenario]:
    return {Case(*pair): cluster for pair, cluster in clusters(setup).items()}


def capacities(setup: Setup, cases: Cases, *, with_best_chunk: bool = False) -> pl.DataFrame:
    """Each case, policy and seed at its fair capacity. `capacity_ratio` is against the baseline at its own chunk."""
    own = _on_first_seed(setup, cases, setup.policies)
    chosen = {"own": own, "best": _at_best_chunk(setup, cases, own)} if with_best_chunk else {"own": own}
    parts = []
    for chunk, first in chosen.items():
        if found := _on_every_seed(setup, cases, first):
            loads = pl.Series("fair_capacity_load", list(found.values()), pl.Float64)
            parts.append(_summaries_at(setup, cases, found).with_columns(loads, chunk=pl.lit(chunk)))
    load = pl.col("fair_capacity_load")
    reference = load.filter(policy=setup.baseline, chunk="own").first().over(*Case._fields, "seed")
    at_capacity = pl.when(load.is_not_null()).then(pl.col("goodput_share", "worst_class_violation_rate"))
    return pl.concat(parts, how="diagonal_relaxed").with_columns(at_capacity, capacity_ratio=load / reference)


def overloaded(setup: Setup, cases: Cases) -> pl.DataFrame:
    """Every policy's summary beyond the baseline's fair capacity; or at the case's own load, where it has none."""
    found = _on_every_seed(setup, cases, _on_first_seed(setup, cases, [setup.baseline]))
    planned = {
        one._replace(policy=policy): load and round(OVERLOAD * load, 4)
        for one, load in found.items()
        for policy in setup.policies
    }
    return _summaries_at(setup, cases, planned)


def geometric_mean(column: str) -> pl.Expr:
    return pl.col(column).log().mean().exp()


def _summaries_at(setup: Setup, cases: Cases, loads: _Found) -> pl.DataFrame:
    outcomes = run_or_raise(list(_scenarios(cases, loads).values()), setup.scheduler)
    table = summaries([Run(_labels(setup, one), outcome) for one, outcome in zip(loads, outcomes, strict=True)])
    return table.with_columns(
        goodput_share=GOODPUT_SHARE,
        worst_class_violation_rate=pl.max_horizontal(pl.selectors.starts_with("violation_rate_by_class.")),
    )


def _on_first_seed(setup: Setup, cases: Cases, policies: Sequence[str]) -> _Found:
    searches = (
        _Search(case, policy, scenario.chunk_size, setup.seeds_for(case.trace)[0])
        for case, scenario in cases.items()
        for policy in policies
    )
    return _find(setup, cases, dict.fromkeys(searches), _FAR)


def _at_best_chunk(setup: Setup, cases: Cases, own: _Found) -> _Found:
    """For each policy with a fixed chunk. Another size is searched only if it passes beyond the best so far."""
    best = {one: (one, load) for one, load in own.items() if get_policy(one.policy).chunk_size is fixed_chunk}
    for size in reversed(CHUNK_SIZES):
        hopefuls = {
            one._replace(chunk_size=size): (one, load)
            for one, (_, load) in best.items()
            if cases[one.case].max_batch_size <= size != one.chunk_size
        }
        starts = _scenarios(cases, {other: load for other, (_, load) in hopefuls.items()})
        for other, trials in search(starts, stride=_NEAR, upwards_only=True, scheduler=setup.scheduler).items():
            one, load = hopefuls[other]
            if (passed := bracket(trials, "load")[0]) and passed > (load or 0):
                best[one] = other, passed
    return dict(best.values())


def _on_every_seed(setup: Setup, cases: Cases, first: _Found) -> _Found:
    starts = {one._replace(seed=seed): load for one, load in first.items() for seed in setup.seeds_for(one.case.trace)}
    return starts | _find(setup, cases, {one: load for one, load in starts.items() if one not in first}, _NEAR)


def _find(setup: Setup, cases: Cases, starts: _Found, stride: float) -> _Found:
    searches = search(_scenarios(cases, starts), stride=stride, scheduler=setup.scheduler)
    return {one: bracket(trials, "load")[0] for one, trials in searches.items()}


def _scenarios(cases: Cases, loads: _Found) -> dict[_Search, Scenario]:
    """All keep the SLO targets of their case: derived again, a chunk size would move its own target."""
    scenarios: dict[_Search, Scenario] = {}
    for case, base in cases.items():
        varied = {
            one: base.replace(policy=one.policy, chunk_size=one.chunk_size, seed=one.seed, load=load or base.load)
            for one, load in loads.items()
            if one.case == case
        }
        scenarios.update(zip(varied, with_targets_of(base, varied.values()), strict=True))
    return {one: scenarios[one] for one in loads}


def _labels(setup: Setup, one: _Search) -> dict[str, object]:
    model, trace, change = one.case
    place = {"model": setup.model_label(model), "trace": setup.trace_label(trace), "change": change}
    return {**place, "policy": one.policy, "chunk_size": one.chunk_size, "seed": one.seed}
