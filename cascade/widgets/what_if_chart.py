"""The what-if's panels: the run over time, and then its totals. A pinned run is pale and dashed."""

from collections import defaultdict
from typing import Any, NamedTuple

import altair as alt
import numpy as np
import polars as pl

from cascade.charts.labels import MOST_CLASSES
from cascade.charts.rendering import policy_colour
from cascade.profiles.deployment import Deployment
from cascade.result import CAUSES, LENGTH_BINS
from cascade.runs.simulation import Comparison, Result
from cascade.widgets.parts import Datasets

LINKS = {"NVMe": "nvme_link", "DRAM": "dram_link", "Between nodes": "remote_link"}
NOW, PINNED = "now", "pinned"

_WIDTH, _HEIGHT, _COLUMNS = 195, 120, 4
_SHARES = np.linspace(0, 1, 101)
_STRETCHES, _FEWEST_IN_A_STRETCH = 60, 50


class Run(NamedTuple):
    comparison: Comparison
    usage: dict[str, pl.DataFrame]  # by policy
    deployment: Deployment


def datasets(runs: dict[str, Run], link: str) -> Datasets:
    rows: Datasets = defaultdict(list)
    for label, run in runs.items():
        for policy, result in run.comparison.items():
            series = {"policy": policy, "run": label, "series": f"{policy}, {label}"}
            usage = run.usage[policy].with_columns(minutes=pl.col("time_s") / 60)
            tiers = pl.col("dram", "nvme").fill_nan(None)
            over_time = {
                "usage": usage.select("minutes", "waiting", "hbm", tiers, link=LINKS[link]).to_dicts(),
                "arrivals": by_arrival(result).select("minutes", "per_s", "missed").to_dicts(),
            }
            if result.scenario.prefill_instances:
                over_time["pools"] = usage.select("minutes", "prefill_pool", "handoff_link", "decode_pool").to_dicts()
            for name, own in {**_rows_of(result), **over_time}.items():
                rows[name] += [{**series, **row} for row in own]
    return {**rows, "target": [{"ratio": 1}]}


def by_arrival(result: Result) -> pl.DataFrame:
    """Requests in equal stretches of time: their rate, the share of the measured ones that missed, and mostly why."""
    requests, is_measured = result.requests.select("arrival_s", "met_slo", "warmup", "cause"), ~pl.col("warmup")
    count = min(_STRETCHES, max(1, len(requests) // _FEWEST_IN_A_STRETCH))
    width_s = (requests["arrival_s"].to_numpy().max() or result.summary["window_s"]) / count
    stretches = requests.group_by(stretch=(pl.col("arrival_s") // width_s).clip(0, count - 1).cast(pl.Int64)).agg(
        per_s=pl.len() / width_s,
        missed=(~pl.col("met_slo")).filter(is_measured).mean(),
        cause=pl.col("cause").filter(is_measured).drop_nulls().mode().sort().first(),
    )
    from_s = pl.col("stretch") * width_s
    return (
        pl.DataFrame({"stretch": range(count)})
        .join(stretches, "stretch", "left", maintain_order="left")
        .with_columns(pl.col("per_s").fill_null(0), from_s=from_s, minutes=(from_s + width_s / 2) / 60)
    )


def parts_in_use(runs: dict[str, Run]) -> tuple[str, ...]:
    """Those that only some clusters have, and that get a panel."""
    keys = {"dram": "dram_kv_tokens", "nvme": "nvme_kv_tokens", "pools": "prefill_hbm_kv_tokens"}
    results = [result for run in runs.values() for result in run.comparison.values()]
    return tuple(part for part, key in keys.items() if any(result.provenance.get(key) for result in results))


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
        "classes": bars(list(summary["violation_rate_by_class"].items())[:MOST_CLASSES]),
        "ttft": [{"share": share, "ratio": ratio} for share, ratio in zip(_SHARES.tolist(), quantiles, strict=False)],
    }


def template(policies: tuple[str, ...], has_pin: bool, link: str, parts: tuple[str, ...]) -> Any:
    runs = [NOW, PINNED] if has_pin else [NOW]
    legend = alt.Legend(title=None, orient="top") if has_pin else None
    colour = policy_colour(policies).legend(title=None, orient="top")
    paleness = alt.Opacity("run:N", scale=alt.Scale(domain=runs, range=[1, 0.4][: len(runs)]), legend=None)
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
        dashes = alt.StrokeDash("run:N", scale=alt.Scale(domain=runs, range=[[1, 0], [4, 3]]), legend=legend)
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

    def share(name: str, field: str, title: str, unit: str) -> Any:
        """All on one scale, so that what is full stands out."""
        whole = alt.Scale(domain=[0, 1], clamp=True)
        return lines(name, title, time, alt.Y(f"{field}:Q", title=unit, axis=percent, scale=whole))

    pools = [
        share("pools", "prefill_pool", "Prefill pool", "Busy"),
        share("pools", "handoff_link", "Links between the pools", "Busy"),
        share("pools", "decode_pool", "Decode pool", "Room that decodes hold"),
    ]
    over_time = [
        lines("arrivals", "Arrivals", time, alt.Y("per_s:Q", title="Requests a second")),
        lines("usage", "Queue", time, alt.Y("waiting:Q", title="Requests waiting", axis=alt.Axis(tickMinStep=1))),
        lines(
            "arrivals", "Violations", time, alt.Y("missed:Q", title="Of those that arrive", axis=alt.Axis(format="~%"))
        ),
        share("usage", "hbm", "KV in HBM", "Held by running requests"),
        *[share("usage", "dram", "KV in DRAM", "Filled")] * ("dram" in parts),
        *[share("usage", "nvme", "KV on NVMe", "Filled")] * ("nvme" in parts),
        *[share("usage", "link", f"Links: {link}", "Busy")] * ("dram" in parts or "nvme" in parts),
        *pools * ("pools" in parts),
    ]
    totals = [
        bars("causes", "Violations by cause", "Of all requests", "~%", -30),
        bars("lengths", "Violations by input length", "Of the bin", "~%", -30),
        bars("classes", "Violations by class", "Of the class", "~%", -30),
        lines("ttft", "Time to first token", ratio, alt.Y("share:Q", title="At or below", axis=percent)) + slo,
        bars("goodput", "Goodput", "Output tokens/s", "~s"),
        bars("fairness", "Fairness", "Jain's index", ".1f"),
    ]
    return alt.vconcat(
        alt.concat(*over_time, columns=_COLUMNS).resolve_scale(x="shared"),
        alt.concat(*totals, columns=_COLUMNS).resolve_scale(xOffset="independent"),
    )
