"""Figure 5: the time that requests spend queueing, beside the budget that they have."""

import altair as alt
import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.labels import duration
from cascade.charts.marks import Chart
from cascade.figures.recipe import Measures, Numbers, by_policy, each, overall, span
from cascade.figures.runs import SERIES, over_seeds, runs
from cascade.figures.setup import Setup
from cascade.runs.jobs import PERCENTILES

TITLE = "Figure 5. Head-of-line blocking, and the budget that it wastes"
HAS_OPERATING_POINT = True

_TABULATED = (5, 50, 90, 95, 99)
_SHORTEST_S = 1e-3


def tabulate(setup: Setup) -> Numbers:
    rows = [
        {**run.labels, "percentile": float(rank), "queue_s": queue_s, "intrinsic_budget_s": budget_s}
        for run in runs(setup)
        for rank, queue_s, budget_s in zip(
            PERCENTILES,
            run.outcome["distributions"]["queue_s"],
            run.outcome["distributions"]["intrinsic_budget_s"],
            strict=False,
        )
    ]
    table, by = pl.DataFrame(rows).with_columns(pl.col("queue_s").clip(_SHORTEST_S)), [*SERIES, "percentile"]
    queueing = over_seeds(table, by, "queue_s", logarithmic=True)
    points = queueing.join(over_seeds(table, by, "intrinsic_budget_s"), by, maintain_order="left")
    return Numbers(points.filter(pl.col("percentile").is_in(list(map(float, _TABULATED)))), points)


def draw(numbers: Numbers, setup: Setup) -> Chart:
    points = numbers.points
    assert points is not None
    rank = alt.X(
        "percentile:Q", title="Percentile of requests", scale=alt.Scale(domain=[0, 100]), axis=alt.Axis(tickCount=5)
    )
    queueing = plotting.lines(
        rank, "queue_s", plotting.decades("Time in the queue (s)", points["queue_s"]), setup.policies, marked=False
    )
    budget = (
        alt.Chart()
        .mark_area(color="#bbbbbb", line={"color": "#555555"}, interpolate="step")
        .encode(rank, alt.Y("intrinsic_budget_s:Q", title="TTFT SLO − prefill alone (s)", stack=None))
    )
    return alt.vconcat(
        plotting.panels(queueing, points, "model", 250),
        plotting.panels(budget, points.filter(policy=setup.baseline), "model", 250),
    )


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    spare = span(table.filter(percentile=50)["intrinsic_budget_s"], duration)
    waits = by_policy(table.filter(percentile=90), "queue_s", duration)
    return f"Alone on an instance, the median request has {spare} to spare. The p90 of queueing is {waits}."


def measure(table: pl.DataFrame, subject: str) -> Measures:
    fcfs = table.filter(policy="fcfs")
    return {
        "fcfs-queues-for-tens-of-seconds": each(fcfs, "queue_s", percentile=90),
        "least-intrinsic-budget": overall(fcfs, pl.min("intrinsic_budget_s"), percentile=5),
        "most-intrinsic-budget": overall(fcfs, pl.max("intrinsic_budget_s"), percentile=95),
    }
