"""Figure 14: goodput and violations as the load rises."""

import altair as alt
import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.labels import ratio
from cascade.charts.marks import Chart
from cascade.figures.recipe import IS_BLIND, IS_QWEN, Measures, Numbers, by_policy, each, span
from cascade.figures.runs import (
    IS_HEAVIEST,
    IS_LIGHTEST,
    LOAD_STEP,
    over_seeds,
    rate_axis,
    rising_load,
    runs,
    summaries,
    with_goodput_ratio,
    with_rate,
)
from cascade.figures.setup import Setup

TITLE = "Figure 14. Goodput and SLO violations as the load rises"
HAS_OPERATING_POINT = True


def tabulate(setup: Setup) -> Numbers:
    is_reference = (pl.col("policy") == setup.baseline) & IS_LIGHTEST
    table = with_goodput_ratio(with_rate(summaries(runs(setup, rising_load))), is_reference)
    return Numbers(over_seeds(table, LOAD_STEP, "goodput_ratio", "violation_rate"))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    axis = plotting.times(f"Goodput ÷ {setup.baseline} at the least load")
    goodput = plotting.lines(rate_axis(), "goodput_ratio", axis, setup.policies)
    violations = plotting.lines(rate_axis(), "violation_rate", plotting.percent("SLO violations"), setup.policies)
    columns = (plotting.panels(layers, numbers.table, None, 340, 240) for layers in (goodput, violations))
    return alt.hconcat(*(column.resolve_scale(x="independent") for column in columns))


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    heaviest = table.filter(IS_HEAVIEST)
    return (
        f"At {span(heaviest['qps'], '{:.3g}'.format)} requests a second, goodput against {setup.baseline} at the least "
        f"load is {by_policy(heaviest, 'goodput_ratio', ratio)}. "
        f"Violations there are {by_policy(heaviest, 'violation_rate')}."
    )


def measure(table: pl.DataFrame, subject: str) -> Measures:
    lightest, heaviest = table.filter(IS_QWEN, IS_LIGHTEST), table.filter(IS_QWEN, IS_HEAVIEST)
    return {
        "close-at-32-qps": each(lightest, "goodput_ratio", pl.col("policy").is_in(["edf", "sjf", subject])),
        "fcfs-goodput-at-48-qps": each(heaviest, "goodput_ratio", IS_BLIND),
        "fcfs-violations-at-48-qps": each(heaviest, "violation_rate", IS_BLIND),
        "sjf-goodput-at-48-qps": each(heaviest, "goodput_ratio", policy="sjf"),
        "sjf-violations-at-48-qps": each(heaviest, "violation_rate", policy="sjf"),
        "cascade-goodput-at-48-qps": each(heaviest, "goodput_ratio", policy=subject),
        "cascade-violations-at-48-qps": each(heaviest, "violation_rate", policy=subject),
    }
