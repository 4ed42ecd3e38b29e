"""Figure 15: percentiles of TTFT as the load rises."""

import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.labels import duration
from cascade.charts.marks import Chart
from cascade.figures.recipe import IS_BLIND, IS_QWEN, Measures, Numbers, by_policy, each
from cascade.figures.runs import CLUSTER, IS_HEAVIEST, LOAD_STEP, over_seeds, rate_axis, rising_load, runs, with_rate
from cascade.figures.setup import Setup

TITLE = "Figure 15. Time to first token as the load rises"
HAS_OPERATING_POINT = True

_PERCENTILES = ("p50", "p90", "p95")


def tabulate(setup: Setup) -> Numbers:
    rows = []
    for labels, outcome in runs(setup, rising_load):
        summary, targets_s = outcome["summary"], [slo["ttft_s"] for slo in outcome["provenance"]["slo"].values()]
        keys = {**labels, "tightest_slo_s": min(targets_s), "loosest_slo_s": max(targets_s)}
        keys |= {name: summary[name] for name in ("requests", "window_s")}
        rows += [{**keys, "percentile": name, "ttft_s": summary[f"ttft_{name}_s"]} for name in _PERCENTILES]
    slos = ("tightest_slo_s", "loosest_slo_s")
    table = with_rate(pl.DataFrame(rows)).with_columns(pl.col(slos).mean().over(CLUSTER))
    return Numbers(over_seeds(table, [*LOAD_STEP, "percentile", *slos], "ttft_s", logarithmic=True))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    table = numbers.table
    shown_s = pl.concat([table["ttft_s"], table["tightest_slo_s"], table["loosest_slo_s"]])
    curves = plotting.lines(rate_axis(), "ttft_s", plotting.decades("Time to first token (s)", shown_s), setup.policies)
    if table["tightest_slo_s"].equals(table["loosest_slo_s"]):
        curves += plotting.guide("loosest_slo_s", "SLO", at_right=True)
    else:
        curves += plotting.guide("loosest_slo_s", "Loosest SLO", at_right=True) + plotting.guide(
            "tightest_slo_s", "Tightest SLO", at_right=True
        )
    return plotting.panels(curves, table, "percentile", 260, 260).resolve_scale(x="independent")


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    heaviest = table.filter(IS_HEAVIEST)
    median, tail = (by_policy(heaviest.filter(percentile=name), "ttft_s", duration) for name in ("p50", "p95"))
    return f"At the highest load the median TTFT is {median}. The p95 is {tail}."


def measure(table: pl.DataFrame, subject: str) -> Measures:
    qwen, of_target = table.filter(IS_QWEN), pl.col("ttft_s") / pl.col("loosest_slo_s")
    heaviest = qwen.filter(IS_HEAVIEST)
    return {
        "fcfs-crosses-by-36-qps": each(qwen, of_target, IS_BLIND, paper_qps=36, percentile="p95"),
        "fcfs-reaches-1000-s": each(heaviest, "ttft_s", IS_BLIND, percentile="p95"),
        "sjf-median-stays-under": each(heaviest, of_target, policy="sjf", percentile="p50"),
        "sjf-tail-crosses": each(heaviest, of_target, policy="sjf", percentile="p95"),
        "cascade-tail-at-48-qps": each(heaviest, "ttft_s", policy=subject, percentile="p95"),
    }
