"""Figure 13: the same load on fewer instances."""

import altair as alt
import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.labels import ratio
from cascade.charts.marks import Chart
from cascade.figures.recipe import IS_BLIND, IS_QWEN, Measures, Numbers, by_policy, each, overall
from cascade.figures.runs import CLUSTER, Labels, over_seeds, runs, summaries, with_goodput_ratio
from cascade.figures.setup import Setup
from cascade.scenario import Scenario

TITLE = "Figure 13. The same load on fewer instances"
HAS_OPERATING_POINT = True

_MOST_REMOVED = 2
_IS_SMALLEST = pl.col("instances") == pl.min("instances").over(CLUSTER)


def tabulate(setup: Setup) -> Numbers:
    def smaller(cluster: Scenario) -> list[tuple[Labels, Scenario]]:
        sizes = range(cluster.instances, max(0, cluster.instances - _MOST_REMOVED - 1), -1)
        return [({"instances": n, "gpus": n * cluster.tensor_parallel}, cluster.replace(instances=n)) for n in sizes]

    is_reference = (pl.col("policy") == setup.baseline) & (pl.col("instances") == pl.max("instances"))
    table = with_goodput_ratio(summaries(runs(setup, smaller)), is_reference)
    return Numbers(over_seeds(table, [*CLUSTER, "instances", "gpus", "policy"], "goodput_ratio", "violation_rate"))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    table = numbers.table.with_columns(size=pl.format("{} ({})", "instances", "gpus"))
    sizes = plotting.along("size", "Instances (GPUs)")
    goodput = plotting.bars(
        sizes, "goodput_ratio", plotting.times(f"Goodput ÷ {setup.baseline} at full size"), setup.policies
    )
    violations = plotting.bars(sizes, "violation_rate", plotting.percent("SLO violations"), setup.policies)
    rows = (plotting.panels(layers, table, "model", 300) for layers in (goodput + plotting.level(1), violations))
    return alt.vconcat(*(row.resolve_scale(x="independent", xOffset="independent") for row in rows))


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    smallest = table.filter(_IS_SMALLEST)
    return (
        f"On the smallest clusters, goodput against {setup.baseline} at full size is "
        f"{by_policy(smallest, 'goodput_ratio', ratio)}. Violations there are {by_policy(smallest, 'violation_rate')}."
    )


def measure(table: pl.DataFrame, subject: str) -> Measures:
    smallest, gpus = table.filter(_IS_SMALLEST), pl.col("gpus")
    saved = (1 - gpus.filter(pl.col("goodput_ratio") >= 1).min() / gpus.max()).fill_null(0)
    return {
        "fcfs-goodput-when-small": each(smallest, "goodput_ratio", IS_BLIND),
        "fcfs-violations-when-small": each(smallest, "violation_rate", IS_BLIND),
        "cascade-goodput-when-small": each(smallest, "goodput_ratio", IS_QWEN, policy=subject),
        "cascade-violations-when-small": each(smallest, "violation_rate", IS_QWEN, policy=subject),
        "fewer-gpus": overall(table, saved, IS_QWEN, policy=subject),
    }
