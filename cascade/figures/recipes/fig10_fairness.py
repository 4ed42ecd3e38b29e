"""Figure 10: Jain's index for every model and trace."""

import altair as alt
import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.labels import index
from cascade.charts.marks import Chart
from cascade.figures.recipe import IS_BLIND, IS_QWEN, LLAMA_405B, Measures, Numbers, by_policy, each, leads
from cascade.figures.runs import CLUSTER, SERIES, over_seeds, runs, summaries
from cascade.figures.setup import Setup

TITLE = "Figure 10. Fairness across input lengths"
HAS_OPERATING_POINT = True


def tabulate(setup: Setup) -> Numbers:
    return Numbers(over_seeds(summaries(runs(setup)), SERIES, "jain_index", "jain_index_by_class", "violation_rate"))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    y = {"title": "Jain's index", "scale": alt.Scale(zero=False, domainMax=1), "axis": alt.Axis(tickCount=5)}
    traces = plotting.along("trace", None, angle=-25).axis(labelAngle=-25, grid=True, tickBand="extent")
    dots = plotting.dots(traces, "jain_index", y, setup.policies)
    return plotting.panels(dots, numbers.table, None, max(200, 80 * len(setup.traces)), 150, down=["model"])


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    worst = table.sort("jain_index", maintain_order=True).row(0, named=True)
    return (
        f"Over the six length bins, Jain's index is {by_policy(table, 'jain_index', index)}. "
        f"The lowest is {worst['policy']} on {worst['trace']} with {worst['model']}."
    )


def measure(table: pl.DataFrame, subject: str) -> Measures:
    is_named = pl.col("trace").is_in(["coder-heavy", "chatbot-heavy"])
    is_the_dip = IS_QWEN & (pl.col("trace") == "reasoning")
    return {
        "cascade-is-fair": each(table, "jain_index", policy=subject),
        "sjf-is-least-fair": leads(table, "sjf", -pl.col("jain_index"), *CLUSTER),
        "sjf-fairness-falls": each(table, "jain_index", is_named, policy="sjf", model=LLAMA_405B),
        "fcfs-fails-evenly": each(table, "jain_index", IS_BLIND, ~is_the_dip),
        "fcfs-fairness-dips": each(table, "jain_index", IS_BLIND, is_the_dip),
    }
