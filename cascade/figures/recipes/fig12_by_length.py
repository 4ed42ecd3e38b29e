"""Figure 12: violations by input length."""

import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.marks import Chart
from cascade.figures.recipe import IS_BLIND, Measures, Numbers, by_policy, each
from cascade.figures.runs import SERIES, over_seeds, runs
from cascade.figures.setup import Setup
from cascade.result import LENGTH_BINS

TITLE = "Figure 12. SLO violations by input length"
HAS_OPERATING_POINT = True


def tabulate(setup: Setup) -> Numbers:
    rows = [
        {**labels, "length_bin": name, "violation_rate": rate}
        for labels, outcome in runs(setup)
        for name, rate in zip(LENGTH_BINS, outcome["summary"]["violation_rate_by_length"], strict=True)
        if rate is not None
    ]
    return Numbers(over_seeds(pl.DataFrame(rows), [*SERIES, "length_bin"], "violation_rate"))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    lengths = plotting.along("length_bin", "Input length (percentile)")
    bars = plotting.bars(lengths, "violation_rate", plotting.percent("SLO violations"), setup.policies)
    return plotting.panels(bars, numbers.table, "model", 330, 220)


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    ends = table.group_by(SERIES, maintain_order=True).agg(
        short=pl.first("violation_rate"), long=pl.last("violation_rate")
    )
    return f"The shortest prompts violate {by_policy(ends, 'short')}. The longest violate {by_policy(ends, 'long')}."


def measure(table: pl.DataFrame, subject: str) -> Measures:
    return {
        "fcfs-in-every-bin": each(table, "violation_rate", IS_BLIND),
        "sjf-on-the-shortest": each(table, "violation_rate", policy="sjf", length_bin=LENGTH_BINS[0]),
        "sjf-on-the-longest": each(table, "violation_rate", policy="sjf", length_bin=LENGTH_BINS[-1]),
        "cascade-in-every-bin": each(table, "violation_rate", policy=subject),
    }
