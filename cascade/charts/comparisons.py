"""Charts that set policies side by side."""

from collections.abc import Iterator

import altair as alt
import numpy as np
import polars as pl

from cascade.charts.labels import deployment_label, trace_label
from cascade.charts.rendering import policy_colour
from cascade.result import LENGTH_BINS, Result
from cascade.runs.comparison import Comparison

_WIDTH, _HEIGHT = 520, 260
_CURVE_POINTS = 200


def violations_by_length(comparison: Comparison) -> alt.Chart:
    """Who pays: each policy's violation rate in the six bins of input length."""
    rates = pl.DataFrame(
        {"policy": policy, "length_bin": name, "violation_rate": rate}
        for policy, result in comparison.items()
        for name, rate in zip(LENGTH_BINS, result.summary["violation_rate_by_length"], strict=True)
        if rate is not None
    )
    chart: alt.Chart = (
        alt.Chart(rates, title=_title("SLO violations by input length", comparison), width=_WIDTH, height=_HEIGHT)
        .mark_bar()
        .encode(
            alt.X(
                "length_bin:N",
                title="Input length (percentile)",
                sort=LENGTH_BINS,
                axis=alt.Axis(labelAngle=0),
            ),
            alt.XOffset("policy:N", sort=list(comparison)),
            alt.Y("violation_rate:Q", title="Requests that miss their SLO", axis=alt.Axis(format="%")),
            policy_colour(comparison),
        )
    )
    return chart


def ttft_distribution(comparison: Comparison, simulated: Comparison | None = None) -> alt.LayerChart:
    """How late is late: TTFT as a multiple of each request's own target, so that all classes share one SLO line.

    If the comparison was measured, the `simulated` one is laid over it in dashes.
    """
    shares = np.linspace(0, 1, _CURVE_POINTS + 1)
    curves = []
    for origin, policy, result in _results(comparison, simulated):
        ratios = result.requests.filter(~pl.col("warmup")).select(pl.col("ttft_s") / pl.col("ttft_slo_s")).drop_nulls()
        if len(ratios):
            curves.append(
                pl.DataFrame({"policy": policy, "share": shares, "ratio": np.quantile(ratios, shares), **origin})
            )
    dashes = [alt.StrokeDash("origin:N", title=None, scale=alt.Scale(range=[[1, 0], [5, 3]]))] if simulated else []
    lines = (
        alt.Chart(pl.concat(curves) if curves else pl.DataFrame())
        .mark_line()
        .encode(
            alt.X("ratio:Q", title="TTFT ÷ its target", scale=alt.Scale(type="log"), axis=alt.Axis(format="~g")),
            alt.Y("share:Q", title="Requests at or below", axis=alt.Axis(format="%")),
            policy_colour({**comparison, **(simulated or {})}),
            *dashes,
        )
    )
    target = alt.Chart(pl.DataFrame({"ratio": [1.0]})).encode(x="ratio:Q")
    label = target.mark_text(text="SLO", align="left", dx=4, y=_HEIGHT - 10)
    title = _title("Time to first token", comparison)
    return alt.LayerChart(
        layer=[lines, target.mark_rule(strokeDash=[4, 4]), label], title=title, width=_WIDTH, height=_HEIGHT
    )


def _results(comparison: Comparison, simulated: Comparison | None) -> Iterator[tuple[dict[str, str], str, Result]]:
    for policy, result in comparison.items():
        yield {"origin": "measured"} if simulated else {}, policy, result
    for policy, result in (simulated or {}).items():
        yield {"origin": "simulated"}, policy, result


def _title(text: str, comparison: Comparison) -> alt.Title:
    result = next(iter(comparison.values()))
    return alt.Title(text, subtitle=f"{trace_label(result)}, {deployment_label(result)}", anchor="start")
