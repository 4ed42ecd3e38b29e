"""Varying a scenario: every combination of some fields' values as one table, with the SLO targets held still."""

import dataclasses
import functools
import itertools
import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl

from cascade import catalog
from cascade.backends.experiment import usual_targets
from cascade.charts.labels import with_held_origins
from cascade.errors import CascadeError, CascadeWarning
from cascade.fields import TWO_POOL_FIELDS, Slo
from cascade.profiles.deployment import deploy
from cascade.result import LENGTH_BINS
from cascade.runs.batch import describe_failures, run_batch
from cascade.runs.execution import warn_of_caveats
from cascade.runs.jobs import Job, Outcome, loaded_trace
from cascade.runs.keys import Keys
from cascade.scenario import LOADING_FIELDS, Scenario, scenario_fields
from cascade.traces.trace import DEFAULT_CLASS, with_lengths_scaled
from cascade.workload import depends_on_seed

_WORKLOAD_FIELDS = LOADING_FIELDS.keys() - {"seed"}  # another seed is another draw of the same workload
# Any other field, new ones too, counts as able to move a derived target.
_NO_BEARING_ON_TARGETS = {
    *("load", "qps", "concurrency", "start_s", "duration_s", "sample", "resample", "warmup_s"),
    *("instances", "policy", "router", "slo", "backend"),
    *(*TWO_POOL_FIELDS, "draft_tokens", "accepted_tokens"),
}


def sweep(
    base: Scenario,
    axes: Mapping[str, Iterable[Any]] | None = None,
    *,
    scheduler: Any = None,
    workers: int | None = None,
    cache: bool = True,
    progress: bool = True,
    **more_axes: Iterable[Any],
) -> pl.DataFrame:
    """Simulate the base scenario with every combination of the axes, as in `sweep(base, load=[1, 2], seed=[0, 1])`.

    SLO targets that would be derived are derived once, from `base`, so that a setting cannot move its own target.
    Stated targets stay as stated: those in `slo`, in the trace, and in the paper's Table III for its models. If the
    trace is an axis, each trace gets the targets that the base's deployment derives for it.

    Args:
        base: The scenario that gives every field that is not an axis.
        axes: Lists of values, by the name of their field. Keyword arguments add more.
        scheduler: A Dask scheduler's address, or a `distributed.Client`. By default the runs use local threads.
        workers: The number of local threads. By default there is one for each core.
        cache: Whether to reuse finished runs from the disk, and to keep new ones there.
        progress: Whether to show a progress bar on standard error.

    Returns:
        A Polars table with one row for each run: its axes, its summary, its targets by class, and an `error` that is
        null unless the run failed.
    """
    if not isinstance(base, Scenario):
        raise CascadeError(f"A sweep starts from a Scenario, not from {type(base).__name__}.")
    if workers is not None and workers < 1:
        raise CascadeError(f"workers must be at least 1, not {workers}.")
    values = {name: _values(name, axis) for name, axis in {**(axes or {}), **more_axes}.items()}
    scenarios = [base.replace(**dict(zip(values, point, strict=True))) for point in itertools.product(*values.values())]
    outcomes = run_batch(
        with_targets_of(base, scenarios), scheduler=scheduler, workers=workers, cache=cache, progress=progress
    )
    rows = [
        {
            **_coordinates(scenario, values),
            **_figures(outcome, scenario if "fallback_slo" in values else base),
            "error": outcome.get("error"),
        }
        for scenario, outcome in zip(scenarios, outcomes, strict=True)
    ]
    if failures := describe_failures(scenarios, outcomes):
        warnings.warn(f"{failures} See the error column.", CascadeWarning, stacklevel=2)
    if len(values.get("seed", ())) > 1 and not all(map(is_changed_by_seed, scenarios)):
        message = "No seed changes a recorded trace, so those runs are identical. Set resample=True to draw from it."
        warnings.warn(message, CascadeWarning, stacklevel=2)
    warn_of_caveats(outcome.get("provenance", {}) for outcome in outcomes)
    table = pl.DataFrame(rows, infer_schema_length=None)
    return table.select(pl.exclude("error"), pl.col("error").cast(pl.String))


def with_targets_of(base: Scenario, variants: Iterable[Scenario]) -> list[Scenario]:
    """Each variant, made to use the base's SLO targets wherever it would derive its own.

    A target belongs to a workload, so a variant with another trace gets what the base would have on that trace. If the
    base cannot be deployed, the first variant that can takes its place. Any error is left for the run to report.
    """
    variants = list(variants)
    base = next(filter(_can_be_deployed, [base, *variants]), base)
    keys = Keys()

    @functools.cache
    def targets_of(reference: Scenario) -> dict[str, Any]:
        trace = Job("", reference, keys.trace_checksum(reference)).load_trace()
        if reference.length_scale != 1:
            trace = with_lengths_scaled(trace, reference.length_scale)
        usual = usual_targets(reference, trace, deploy(reference))
        return {name: dataclasses.asdict(targets) for name, targets in usual.items()}

    def held(variant: Scenario) -> Scenario:
        reference = base.model_copy(update={name: getattr(variant, name) for name in _WORKLOAD_FIELDS})
        has_own_fallback = variant.fallback_slo != base.fallback_slo
        if has_own_fallback or _derives_nothing(variant) or _derives_alike(variant, reference):
            return variant  # untouched, it shares its place in the cache with other batches
        try:
            return variant.replace(fallback_slo=targets_of(reference))
        except CascadeError:
            return variant

    return list(map(held, variants))


def is_changed_by_seed(scenario: Scenario) -> bool:
    try:
        return depends_on_seed(scenario) or bool(scenario.qps and not loaded_trace(scenario).has_arrivals)
    except CascadeError:  # its run has said so
        return True


def _can_be_deployed(scenario: Scenario) -> bool:
    try:
        deploy(scenario)
    except CascadeError:
        return False
    return True


def _derives_nothing(scenario: Scenario) -> bool:
    """As far as can be told without reading a file."""
    stated = scenario.slo.get(DEFAULT_CLASS, Slo())
    return bool(stated.ttft_s and stated.tpot_s) or (
        scenario.model in catalog.shipped("paper")["slos"]
        and scenario.trace in list(catalog.trace_names())
        and scenario.hardware in catalog.hardware_names()  # a server's profile brings a model of its own
    )


def _derives_alike(one: Scenario, other: Scenario) -> bool:
    differing = {name for name, value in one if value != getattr(other, name)} - _NO_BEARING_ON_TARGETS
    return not differing or (differing == {"seed"} and not catalog.is_drawn(one.trace, one.paper_traces))


def _figures(outcome: Outcome, base: Scenario) -> dict[str, Any]:
    if "error" in outcome:
        return {}
    return flat_summary(outcome["summary"]) | target_columns(with_held_origins(outcome["provenance"], base))


def target_columns(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Each class's targets, and where they came from, which older results do not say."""
    parts = {"s": provenance["slo"], "origin": provenance.get("slo_origins", {})}
    return {
        f"{kind}_slo_{ending}.{name}": of_class[f"{kind}_s"]
        for ending, by_class in parts.items()
        for kind in ("ttft", "tpot")
        for name, of_class in by_class.items()
    }


def flat_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    """One value a key: a breakdown's parts are named like `violations_by_cause.queue`."""
    flat: dict[str, Any] = {}
    for name, value in summary.items():
        parts = dict(zip(LENGTH_BINS, value, strict=True)) if name.endswith("_by_length") else value
        flat |= {f"{name}.{part}": parts[part] for part in parts} if isinstance(parts, dict) else {name: value}
    return flat


def _values(name: str, axis: Iterable[Any]) -> list[Any]:
    if isinstance(axis, str | Mapping) or not isinstance(axis, Iterable):
        raise CascadeError(f"The axis {name} must be a list of values, as in {name}=[{axis!r}].")
    values = [value.item() if isinstance(value, np.generic) else value for value in axis]
    if not values:
        raise CascadeError(f"The axis {name} has no values. Give it at least one, or leave it out.")
    return values


def _coordinates(scenario: Scenario, names: Iterable[str]) -> dict[str, Any]:
    fields = scenario_fields(scenario)
    return {name: json.dumps(fields[name]) if isinstance(fields[name], dict) else fields[name] for name in names}
