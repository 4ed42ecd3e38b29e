"""Simulated against measured."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import altair as alt
import polars as pl

from cascade import storage
from cascade.charts import rendering
from cascade.charts.rendering import PALETTE
from cascade.errors import printable
from cascade.runs.checks import METRICS, Check

_SIDE = 260
_MOST_DRAWN = 2000


def simulated_against_measured(checks: Sequence[Check]) -> alt.VConcatChart:
    """A row for each source. On the diagonal, the simulator is right."""
    rows = [
        alt.hconcat(
            *(_panel(check, metric) for metric in METRICS),
            title=alt.Title(printable(check.name), subtitle=f"{len(check.rows):,} {check.kind}", anchor="start"),
        )
        for check in checks
    ]
    return alt.VConcatChart(vconcat=rows, spacing=30, resolve={"scale": {"color": "independent"}})


def save_chart(chart: alt.VConcatChart, stem: Path) -> None:
    spec = rendering.specification(chart)
    storage.write_atomically(stem.with_suffix(".png"), rendering.as_png(spec))
    storage.write_atomically(stem.with_suffix(".svg"), rendering.as_svg(spec))


def _panel(check: Check, metric: str) -> alt.LayerChart:
    unit, per_s = ("ms", 1000) if metric == "tpot" else ("s", 1)
    labels = [name for name in ("hardware", "weights") if name in check.rows.columns]
    times = check.rows.select(
        *(pl.col(f"{origin}_{metric}_s").alias(origin) * per_s for origin in ("measured", "simulated")),
        group=pl.concat_str(labels, separator=", ") if labels else pl.lit(""),
    ).filter(pl.col("measured") > 0, pl.col("simulated") > 0)
    both = [*times["measured"], *times["simulated"]] or [1.0]
    ends = [min(both) / 1.15, max(both) * 1.15]
    is_wide = ends[1] > 30 * ends[0]
    scale = alt.Scale(type="log" if is_wide else "linear", domain=ends, nice=False, zero=False)
    ticks: dict[str, Any] = {"values": [10.0**power for power in range(-6, 7)]} if is_wide else {"tickCount": 6}
    axis = alt.Axis(format=",.6~g", **ticks)
    x = alt.X("measured:Q", title=f"Measured {metric.upper()} ({unit})", scale=scale, axis=axis)
    y = alt.Y("simulated:Q", title=f"Simulated {metric.upper()} ({unit})", scale=scale, axis=axis)
    colour = (
        alt.Color("group:N", title="GPU, weights", scale=alt.Scale(range=list(PALETTE)))
        if labels
        else alt.value(PALETTE[0])
    )
    points = alt.Chart(times.gather_every(1 + len(times) // _MOST_DRAWN)).mark_circle(size=22, opacity=0.65)
    diagonal = alt.Chart(pl.DataFrame({"measured": ends, "simulated": ends})).mark_line(color="#333333", strokeWidth=1)
    return alt.LayerChart(layer=[diagonal.encode(x, y), points.encode(x, y, color=colour)], width=_SIDE, height=_SIDE)
