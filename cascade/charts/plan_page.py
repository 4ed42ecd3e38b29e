"""A plan's chart of cost against latency, and its page for someone who does not run Cascade."""

from typing import Any

import altair as alt
import polars as pl

import cascade
from cascade.charts import marks, rendering
from cascade.charts.labels import targets_note, wrapped
from cascade.charts.plan_table import commands_as_html, page_of_plan, row_names, stress_label, workload_line
from cascade.charts.tables import as_html, escape
from cascade.result import PlanRecord

_WIDTH, _HEIGHT = 360, 260
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<title>Deployment plan</title>
<style>
body {{ margin: 0 auto; max-width: 62rem; padding: 1.5rem; font: 16px/1.5 system-ui, sans-serif; color: #1d2227; }}
table {{ border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; }}
h2 {{ font-size: 1.2rem; margin-top: 2rem; }}
pre {{ padding: .8rem; background: #f4f5f7; font-size: .8rem; }}
li {{ font-size: .9rem; }}
</style>
</head>
<body>
<h1>Deployment plan</h1>
{table}
<p>TTFT is the wait for the first token of a reply, and TPOT the time for each later one. Nine requests in ten do
better than p90. These figures are simulated by Cascade {version}, and not measured.
Try a deployment before you commit to it.</p>
<h2>What more money buys</h2>
{chart}
<h2>What this rests on</h2>
<ul>{notes}</ul>
<h2>Commands</h2>
{commands}
</body>
</html>
"""


def cost_against_latency(plan: PlanRecord) -> marks.Chart:
    """Each deployment of a `plan`, and the same with fewer and more instances, under the load with headroom."""
    names, is_priced = row_names(plan.scenarios), plan.rows[0]["cost_per_month"] is not None
    x = alt.X("cost:Q", title="Cost a month" if is_priced else "GPUs", scale=alt.Scale(zero=False, padding=12))
    scale = alt.Scale(domain=names, range=list(rendering.PALETTE))
    colour = alt.Color("deployment:N", title=None, scale=scale, legend=alt.Legend(columns=3))

    def panel(metric: str) -> marks.Chart:
        column, targets = f"{metric}_p90_s", {each[f"{metric}_s"] for each in plan.provenance["slo"].values()}
        table = plan.curves.drop_nulls(column).with_columns(target=pl.lit(min(targets)))
        span = pl.Series([*table[column], *targets], dtype=pl.Float64)
        y = alt.Y(f"{column}:Q", **_logarithmic(f"{metric.upper()}, p90 (s)", span))
        base = alt.Chart().encode(x.axis(tickCount=5, tickMinStep=1), y, colour)
        layers = [
            base.mark_line(strokeWidth=1.2),
            base.mark_point(shape="cross", angle=45, filled=True, size=55, opacity=1).transform_filter(passes=False),
            base.mark_circle(size=35, opacity=1).transform_filter(passes=True),
            base.mark_point(size=200, strokeWidth=2, opacity=1).transform_filter(is_answer=True),
            *([marks.guide("target", "SLO", at_right=True)] if len(targets) == 1 else []),
        ]
        return alt.layer(*layers, data=table).properties(width=_WIDTH, height=_HEIGHT)

    subtitle = wrapped(
        f"{workload_line(plan)}. {targets_note(plan.provenance)}",
        f"Simulated with {stress_label(plan)}. Rings are the answers. Crosses fail the service rule.",
        width=160,
    )
    return marks.finished(alt.hconcat(panel("ttft"), panel("tpot")), "Cost against latency", subtitle)


def _logarithmic(title: str, seconds: pl.Series) -> dict[str, Any]:
    """With ticks at 1, 2 and 5, since these often span less than a factor of ten."""
    least, most = seconds.to_numpy().min() / 1.3, seconds.to_numpy().max() * 1.3
    steps = (1, 2, 5) if most < 1000 * least else (1,)
    ticks = [tick for power in range(-4, 6) for step in steps if least <= (tick := step * 10.0**power) <= most]
    scale = alt.Scale(type="log", domain=[least, most], nice=False)
    return {"title": title, "scale": scale, "axis": alt.Axis(values=ticks, format=",~r")}


def chart_as_html(plan: PlanRecord) -> str:
    return rendering.as_html(rendering.specification(cost_against_latency(plan)), "Cost against latency", 880)


def page(plan: PlanRecord) -> str:
    table = page_of_plan(plan)
    return _PAGE.format(
        table=as_html(table._replace(notes=[])),
        version=cascade.__version__,
        chart=chart_as_html(plan),
        notes="".join(f"<li>{escape(note)}</li>" for note in table.notes),
        commands=commands_as_html(plan),
    )
