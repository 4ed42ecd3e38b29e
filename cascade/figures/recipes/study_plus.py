"""What `cascade-plus` gains under overload, and what that costs."""

import altair as alt
import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.labels import duration, index, percent
from cascade.charts.marks import Chart
from cascade.figures.capacities import OVERLOAD, cases_of, geometric_mean, overloaded
from cascade.figures.recipe import Numbers, by_policy
from cascade.figures.runs import SERIES, over_seeds
from cascade.figures.setup import Setup

TITLE = "Study. What cascade-plus gains, and what it costs"
HAS_OPERATING_POINT = True
OWN_LOAD = f"at {OVERLOAD}× the first policy's fair capacity"


def tabulate(setup: Setup) -> Numbers:
    table = overloaded(setup, cases_of(setup)).rename({"tier2_fraction": "tier2_request_share"})
    gains = ("goodput_share", "violation_rate", "jain_index")
    costs = ("worst_class_violation_rate", "tier2_request_share", "tier2_wait_p50_s", "tier2_wait_p99_s")
    return Numbers(over_seeds(table, SERIES, *gains, *costs, "tpot_mean_s", "tpot_p99_s", "tpot_violation_rate"))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    axes = {
        "goodput_share": plotting.percent("Output tokens within SLO", domain=[0, 1]),
        "worst_class_violation_rate": plotting.percent("SLO violations of the worst-served class", domain=[0, 1]),
        "tier2_wait_p50_s": {"title": "Median wait in Tier-2 (s)"},
        "tpot_p99_s": {"title": "TPOT, p99 (s)", "axis": alt.Axis(tickCount=4)},
    }
    rows = (plotting.policy_rows(field, x, setup.policies) for field, x in axes.items())
    return alt.vconcat(*(plotting.panels(bars, numbers.table, "model", 260, 18 * len(setup.policies)) for bars in rows))


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    means = table.group_by("policy", maintain_order=True).agg(map(geometric_mean, ("goodput_share", "jain_index")))
    last_two = table.filter(pl.col("policy").is_in(setup.policies[-2:]))
    return (
        f"As geometric means, the share of offered output tokens within SLO is {by_policy(means, 'goodput_share')}. "
        f"Jain's index is {by_policy(means, 'jain_index', index)}. "
        f"The median wait in Tier-2 is {by_policy(last_two, 'tier2_wait_p50_s', duration)}. "
        f"TPOT at p99 is {by_policy(last_two, 'tpot_p99_s', duration)}. "
        f"The worst-served class violates {by_policy(last_two, 'worst_class_violation_rate', percent)}."
    )
