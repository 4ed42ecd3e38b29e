"""The what-if's panels: nine, and three more for two pools. A pinned run is pale and dashed beside the present one."""

from collections import defaultdict
from typing import Any, NamedTuple

import altair as alt
import numpy as np
import polars as pl

from cascade.charts.rendering import policy_colour
from cascade.result import CAUSES, LENGTH_BINS
from cascade.runs.simulation import Comparison, Result
from cascade.widgets.parts import Datasets

LINKS = {"NVMe": "nvme_link", "DRAM": "dram_link", "Between nodes": "remote_link"}
NOW, PINNED = "now", "pinned"

_WIDTH, _HEIGHT = 215, 130
_SHARES = np.linspace(0, 1, 101)
_MOST_CLASSES = 8


class Run(NamedTuple):
    comparison: Comparison
    usage: dict[str, pl.DataFrame]  # by policy


def datasets(runs: dict[str, Run], link: str) -> Datasets:
    rows: Datasets = defaultdict(list)
    for label, run in runs.items():
        for policy, result in run.comparison.items():
            series = {"policy": policy, "run": label, "series": f"{policy}, {label}"}
            usage = run.usage[policy].with_columns(minutes=pl.col("time_s") / 60)
            over_time = {"usage": usage.select("minutes", "waiting", "hbm", link=LINKS[link]).to_dicts()}
            if result.scenario.prefill_instances:
                over_time["pools"] = usage.select("minutes", "prefill_pool", "handoff_link", "decode_pool").to_dicts()
            for name, own in {**_rows_of(result), **over_time}.items():
                rows[name] += [{**series, **row} for row in own]
    return {**rows, "target": [{"ratio": 1}]}


def _rows_of(result: Result) -> Datasets:
    def bars(values: Any) -> list[dict[str, Any]]:
        return [{"group": group, "value": value} for group, value in values if value is not None]

    summary = result.summary
    ratios = (
        result.requests.filter(~pl.col("warmup"))
        .select(pl.col("ttft_s") / pl.col("ttft_slo_s"))
        .to_series()
        .drop_nulls()
    )
    quantiles = np.quantile(ratios.to_numpy(), _SHARES).tolist() if len(ratios) else []
    causes = summary["violations_by_cause"]
    return {
        "goodput": bars([("good", summary["goodput_tokens_per_s"]), ("offered", summary["offered_tokens_per_s"])]),
        "fairness": bars([("by length", summary["jain_index"]), ("by class", summary["jain_index_by_class"])]),
        "causes": bars((cause, causes[cause] / summary["requests"]) for cause in CAUSES if causes[cause]),
        "lengths": bars(zip(LENGTH_BINS, summary["violation_rate_by_length"], strict=True)),
        "classes": bars(list(summary["violation_rate_by_class"].items())[:_MOST_CLASSES]),
        "ttft": [{"share": share, "ratio": ratio} for share, ratio in zip(_SHARES.tolist(), quantiles, strict=False)],
    }


def template(policies: tuple[str, ...], has_pin: bool, link: str, has_two_pools: bool) -> Any:
    runs = [NOW, PINNED] if has_pin else [NOW]
    legend = alt.Legend(title=None, orient="top") if has_pin else None
    colour = policy_colour(policies).legend(title=None, orient="top")
    paleness = alt.Opacity("run:N", scale=alt.Scale(domain=runs, range=[1, 0.4]), legend=legend)
    order = [f"{policy}, {run}" for policy in policies for run in reversed(runs)]

    def panel(name: str, title: str) -> alt.Chart:
        return alt.Chart(alt.NamedData(name), title=alt.Title(title, fontSize=12), width=_WIDTH, height=_HEIGHT)

    def bars(name: str, title: str, unit: str, form: str, angle: int = 0) -> Any:
        return (
            panel(name, title)
            .mark_bar()
            .encode(
                alt.X("group:N", title=None, sort=None, axis=alt.Axis(labelAngle=angle, labelLimit=70)),
                alt.XOffset("series:N", sort=order),
                alt.Y("value:Q", title=unit, axis=alt.Axis(format=form)),
                colour,
                paleness,
                tooltip=["series:N", "group:N", alt.Tooltip("value:Q", format=".4~r")],
            )
        )

    def lines(name: str, title: str, x: alt.X, y: alt.Y) -> Any:
        dashes = alt.StrokeDash("run:N", scale=alt.Scale(domain=runs, range=[[1, 0], [4, 3]]), legend=None)
        return panel(name, title).mark_line(strokeWidth=1.5).encode(x, y, colour, paleness, dashes)

    time, percent = alt.X("minutes:Q", title="Time (min)"), alt.Axis(format="%")
    ratio = alt.X(
        "ratio:Q",
        title="TTFT ÷ its target",
        scale=alt.Scale(type="log"),
        axis=alt.Axis(format="~g", tickCount=5, labelOverlap=True, labelSeparation=4),
    )
    target = alt.Chart(alt.NamedData("target")).encode(x="ratio:Q")
    slo = target.mark_rule(strokeDash=[4, 4]) + target.mark_text(text="SLO", align="left", dx=3, y=_HEIGHT - 8)

    def of_pools(field: str, title: str, unit: str) -> Any:
        """All on one scale, so that the bottleneck is the one at the top."""
        whole = alt.Scale(domain=[0, 1], clamp=True)
        return lines("pools", title, time, alt.Y(f"{field}:Q", title=unit, axis=percent, scale=whole))

    pools = [
        of_pools("prefill_pool", "Prefill pool", "Busy"),
        of_pools("handoff_link", "Links between the pools", "Busy"),
        of_pools("decode_pool", "Decode pool", "Room that decodes hold"),
    ]
    panels = [
        *pools * has_two_pools,
        bars("goodput", "Goodput", "Output tokens/s", "~s"),
        bars("fairness", "Fairness", "Jain's index", ".1f"),
        bars("causes", "Violations by cause", "Of all requests", "~%", -30),
        bars("lengths", "Violations by input length", "Of the bin", "~%", -30),
        bars("classes", "Violations by class", "Of the class", "~%", -30),
        lines("ttft", "Time to first token", ratio, alt.Y("share:Q", title="At or below", axis=percent)) + slo,
        lines("usage", "Queue", time, alt.Y("waiting:Q", title="Requests waiting", axis=alt.Axis(format="~s"))),
        lines("usage", "HBM", time, alt.Y("hbm:Q", title="Held by running requests", axis=percent)),
        lines("usage", f"Links: {link}", time, alt.Y("link:Q", title="Busy", axis=percent)),
    ]
    return alt.concat(*panels, columns=3).resolve_scale(xOffset="independent")
