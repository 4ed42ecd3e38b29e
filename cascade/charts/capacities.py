"""The runs behind a capacity plan."""

import altair as alt
import polars as pl

from cascade.charts.labels import cluster_name, trace_name
from cascade.charts.rendering import policy_colour
from cascade.runs.capacity import Capacity

_WIDTH, _HEIGHT = 300, 220


def attainment(plan: Capacity) -> alt.HConcatChart:
    """A line for each policy and seed, against both thresholds."""
    x = alt.X(
        f"{plan.find}:Q",
        title=plan.find.capitalize(),
        scale=alt.Scale(zero=False),
        axis=alt.Axis(tickMinStep=1 if plan.find == "instances" else 0),
    )

    def panel(column: str, title: str, threshold: float) -> alt.LayerChart:
        y = alt.Y(f"{column}:Q", title=title, axis=alt.Axis(format="%"), scale=alt.Scale(domain=[0, 1]))
        lines = alt.Chart(plan.runs).mark_line(point=True, strokeWidth=1.5)
        needed = alt.Chart(pl.DataFrame({column: [float(threshold)]})).mark_rule(strokeDash=[4, 4]).encode(y)
        layers = [lines.encode(x, y, policy_colour(plan.table["policy"]), alt.Detail("seed:N")), needed]
        return alt.LayerChart(layer=layers, width=_WIDTH, height=_HEIGHT)

    provenance, scenario = plan.provenance, plan.scenario
    trace = trace_name(provenance["trace"], provenance["stand_in"], scenario)
    return alt.HConcatChart(
        hconcat=[
            panel("attainment", "Of all requests", plan.thresholds.overall),
            panel("worst_bin_attainment", "Of the worst bin of length", plan.thresholds.by_length),
        ],
        title=alt.Title(
            "Requests that meet their SLO", subtitle=f"{trace}, {cluster_name(scenario, provenance)}", anchor="start"
        ),
    )
