"""Figure 1: goodput against fairness."""

import altair as alt
import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.labels import index, ratio
from cascade.charts.marks import Chart
from cascade.charts.rendering import policy_colour
from cascade.figures.recipe import Measures, Numbers, by_policy
from cascade.figures.runs import SERIES, over_seeds, runs, summaries, with_goodput_ratio
from cascade.figures.setup import Setup

TITLE = "Figure 1. Goodput against fairness"
HAS_OPERATING_POINT = True


def tabulate(setup: Setup) -> Numbers:
    table = with_goodput_ratio(summaries(runs(setup)), pl.col("policy") == setup.baseline)
    return Numbers(over_seeds(table, SERIES, "goodput_ratio", "jain_index", "violation_rate"))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    fairness = alt.X("jain_index:Q", title="Jain's index over length bins", scale=alt.Scale(zero=False, padding=12))
    goodput = alt.Y("goodput_ratio:Q", **plotting.times(f"Goodput ÷ {setup.baseline}"))
    base = alt.Chart().encode(fairness.axis(tickCount=5), goodput, policy_colour(setup.policies))
    whiskers = base.transform_filter("isValid(datum.jain_index_low)").mark_rule()
    layers = alt.layer(
        plotting.markers(base, setup.policies, size=110),
        whiskers.encode(x="jain_index_low:Q", x2="jain_index_high:Q"),
        whiskers.encode(y="goodput_ratio_low:Q", y2="goodput_ratio_high:Q"),
    )
    return plotting.panels(layers, numbers.table, "model", 240, 220)


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    return (
        f"Against {setup.baseline}, goodput is {by_policy(table, 'goodput_ratio', ratio)}. "
        f"Jain's index is {by_policy(table, 'jain_index', index)}."
    )


def measure(table: pl.DataFrame, subject: str) -> Measures:
    return {}  # its numbers are those of Figures 8 and 10
