"""The distributions of queueing and of TTFT at the operating point: Figures 5 and 9."""

import altair as alt
import numpy as np
import polars as pl

from cascade.charts import marks
from cascade.charts.labels import duration
from cascade.charts.marks import Chart
from cascade.figures.recipe import IS_BLIND, IS_QWEN, Measures, Numbers, Recipe, by_policy, each, overall, span
from cascade.figures.runs import CLUSTER, SERIES, over_seeds, runs
from cascade.figures.setup import Setup
from cascade.runs.jobs import PERCENTILES, TTFT_EDGES_S

_TABULATED_PERCENTILES = (5, 50, 90, 95, 99)
_SHORTEST_S = 1e-3

_BIN_CENTRES_S = np.sqrt(TTFT_EDGES_S[:-1] * TTFT_EDGES_S[1:])


class Blocking(Recipe):
    name = "fig05_blocking"
    title = "Figure 5. Head-of-line blocking, and the budget that it wastes"

    def tabulate(self, setup: Setup) -> Numbers:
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
        return Numbers(points.filter(pl.col("percentile").is_in(list(map(float, _TABULATED_PERCENTILES)))), points)

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        points = numbers.points
        assert points is not None
        rank = alt.X(
            "percentile:Q", title="Percentile of requests", scale=alt.Scale(domain=[0, 100]), axis=alt.Axis(tickCount=5)
        )
        queueing = marks.lines(
            rank, "queue_s", marks.decades("Time in the queue (s)", points["queue_s"]), setup.policies, marked=False
        )
        budget = (
            alt.Chart()
            .mark_area(color="#bbbbbb", line={"color": "#555555"}, interpolate="step")
            .encode(rank, alt.Y("intrinsic_budget_s:Q", title="TTFT SLO − prefill alone (s)", stack=None))
        )
        return alt.vconcat(
            marks.panels(queueing, points, "model", 250),
            marks.panels(budget, points.filter(policy=setup.baseline), "model", 250),
        )

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        spare = span(table.filter(percentile=50)["intrinsic_budget_s"], duration)
        waits = by_policy(table.filter(percentile=90), "queue_s", duration)
        return f"Alone on an instance, the median request has {spare} to spare. The p90 of queueing is {waits}."

    def measure(self, table: pl.DataFrame, subject: str) -> Measures:
        fcfs = table.filter(policy="fcfs")
        return {
            "fcfs-queues-for-tens-of-seconds": each(fcfs, "queue_s", percentile=90),
            "least-intrinsic-budget": overall(fcfs, pl.min("intrinsic_budget_s"), percentile=5),
            "most-intrinsic-budget": overall(fcfs, pl.max("intrinsic_budget_s"), percentile=95),
        }


class TtftByClass(Recipe):
    name = "fig09_ttft_by_class"
    title = "Figure 9. Time to first token, by class"

    def tabulate(self, setup: Setup) -> Numbers:
        bins, rows = [], []
        for labels, outcome in runs(setup):
            for name, ttft in outcome["distributions"]["ttft_by_class"].items():
                counts, slo_s = np.array(ttft["counts"]), outcome["provenance"]["slo"][name]["ttft_s"]
                keys = {**labels, "class": name, "ttft_slo_s": slo_s}
                bins += [
                    {**keys, "ttft_s": at_s, "requests": n}
                    for at_s, n in zip(_BIN_CENTRES_S.tolist(), ttft["counts"], strict=True)
                ]
                late = counts * (TTFT_EDGES_S[:-1] > slo_s)
                peaks = {
                    "peak_s": _BIN_CENTRES_S[counts.argmax()],
                    "late_peak_s": _BIN_CENTRES_S[late.argmax()] if late.any() else None,
                }
                rows.append({**keys, "ttft_p50_s": ttft["p50_s"], "ttft_p99_s": ttft["p99_s"], **peaks})
        by = [*CLUSTER, "class", "policy"]
        table = over_seeds(
            pl.DataFrame(rows, infer_schema_length=None),
            by,
            "ttft_p50_s",
            "ttft_p99_s",
            "peak_s",
            "late_peak_s",
            logarithmic=True,
        )
        # A target taken from a sampled trace's own column varies with the seed.
        histogram = pl.DataFrame(bins).with_columns(pl.mean("ttft_slo_s").over(by))
        return Numbers(table, over_seeds(histogram, [*by, "ttft_slo_s", "ttft_s"], "requests"))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        assert numbers.points is not None
        used_s = pl.col("ttft_s").filter(pl.col("requests") > 0)
        points = numbers.points.filter(pl.col("ttft_s").is_between(used_s.min(), used_s.max()))
        ttft = alt.X("ttft_s:Q", **marks.decades("Time to first token (s)", points["ttft_s"], most_ticks=5))
        y = {"title": "Requests in the bin", "axis": alt.Axis(tickCount=5)}
        curves = marks.lines(ttft, "requests", y, setup.policies, marked=False)
        chart = marks.panels(curves + marks.guide("ttft_slo_s", "SLO", vertical=True), points, "class", 215)
        return chart.resolve_scale(y="independent")

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        return (
            f"Across the classes, the median TTFT is {by_policy(table, 'ttft_p50_s', duration)}. "
            f"The p99 is {by_policy(table, 'ttft_p99_s', duration)}."
        )

    def measure(self, table: pl.DataFrame, subject: str) -> Measures:
        return {
            "second-peak": each(table, pl.col("late_peak_s").fill_null(pl.col("peak_s")), IS_BLIND, IS_QWEN),
            "single-peak": each(table, "peak_s", IS_QWEN, policy=subject),
        }
