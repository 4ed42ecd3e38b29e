"""What the guardband, a wrong estimator and the Tier-2 share do to violations, and to Tier-2."""

import altair as alt
import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.labels import duration
from cascade.charts.marks import Chart
from cascade.figures.recipe import Numbers, by_policy
from cascade.figures.runs import SERIES, Labels, over_seeds, runs, summaries
from cascade.figures.setup import Setup
from cascade.scenario import Scenario

TITLE = "Study. The guardband, a wrong estimator, and Tier-2"
HAS_OPERATING_POINT = True

_KNOBS = {
    "guardband": ("Guardband γ", (1, 1.25, 1.5, 2, 3)),
    "estimator_bias": ("Predicted time ÷ true time", (0.5, 0.75, 1, 1.25, 1.5)),
    "tier2_share": ("Tier-2 share", (0, 0.001, 0.01, 0.1)),
}


def tabulate(setup: Setup) -> Numbers:
    def turned(cluster: Scenario) -> list[tuple[Labels, Scenario]]:
        return [
            ({"field": field, "value": f"{value:g}"}, cluster.replace(**{field: value}))
            for field, (_, values) in _KNOBS.items()
            for value in values
        ]

    table = summaries(runs(setup, turned)).rename({"tier2_fraction": "tier2_request_share"})
    columns = ("violation_rate", "tier2_request_share", "tier2_wait_p50_s", "tier2_wait_p99_s")
    return Numbers(over_seeds(table, [*SERIES, "field", "value"], *columns))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    axes = {
        "violation_rate": plotting.percent("SLO violations"),
        "tier2_request_share": plotting.percent("Requests sent to Tier-2"),
        "tier2_wait_p50_s": {"title": "Their median wait (s)"},
    }

    def panel(field: str, column: str) -> Chart:
        lines = plotting.lines(plotting.along("value", _KNOBS[field][0]), column, axes[column], setup.policies)
        return plotting.panels(lines, numbers.table.filter(field=field), None, 250, 150)

    rows = (alt.hconcat(*(panel(field, column) for field in _KNOBS)) for column in axes)
    return alt.vconcat(*(row.resolve_scale(y="shared") for row in rows))


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    ranges = (
        f"As {field} goes from {values[0]:g} to {values[-1]:g}, violations are "
        f"{by_policy(table.filter(field=field), 'violation_rate')}."
        for field, (_, values) in _KNOBS.items()
    )
    usual = table.filter(field="estimator_bias", value="1")
    return (
        f"{' '.join(ranges)} With nothing changed, the share of requests sent to Tier-2 is "
        f"{by_policy(usual, 'tier2_request_share')}. "
        f"Their median wait is {by_policy(usual, 'tier2_wait_p50_s', duration)}."
    )
