"""Figure 9: the distribution of TTFT in each class."""

import altair as alt
import numpy as np
import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.labels import duration
from cascade.charts.marks import Chart
from cascade.figures.recipe import IS_BLIND, IS_QWEN, Measures, Numbers, by_policy, each
from cascade.figures.runs import CLUSTER, over_seeds, runs
from cascade.figures.setup import Setup
from cascade.runs.jobs import TTFT_EDGES_S

TITLE = "Figure 9. Time to first token, by class"
HAS_OPERATING_POINT = True

_CENTRES_S = np.sqrt(TTFT_EDGES_S[:-1] * TTFT_EDGES_S[1:])


def tabulate(setup: Setup) -> Numbers:
    bins, rows = [], []
    for labels, outcome in runs(setup):
        for name, ttft in outcome["distributions"]["ttft_by_class"].items():
            counts, slo_s = np.array(ttft["counts"]), outcome["provenance"]["slo"][name]["ttft_s"]
            keys = {**labels, "class": name, "ttft_slo_s": slo_s}
            bins += [
                {**keys, "ttft_s": at_s, "requests": n}
                for at_s, n in zip(_CENTRES_S.tolist(), ttft["counts"], strict=True)
            ]
            late = counts * (TTFT_EDGES_S[:-1] > slo_s)
            peaks = {
                "peak_s": _CENTRES_S[counts.argmax()],
                "late_peak_s": _CENTRES_S[late.argmax()] if late.any() else None,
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
    histogram = pl.DataFrame(bins).with_columns(pl.mean("ttft_slo_s").over(by))  # a derived SLO varies with the seed
    return Numbers(table, over_seeds(histogram, [*by, "ttft_slo_s", "ttft_s"], "requests"))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    assert numbers.points is not None
    used_s = pl.col("ttft_s").filter(pl.col("requests") > 0)
    points = numbers.points.filter(pl.col("ttft_s").is_between(used_s.min(), used_s.max()))
    ttft = alt.X("ttft_s:Q", **plotting.decades("Time to first token (s)", points["ttft_s"], most_ticks=5))
    y = {"title": "Requests in the bin", "axis": alt.Axis(tickCount=5)}
    curves = plotting.lines(ttft, "requests", y, setup.policies, marked=False)
    chart = plotting.panels(curves + plotting.guide("ttft_slo_s", "SLO", vertical=True), points, "class", 215)
    return chart.resolve_scale(y="independent")


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    return (
        f"Across the classes, the median TTFT is {by_policy(table, 'ttft_p50_s', duration)}. "
        f"The p99 is {by_policy(table, 'ttft_p99_s', duration)}."
    )


def measure(table: pl.DataFrame, subject: str) -> Measures:
    return {
        "second-peak": each(table, pl.col("late_peak_s").fill_null(pl.col("peak_s")), IS_BLIND, IS_QWEN),
        "single-peak": each(table, "peak_s", IS_QWEN, policy=subject),
    }
