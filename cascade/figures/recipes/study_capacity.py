"""Fair capacity of every policy, at the scenario's chunk size and at its best."""

import altair as alt
import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.labels import ratio
from cascade.charts.marks import Chart
from cascade.figures.capacities import capacities, cases_of, geometric_mean
from cascade.figures.recipe import Numbers, by_policy
from cascade.figures.runs import SERIES, over_seeds
from cascade.figures.setup import Setup

TITLE = "Study. Fair capacity, against strong baselines"
HAS_OPERATING_POINT = True
OWN_LOAD = "at each policy's fair capacity"


def tabulate(setup: Setup) -> Numbers:
    table = capacities(setup, cases_of(setup), with_best_chunk=True)
    by = [*SERIES, "chunk", "chunk_size"]
    loads = over_seeds(table, by, "fair_capacity_load", "capacity_ratio", logarithmic=True)
    served = over_seeds(table, by, "goodput_share", "worst_class_violation_rate")
    return Numbers(loads.join(served, by, maintain_order="left"))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    x = plotting.times(f"Fair capacity ÷ {setup.baseline}")
    bars = plotting.policy_rows("capacity_ratio", x, setup.policies).transform_filter(chunk="own")
    best = alt.Chart().transform_filter(chunk="best").encode(plotting.row_of("policy", setup.policies))
    diamonds = best.mark_point(shape="diamond", filled=True, opacity=1, size=60, color="white", stroke="#333333")
    sizes = best.mark_text(align="left", dx=6, fontSize=10, x="width").encode(text="chunk_size:Q")
    layers = alt.layer(bars, plotting.level(1, vertical=True), diamonds.encode(x="capacity_ratio:Q"), sizes)
    key = alt.Title("A diamond marks the best chunk size, given at the right.", orient="bottom", fontWeight="normal")
    return alt.vconcat(
        plotting.panels(layers, numbers.table, "model", 260, 22 * len(setup.policies)).properties(title=key)
    )


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    def means(chunk: str) -> str:
        groups = table.filter(chunk=chunk).group_by("policy", maintain_order=True)
        figures = groups.agg(geometric_mean("capacity_ratio"), is_whole=pl.col("capacity_ratio").null_count() == 0)
        return "; ".join(
            f"{ratio(value) if is_whole else 'undefined'} under {policy}" for policy, value, is_whole in figures.rows()
        )

    last = table.filter(pl.col("policy").is_in(setup.policies[-2:]), chunk="own")
    return (
        f"As a geometric mean, fair capacity against {setup.baseline} is {means('own')}. "
        + (f"At each fixed-chunk policy's best chunk size it is {best}. " if (best := means("best")) else "")
        + "The measure counts requests, not tokens or classes: at its own fair capacity, the share of output tokens "
        f"within SLO is {by_policy(last, 'goodput_share')}. The worst-served class violates "
        f"{by_policy(last, 'worst_class_violation_rate')}."
    )
