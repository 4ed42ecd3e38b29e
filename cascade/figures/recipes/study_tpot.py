"""Violations by the target that was missed."""

import altair as alt
import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.marks import Chart
from cascade.figures.recipe import Numbers, by_policy
from cascade.figures.runs import SERIES, over_seeds, runs, summaries
from cascade.figures.setup import Setup

TITLE = "Study. Late first tokens, and slow later ones"
HAS_OPERATING_POINT = True

_AXES = {
    "ttft_violation_rate": "Missed the TTFT target",
    "tpot_violation_rate": "Missed the TPOT target",
    "rejected_share": "Rejected",
}


def tabulate(setup: Setup) -> Numbers:
    table = summaries(runs(setup)).with_columns(rejected_share=pl.col("rejected") / pl.col("requests"))
    return Numbers(over_seeds(table, SERIES, "violation_rate", *_AXES, "tpot_mean_s", "tpot_p99_s"))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    shown = (field for field in _AXES if field != "rejected_share" or numbers.table[field].sum() > 0)
    rows = (plotting.policy_rows(field, plotting.percent(_AXES[field]), setup.policies) for field in shown)
    return alt.vconcat(*(plotting.panels(bars, numbers.table, "model", 260, 16 * len(setup.policies)) for bars in rows))


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    return (
        f"The share of requests that miss their TTFT target is {by_policy(table, 'ttft_violation_rate')}. "
        f"For the TPOT target it is {by_policy(table, 'tpot_violation_rate')}."
    )
