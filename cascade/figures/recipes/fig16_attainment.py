"""Figure 16: SLO attainment by class."""

import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.marks import Chart
from cascade.figures.recipe import Measures, Numbers, by_policy, leads
from cascade.figures.runs import CLUSTER, SERIES, over_seeds, runs
from cascade.figures.setup import Setup

TITLE = "Figure 16. SLO attainment by class"
HAS_OPERATING_POINT = True


def tabulate(setup: Setup) -> Numbers:
    rows = [
        {**labels, "class": name, "attainment_rate": 1 - rate}
        for labels, outcome in runs(setup)
        for name, rate in outcome["summary"]["violation_rate_by_class"].items()
    ]
    return Numbers(over_seeds(pl.DataFrame(rows), [*SERIES, "class"], "attainment_rate"))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    y = plotting.percent("Requests that meet their SLO", domain=[0, 1])
    bars = plotting.bars(plotting.along("class", "Class"), "attainment_rate", y, setup.policies)
    return plotting.panels(bars, numbers.table, "model", 270, 220)


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    worst = table.group_by(SERIES, maintain_order=True).agg(pl.min("attainment_rate"))
    return f"The worst-served class meets its SLO for {by_policy(worst, 'attainment_rate')}."


def measure(table: pl.DataFrame, subject: str) -> Measures:
    return {"best-in-every-class": leads(table, subject, pl.col("attainment_rate"), *CLUSTER, "class")}
