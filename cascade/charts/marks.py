"""The marks and layouts that the figures share. Each expects the columns of `over_seeds`."""

import math
from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from cascade.charts.rendering import policy_colour

Chart = Any  # Altair's compound charts share no useful type

_INK = "#333333"


def along(field: str, title: str | None, *, angle: int = 0) -> alt.X:
    """Categories in the table's order."""
    return alt.X(f"{field}:N", title=title, sort=None, axis=alt.Axis(labelAngle=angle, labelLimit=240, ticks=False))


def percent(title: str, **scale: Any) -> dict[str, Any]:
    return {"title": title, "axis": alt.Axis(format="~%", tickCount=5), "scale": alt.Scale(**scale)}


def times(title: str) -> dict[str, Any]:
    return {"title": title, "axis": alt.Axis(labelExpr="format(datum.value, '~g') + '×'", tickCount=5)}


def decades(title: str, values: pl.Series, *, with_zero: bool = False, most_ticks: int = 7) -> dict[str, Any]:
    """A logarithmic axis for these values, with ticks at powers of ten."""
    logs = np.log10(values.filter(values > 0).to_numpy()) if (values > 0).any() else np.zeros(1)
    least, most = 1 if with_zero else logs.min() - 0.15, max(logs.max(), logs.min() + 0.7) + 0.15
    powers = range(math.ceil(least), math.floor(most) + 1)
    stride = math.ceil(len(powers) / most_ticks) or 1
    ticks = [0.0] * with_zero + [10.0**power for power in powers if power % stride == 0]
    domain = [0 if with_zero else 10**least, 10**most]
    scale = alt.Scale(type="symlog" if with_zero else "log", domain=domain, nice=False, clamp=True)
    return {"title": title, "scale": scale, "axis": alt.Axis(values=ticks, format=",~r", labelFlush=False)}


def side_by_side(policies: Sequence[str]) -> alt.XOffset:
    return alt.XOffset("policy:N", scale=alt.Scale(domain=list(policies)))


def bars(x: alt.X, field: str, y: dict[str, Any], policies: Sequence[str]) -> Chart:
    """A bar for each policy, with its interval."""
    base = alt.Chart().encode(x, side_by_side(policies))
    bar = base.mark_bar().encode(alt.Y(f"{field}:Q", stack=None, **y), policy_colour(policies))
    return bar + _interval(base.mark_rule(color=_INK), field)


def dots(x: alt.X, field: str, y: dict[str, Any], policies: Sequence[str]) -> Chart:
    """The same for an axis that does not start at zero, where a bar would mislead."""
    base = alt.Chart().encode(x, side_by_side(policies), policy_colour(policies))
    return markers(base, policies).encode(alt.Y(f"{field}:Q", **y)) + _interval(base.mark_rule(), field)


def row_of(field: str, order: Sequence[str], *, is_labelled: bool = True) -> alt.Y:
    axis = alt.Axis(ticks=False, labelLimit=400, labelPadding=6, labels=is_labelled, grid=True, tickBand="extent")
    return alt.Y(f"{field}:N", title=None, scale=alt.Scale(domain=list(order)), axis=axis)


def policy_rows(field: str, x: dict[str, Any], policies: Sequence[str], *, row: alt.Y | None = None) -> Chart:
    """Level bars, for when the policies are too many to tell apart by a legend."""
    base = alt.Chart().encode(row or row_of("policy", policies))
    bar = base.mark_bar().encode(alt.X(f"{field}:Q", stack=None, **x), policy_colour(policies).legend(None))
    known = base.mark_rule(color=_INK).transform_filter(f"isValid(datum.{field}_low)")
    return bar + known.encode(alt.X(f"{field}_low:Q"), alt.X2(f"{field}_high:Q"))


def policy_dots(field: str, x: dict[str, Any], policies: Sequence[str], row: alt.Y) -> Chart:
    """A row for each case, with a marker for each policy."""
    offset = alt.YOffset("policy:N", scale=alt.Scale(domain=list(policies)))
    base = alt.Chart().encode(row, offset, alt.X(f"{field}:Q", **x), policy_colour(policies))
    return markers(base, policies, 55)


def lines(x: alt.X, field: str, y: dict[str, Any], policies: Sequence[str], *, marked: bool = True) -> Chart:
    """A line for each policy, in a band for its interval."""
    base = alt.Chart().encode(x, policy_colour(policies))
    value = alt.Y(f"{field}:Q", stack=None, **y)
    # EDF often coincides with FCFS, which is drawn first and wider so that it still shows.
    width = alt.when(policy="fcfs").then(alt.value(3.8)).otherwise(alt.value(1.8))
    band = base.mark_area(opacity=0.15).encode(color=policy_colour(policies))
    drawn = _interval(band, field) + base.mark_line().encode(value, strokeWidth=width)
    return drawn + markers(base, policies).encode(value) if marked else drawn


def markers(base: alt.Chart, policies: Sequence[str], size: int = 45) -> Chart:
    """A shape for each policy too, so that those which coincide can be told apart, in grey print as well."""
    shape = alt.Shape("policy:N", title="Policy", scale=alt.Scale(domain=list(policies)))
    return base.mark_point(filled=True, opacity=1, size=size).encode(shape)


def guide(field: str, label: str, *, vertical: bool = False, at_right: bool = False) -> Chart:
    """A dashed line at a column's value, such as an SLO."""
    base = alt.Chart().transform_aggregate(rows="count()", groupby=[field])
    base = base.encode(alt.X(f"{field}:Q")) if vertical else base.encode(alt.Y(f"{field}:Q"))
    rule = base.mark_rule(strokeDash=[4, 3], color=_INK)
    place: dict[str, Any] = {"y": 8, "dx": 4} if vertical else {"x": "width" if at_right else 3, "dy": -7}
    return rule + base.mark_text(text=label, align="right" if at_right else "left", fontSize=10, color=_INK, **place)


def level(value: float, *, vertical: bool = False) -> Chart:
    rule = alt.Chart().transform_aggregate(rows="count()").mark_rule(color=_INK, strokeDash=[4, 3])
    return rule.encode(x=alt.datum(value)) if vertical else rule.encode(y=alt.datum(value))


def panels(
    layers: Chart, table: pl.DataFrame, across: str | None, width: int, height: int = 190, *, down: Sequence[str] = ()
) -> Chart:
    """Side by side for each value of a column. Whatever else differs, of `down` or else the cluster, makes the rows."""
    differing = [name for name in down or ("model", "trace") if name != across and table[name].n_unique() > 1]
    header = alt.Header(labelFontSize=12, labelFontWeight="bold", labelLimit=400, labelPadding=4)
    facets: dict[str, Any] = {}
    if across:
        order = table[across].unique(maintain_order=True).to_list()
        facets["column"] = alt.Column(f"{across}:N", title=None, sort=order, header=header)
    if differing:
        table = table.with_columns(panel=pl.concat_str(differing, separator=", "))
        order = table["panel"].unique(maintain_order=True).to_list()
        facets["row"] = alt.Row("panel:N", title=None, sort=order, header=header)
    sized = layers.properties(width=width, height=height)
    return sized.facet(data=table, spacing=16, **facets) if facets else alt.vconcat(sized, data=table)


def finished(chart: Chart, title: str, subtitle: Sequence[str]) -> Chart:
    heading = alt.Title(title, subtitle=list(subtitle), anchor="start", fontSize=15, subtitleColor="#555555", offset=12)
    return (
        chart.properties(title=heading, padding=12)
        .configure_view(stroke=None)
        .configure_axis(
            gridColor="#e8e8e8", titleFontWeight="normal", titleFontSize=12, labelFontSize=11, titlePadding=8
        )
        .configure_legend(orient="bottom", titleOrient="left", labelFontSize=12, symbolOpacity=1, labelLimit=400)
    )


def _interval(marked: Chart, field: str) -> Chart:
    known = marked.transform_filter(f"isValid(datum.{field}_low)")
    return known.encode(alt.Y(f"{field}_low:Q"), alt.Y2(f"{field}_high:Q"))
