"""Fitting the serving overheads to the shipped benchmarks: to them all, and to all but one model's at a time."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from cascade import storage
from cascade.backends.experiment import Experiment
from cascade.backends.native import driver
from cascade.models.sources import load_model
from cascade.profiles.deployment import deploy
from cascade.profiles.importers.measurements import fit_non_negative, rounded
from cascade.profiles.overheads import FIT_FILE, Overheads, shipped_fit
from cascade.progress import ignore_progress
from cascade.records import Floats
from cascade.result import relative_errors
from cascade.runs import points
from cascade.runs.validation import check_points

# Where the search starts, and the scale of its steps.
_GUESS = Overheads(request_s=0.01, prompt_token_s=2e-6, launch_s=5e-5, sustained_slowdown=0.1, sequence_s=1e-5)
_PROBE, _ROUNDS, _REWEIGHTINGS = 0.2, 3, 50
_NOISE = 0.02  # between repeated runs; smaller errors count as squares


class Benchmarks:
    def __init__(self) -> None:
        rows = [point for path in points.SHIPPED for point in points.read_points(path).iter_rows(named=True)]
        self.table = pl.DataFrame(
            {
                "model": point["model"],
                "hardware": point["hardware"],
                "is_confirmed": points.is_confirmed(point),
                **{f"measured_{metric}_s": point[f"{metric}_ms"] / 1000 for metric in ("ttft", "tpot")},
            }
            for point in rows
        )
        self._experiments = [points.experiment_of(points.scenario_of(point, {}), _GUESS) for point in rows]

    def simulated_s(self, overheads: Overheads, rows: Any, **changes: Any) -> Floats:
        """Mean TTFT and TPOT, for each of those rows."""
        times_s = []
        for experiment in (self._experiments[row] for row in rows):
            scenario = experiment.scenario.replace(**changes) if changes else experiment.scenario
            times_s.append(_means_s(replace(experiment, scenario=scenario, deployment=deploy(scenario, overheads))))
        return np.array(times_s)

    def fit(self, is_used: pl.Expr) -> Overheads:
        """The least sum of absolute log errors, in which every model counts alike, and so do TTFT and TPOT."""
        used = self.table.with_row_index().filter("is_confirmed", is_used)
        measured_s = used.select("measured_ttft_s", "measured_tpot_s").to_numpy()
        weights = np.repeat(used.select(1 / pl.len().over("model")).to_numpy(), 2)

        def errors(scaled: Floats) -> Floats:
            simulated_s = self.simulated_s(Overheads(*(scaled * _GUESS).tolist()), used["index"])
            logs: Floats = np.log(simulated_s / measured_s).ravel()
            return logs

        scaled = np.ones(len(_GUESS))
        for _ in range(_ROUNDS):
            here = errors(scaled)
            slopes = np.column_stack([(errors(scaled + _PROBE * unit) - here) / _PROBE for unit in np.eye(len(scaled))])
            scaled = _least_absolute(slopes, slopes @ scaled - here, weights)
        return Overheads(*(rounded(value, 2) for value in scaled * _GUESS))


def fit_all() -> dict[str, Any]:
    """The overheads in `data/fit.json`, and their errors."""
    benchmarks, left_out, errors = Benchmarks(), [], []
    table = benchmarks.table.with_row_index()
    for (model,), rows in table.group_by("model", maintain_order=True):
        overheads, key = (
            benchmarks.fit(pl.col("model") != model),
            {"model": model, "parameters": load_model(model).parameters},
        )
        left_out.append({**key, "overheads": overheads._asdict()})
        rows = _beside(rows, benchmarks.simulated_s(overheads, rows["index"]))
        for (hardware,), each in rows.group_by("hardware", maintain_order=True):
            errors.append({**key, "hardware": hardware, **_medians(each)})
    bare_s = benchmarks.simulated_s(_GUESS, table["index"], serving_overheads=False, async_scheduling=False)
    return {
        "made_by": "make fit",
        "overheads": benchmarks.fit(pl.lit(True))._asdict(),
        "left_out": left_out,
        "errors": errors,
        "without_overheads": _medians(_beside(table, bare_s)),
    }


def errors_with_two_pools() -> dict[str, Any]:
    """Of benchmarks that nothing is fitted to, under the overheads that are now shipped."""
    plain, drafting = check_points(points.SHIPPED_TWO_POOLS, {}, progress=True)
    return {"two_pools": _medians(plain.rows), "with_drafts": _medians(drafting.rows)}


def _means_s(experiment: Experiment) -> tuple[float, float]:
    first_s, last_s = pl.col("first_token_s"), pl.col("last_token_s")
    tpot_s = (last_s - first_s) / (pl.col("generated_tokens") - 1)
    outcomes = driver.run(experiment, ignore_progress).requests
    ttft_mean_s, tpot_mean_s = outcomes.select((first_s - pl.col("arrival_s")).mean(), tpot_s.mean()).row(0)
    return ttft_mean_s, tpot_mean_s


def _least_absolute(slopes: Floats, wanted: Floats, weights: Floats) -> Floats:
    """By least squares, weighted anew each time. A constant that would be negative is 0."""
    roots = np.sqrt(weights)
    for _ in range(_REWEIGHTINGS):
        values = np.array(fit_non_negative(slopes * roots[:, None], wanted * roots))
        roots = np.sqrt(weights / np.maximum(_NOISE, np.abs(slopes @ values - wanted)))
    return values


def _beside(rows: pl.DataFrame, simulated_s: Floats) -> pl.DataFrame:
    return rows.with_columns(simulated_ttft_s=simulated_s[:, 0], simulated_tpot_s=simulated_s[:, 1])


def _medians(rows: pl.DataFrame) -> dict[str, Any]:
    errors = relative_errors(rows, "ttft") | relative_errors(rows, "tpot")
    return {"points": len(rows), **{name: round(error or 0, 3) for name, error in errors.items() if "median" in name}}


if __name__ == "__main__":
    storage.write_json(FIT_FILE, shipped_fit() | fit_all())
    shipped_fit.cache_clear()
    storage.write_json(FIT_FILE, shipped_fit() | errors_with_two_pools())
