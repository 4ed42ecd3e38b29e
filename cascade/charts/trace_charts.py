"""A chart of what a trace holds."""

from typing import Any

import altair as alt
import polars as pl

from cascade.charts.labels import duration, short_name
from cascade.errors import printable
from cascade.traces import describing
from cascade.traces.describing import hit_rate_by_cache_size
from cascade.traces.trace import Trace

_WIDTH, _HEIGHT = 340, 190
_RANKS = (0, *range(1, 100), 99.5, 99.9, 100)
_SPELLS = 60
_SIZES_AN_OCTAVE = 3
# Okabe and Ito's again, in another order than the policies have them.
_CLASS_COLOURS = ("#000000", "#CC79A7", "#56B4E9", "#E69F00", "#009E73", "#0072B2", "#D55E00", "#999999")
_INK = "#444444"


def trace_overview(trace: Trace) -> alt.VConcatChart:
    """Draw a trace: its lengths by class, its arrival rate over time, and its prefix hit rate against cache size."""
    panels = [panel for panel in (_rate(trace), _hit_rate(trace)) if panel is not None]
    rows = [
        alt.hconcat(*(_lengths(trace, side) for side in ("input", "output"))),
        *([alt.hconcat(*panels)] if panels else []),
    ]
    unlisted = len(trace.class_names) - len(_CLASS_COLOURS)
    subtitle = f"{len(trace):,} requests" + f" over {duration(trace.duration_s)}" * trace.has_arrivals
    subtitle += f"; {unlisted:,} smaller classes are not drawn" if unlisted > 0 else ""
    return alt.VConcatChart(
        vconcat=rows, title=alt.Title(short_name(trace.name, trace.stand_in), subtitle=subtitle, anchor="start")
    )


def _lengths(trace: Trace, side: str) -> Any:
    classes = describing.busiest(trace.class_index, trace.class_names, len(_CLASS_COLOURS))
    tokens = getattr(trace, f"{side}_tokens")
    points = [
        {"class": printable(name), "tokens": length, "share": rank / 100}
        for name, number in classes.items()
        for rank, length in zip(
            _RANKS, describing.length_percentiles(tokens[trace.class_index == number], _RANKS), strict=True
        )
    ]
    scale = alt.Scale(domain=[*map(printable, classes)], range=_CLASS_COLOURS)
    return (
        alt.Chart(pl.DataFrame(points), width=_WIDTH, height=_HEIGHT)
        .mark_line(strokeWidth=1.5)
        .encode(
            _logarithmic("tokens", f"{side.capitalize()} length (tokens)"),
            alt.Y("share:Q", title="Requests up to that length", axis=alt.Axis(format="%")),
            alt.Color("class:N", title="Class", scale=scale),
            alt.Order("share:Q"),
        )
    )


def _rate(trace: Trace) -> Any:
    if (spells := describing.rate_over_time(trace, _SPELLS)).is_empty():
        return None
    x = alt.X("start_s:Q", title="Time (s)", scale=alt.Scale(nice=False), axis=alt.Axis(tickCount=6))
    bars = alt.Chart(spells, width=_WIDTH, height=_HEIGHT).mark_rect(color=_INK, opacity=0.7)
    return bars.encode(x, alt.X2("end_s:Q"), alt.Y("qps:Q", title="Requests a second"), alt.Y2Datum(0))


def _hit_rate(trace: Trace) -> Any:
    if (sizes := hit_rate_by_cache_size(trace, _SIZES_AN_OCTAVE)).is_empty():
        return None
    y = alt.Y("hit_rate:Q", title="Hit rate (dashed: ideal)", axis=alt.Axis(format="%"), scale=alt.Scale(domain=[0, 1]))
    curve = alt.Chart(sizes).mark_line(color=_INK, point=alt.OverlayMarkDef(color=_INK, size=10))
    ideal = alt.Chart(sizes.tail(1)).mark_rule(strokeDash=[4, 4]).encode(y)
    x = _logarithmic("cache_tokens", "One LRU cache of prompts (tokens)")
    return alt.LayerChart(layer=[curve.encode(x, y), ideal], width=_WIDTH, height=_HEIGHT)


def _logarithmic(column: str, title: str) -> alt.X:
    axis = alt.Axis(format="~s", values=[10**power for power in range(13)])
    return alt.X(f"{column}:Q", title=title, scale=alt.Scale(type="log"), axis=axis)
