"""The rates and the targets of a figure's runs, in words."""

import dataclasses
from typing import Any, NamedTuple

import polars as pl

from cascade.backends.experiment import assemble
from cascade.cache import RunCache, checksum_at
from cascade.charts.labels import ORIGINS, duration, rate, targets_note
from cascade.figures.operating_point import clusters
from cascade.figures.recipe import Recipe, span
from cascade.figures.setup import Setup
from cascade.profiles.deployment import deploy
from cascade.runs.jobs import loaded_trace
from cascade.runs.keys import Keys
from cascade.scenario import Scenario


class _Facts(NamedTuple):
    requests_per_s: float | None
    slo: dict[str, Any]
    slo_origins: dict[str, dict[str, str]]


def in_full(setup: Setup, recipe: Recipe) -> dict[str, str]:
    return {"Targets": (recipe.own_targets or _by_model(setup) or in_brief(setup, recipe)).removeprefix("Targets: ")}


def _by_model(setup: Setup) -> str | None:
    """None if there are more sets of targets than models, which is too many to list."""
    found = _by_cluster(setup)
    places: dict[str, dict[str, None]] = {}
    for (model, trace), facts in found.items():
        names = [setup.model_label(model), *[setup.trace_label(trace)] * (len(setup.traces) > 1)]
        places.setdefault(targets_note(facts._asdict()), {})[", ".join(names)] = None
    if len(places) > len(setup.models):
        return None
    return " ".join(f"{'; '.join(names)}. {note}" for note, names in places.items())


def in_brief(setup: Setup, recipe: Recipe) -> str:
    if recipe.own_targets:
        return recipe.own_targets
    found = _by_cluster(setup).values()
    ttft, tpot = (
        span(pl.Series([slo[key] for facts in found for slo in facts.slo.values()]), duration)
        for key in ("ttft_s", "tpot_s")
    )
    origins = {origin for facts in found for each in facts.slo_origins.values() for origin in each.values()}
    targets = f"Targets: TTFT {ttft}, TPOT {tpot}, {' or '.join(ORIGINS[key] for key in ORIGINS if key in origins)}."
    rates = pl.Series([facts.requests_per_s for facts in found], dtype=pl.Float64).drop_nulls()
    if recipe.own_load or rates.is_empty():
        return targets
    return f"The operating point is {span(rates, rate)} requests a second. {targets}"


def _by_cluster(setup: Setup) -> dict[tuple[str, str], _Facts]:
    """Trace by trace, so that each is made once."""
    placed = clusters(setup)
    pairs = [(model, trace) for trace in setup.traces for model in setup.models]
    return {pair: _facts(placed[pair].replace(seed=setup.seeds_for(pair[1])[0])) for pair in pairs}


def _facts(scenario: Scenario) -> _Facts:
    def work_out() -> _Facts:
        experiment = assemble(scenario, loaded_trace(scenario), deploy(scenario))
        span_s = None if experiment.sessions else float(experiment.arrival_s[-1])
        slo = {name: dataclasses.asdict(targets) for name, targets in experiment.targets.items()}
        return _Facts(len(experiment.trace) / span_s if span_s else None, slo, experiment.target_origins)

    key = Keys().of(scenario, f"coverage {checksum_at(__file__)}")  # a key covers no code of the figures
    return _Facts(*RunCache().remember(key, work_out))
