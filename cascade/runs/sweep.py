"""Every combination of some fields' values, as one table."""

import itertools
import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl

from cascade.errors import CascadeError, CascadeWarning
from cascade.result import LENGTH_BINS
from cascade.runs.batch import describe_failures, run_batch
from cascade.runs.execution import warn_of_extrapolation
from cascade.scenario import Scenario, scenario_fields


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
    """Run the base scenario with every combination of the axes, as in `sweep(base, load=[1, 2], policy=[...])`.

    Returns a row a run: its axes, its summary, and an `error` that is null unless it failed. Runs use `workers`
    threads, by default one a core, or else the Dask `scheduler`, which is an address or a Client.
    """
    if not isinstance(base, Scenario):
        raise CascadeError(f"A sweep starts from a Scenario, not from {type(base).__name__}.")
    if workers is not None and workers < 1:
        raise CascadeError(f"workers must be at least 1, not {workers}.")
    values = {name: _values(name, axis) for name, axis in {**(axes or {}), **more_axes}.items()}
    scenarios = [base.replace(**dict(zip(values, point, strict=True))) for point in itertools.product(*values.values())]
    outcomes = run_batch(scenarios, scheduler=scheduler, workers=workers, cache=cache, progress=progress)
    rows = [
        {**_coordinates(scenario, values), **flat_summary(outcome.get("summary", {})), "error": outcome.get("error")}
        for scenario, outcome in zip(scenarios, outcomes, strict=True)
    ]
    if failures := describe_failures(scenarios, outcomes):
        warnings.warn(f"{failures} See the error column.", CascadeWarning, stacklevel=2)
    warn_of_extrapolation(outcome.get("provenance", {}) for outcome in outcomes)
    table = pl.DataFrame(rows, infer_schema_length=None)
    return table.select(pl.exclude("error"), pl.col("error").cast(pl.String))


def flat_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    """One value a key: a breakdown's parts are named like `violations_by_cause.queue`."""
    flat: dict[str, Any] = {}
    for name, value in summary.items():
        parts = dict(zip(LENGTH_BINS, value, strict=True)) if name == "violation_rate_by_length" else value
        flat |= {f"{name}.{part}": parts[part] for part in parts} if isinstance(parts, dict) else {name: value}
    return flat


def _values(name: str, axis: Iterable[Any]) -> list[Any]:
    if isinstance(axis, str | Mapping) or not isinstance(axis, Iterable):
        raise CascadeError(f"The axis {name} must be a list of values, as in {name}=[{axis!r}].")
    values = [value.item() if isinstance(value, np.generic) else value for value in axis]
    if not values:
        raise CascadeError(f"The axis {name} has no values.")
    return values


def _coordinates(scenario: Scenario, names: Iterable[str]) -> dict[str, Any]:
    fields = scenario_fields(scenario)
    return {name: json.dumps(fields[name]) if isinstance(fields[name], dict) else fields[name] for name in names}
