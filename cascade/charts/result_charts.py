"""Charts of what runs produce: results side by side, a capacity plan, and checks against measurements."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from cascade.charts.capacity_table import searched_name, searched_workload
from cascade.charts.labels import cluster_name, setting, targets_note, wrapped
from cascade.charts.rendering import PALETTE, policy_colour
from cascade.errors import printable
from cascade.result import CHECKED_METRICS, LENGTH_BINS, MOST_LOST, CapacityRecord, Check, RunRecord

_WIDTH, _HEIGHT = 520, 260
_PANEL_WIDTH, _PANEL_HEIGHT = 240, 220
_SIDE = 260
_CURVE_POINTS = 200
_MOST_DRAWN = 2000

ByPolicy = Mapping[str, RunRecord]  # such as a Comparison


def violations_by_length(comparison: ByPolicy) -> alt.Chart:
    """Bars of each policy's SLO violation rate in the six bins of input length, from the result of `compare`."""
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


def ttft_distribution(comparison: ByPolicy, simulated: ByPolicy | None = None) -> alt.LayerChart:
    """The distribution of TTFT under each policy, from the result of `compare`.

    TTFT is divided by each request's own target, so that all classes share one SLO line. If `comparison` was measured
    on a server, pass its simulation as `simulated` to lay that over it in dashes.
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


def _results(comparison: ByPolicy, simulated: ByPolicy | None) -> Iterator[tuple[dict[str, str], str, RunRecord]]:
    for policy, result in comparison.items():
        yield {"origin": "measured"} if simulated else {}, policy, result
    for policy, result in (simulated or {}).items():
        yield {"origin": "simulated"}, policy, result


def _title(text: str, comparison: ByPolicy) -> alt.Title:
    result = next(iter(comparison.values()))
    return alt.Title(text, subtitle=wrapped(setting(result)), anchor="start")


def attainment(plan: CapacityRecord) -> alt.HConcatChart:
    """SLO attainment in each run of `capacity`: a line for each policy and seed, with the thresholds in dashes."""
    x = alt.X(
        f"{plan.find}:Q",
        title=searched_name(plan),
        scale=alt.Scale(zero=False),
        axis=alt.Axis(tickMinStep=0 if plan.find == "load" else 1, tickCount=5),
    )

    def panel(column: str, title: str, threshold: float) -> alt.LayerChart:
        scale = alt.Scale(type="sqrt") if column == "lost_rate" else alt.Scale(domain=[0, 1])
        y = alt.Y(f"{column}:Q", title=title, axis=alt.Axis(format="~%"), scale=scale)
        lines = alt.Chart(plan.runs).mark_line(point=True, strokeWidth=1.5)
        needed = alt.Chart(pl.DataFrame({column: [float(threshold)]})).mark_rule(strokeDash=[4, 4]).encode(y)
        layers = [lines.encode(x, y, policy_colour(plan.table["policy"]), alt.Detail("seed:N")), needed]
        return alt.LayerChart(layer=layers, width=_PANEL_WIDTH, height=_PANEL_HEIGHT)

    provenance, scenario = plan.provenance, plan.scenario
    about = f"{searched_workload(plan)}. {cluster_name(scenario, provenance)}. {targets_note(provenance)}"
    subtitle = wrapped(about, "A line for each policy, and each seed or resample.", width=160)
    return alt.HConcatChart(
        hconcat=[
            panel("worst_class_attainment", "Of the worst class", plan.thresholds.overall)
            if plan.rule == "service"
            else panel("attainment", "Of all requests", plan.thresholds.overall),
            panel("worst_bin_attainment", "Of the worst bin of length", plan.thresholds.by_length),
            panel("lost_rate", "Lost requests", MOST_LOST),
        ],
        title=alt.Title("Requests that meet their SLO", subtitle=subtitle, anchor="start"),
    )


def simulated_against_measured(checks: Sequence[Check]) -> alt.VConcatChart:
    """A row for each source. On the diagonal, the simulator is right."""
    rows = [
        alt.hconcat(
            *(_panel(check, metric) for metric in CHECKED_METRICS),
            title=alt.Title(printable(check.name), subtitle=f"{len(check.rows):,} {check.kind}", anchor="start"),
        )
        for check in checks
    ]
    return alt.VConcatChart(vconcat=rows, spacing=30, resolve={"scale": {"color": "independent"}})


def _panel(check: Check, metric: str) -> alt.LayerChart:
    unit, per_s = ("ms", 1000) if metric == "tpot" else ("s", 1)
    labels: list[str] = [name for name in ("hardware", "weights") if name in check.rows.columns]
    if "model" in check.rows.columns and check.rows["model"].n_unique() > 1:
        labels = ["model"]
    times = check.rows.select(
        *(pl.col(f"{origin}_{metric}_s").alias(origin) * per_s for origin in ("measured", "simulated")),
        group=pl.concat_str(labels, separator=", ") if labels else pl.lit(""),
    ).filter(pl.col("measured") > 0, pl.col("simulated") > 0)
    both = [*times["measured"], *times["simulated"]] or [1.0]
    ends = [min(both) / 1.15, max(both) * 1.15]
    is_wide = ends[1] > 100 * ends[0]
    scale = alt.Scale(type="log" if is_wide else "linear", domain=ends, nice=False, zero=False)
    ticks: dict[str, Any] = {"values": [10.0**power for power in range(-6, 7)]} if is_wide else {"tickCount": 6}
    axis = alt.Axis(format=",.6~g", **ticks)
    x = alt.X("measured:Q", title=f"Measured {metric.upper()} ({unit})", scale=scale, axis=axis)
    y = alt.Y("simulated:Q", title=f"Simulated {metric.upper()} ({unit})", scale=scale, axis=axis)
    colour = (
        alt.Color(
            "group:N", title="Model" if labels == ["model"] else "GPU, weights", scale=alt.Scale(range=list(PALETTE))
        )
        if labels
        else alt.value(PALETTE[0])
    )
    points = alt.Chart(times.gather_every(1 + len(times) // _MOST_DRAWN)).mark_circle(size=22, opacity=0.65)
    diagonal = alt.Chart(pl.DataFrame({"measured": ends, "simulated": ends})).mark_line(color="#333333", strokeWidth=1)
    return alt.LayerChart(layer=[diagonal.encode(x, y), points.encode(x, y, color=colour)], width=_SIDE, height=_SIDE)
