"""Goodput against load, for every policy."""

import altair as alt
import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.marks import Chart
from cascade.figures.recipe import Numbers, by_policy
from cascade.figures.runs import SERIES, Labels, over_seeds, runs, summaries
from cascade.figures.setup import Setup
from cascade.scenario import Scenario

TITLE = "Study. Goodput against load"
HAS_OPERATING_POINT = True

_STEPS = (0.75, 0.9, 1.0, 1.15, 1.35, 1.7)  # times the operating point


def tabulate(setup: Setup) -> Numbers:
    def loaded(cluster: Scenario) -> list[tuple[Labels, Scenario]]:
        loads = (round((cluster.load or 1) * step, 4) for step in _STEPS)
        return [({"load": load}, cluster.replace(load=load)) for load in loads]

    table = summaries(runs(setup, loaded))
    return Numbers(over_seeds(table, [*SERIES, "load"], "goodput_tokens_per_s", "violation_rate", "jain_index"))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    scale = alt.Scale(zero=False, nice=False, padding=10)
    load = alt.X("load:Q", title="Load (× the trace's own rate)", scale=scale, axis=alt.Axis(tickCount=5, grid=False))
    axes = {
        "goodput_tokens_per_s": {"title": "Goodput (tokens a second)", "axis": alt.Axis(format="~s")},
        "violation_rate": plotting.percent("SLO violations"),
    }
    rows = (
        plotting.panels(plotting.lines(load, field, y, setup.policies), numbers.table, "model", 300, 230)
        for field, y in axes.items()
    )
    return alt.vconcat(*(row.resolve_scale(x="independent", y="independent") for row in rows))


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    goodput = pl.col("goodput_tokens_per_s")
    kept = table.with_columns(kept=goodput / goodput.max().over(SERIES))
    heaviest = kept.filter(pl.col("load") == pl.max("load").over(SERIES))
    return (
        f"At {_STEPS[-1]:g}× the operating point, goodput against each policy's own peak is "
        f"{by_policy(heaviest, pl.col('kept').fill_nan(None))}."
    )
