"""One session as a table and a chart: its turns, where its KV lay between them, and what each turn paid."""

from dataclasses import dataclass
from typing import Any

import altair as alt
import polars as pl

from cascade.charts import rendering, tables
from cascade.charts.labels import count, duration, percent, wrapped
from cascade.charts.tables import Page, Row

_WIDTH = 720
_GREY, _BLUE, _GREEN, _ORANGE, _RED, _PURPLE = "#BBBBBB", "#0072B2", "#009E73", "#E69F00", "#D55E00", "#882255"

# By column: a label and its colour, from the bottom of a stack to its top.
Parts = dict[str, tuple[str, str]]
_TIERS: Parts = {"hbm_tokens": ("HBM", _BLUE), "dram_tokens": ("DRAM", _GREEN), "nvme_tokens": ("NVMe", _ORANGE)}
_PLACES: Parts = {"input_tokens": ("in use by a turn", "#A6CEE3"), **_TIERS, "gone_tokens": ("gone", _PURPLE)}
_SOURCES: Parts = {**_TIERS, "recomputed_tokens": ("recomputed", _PURPLE), "new_tokens": ("new", _GREY)}
_WAITS: Parts = {
    "prefill_s": ("prefill", _BLUE),
    "restore_s": ("restore", _ORANGE),
    "queue_s": ("queue", _GREY),
    "preempt_s": ("preempted", "#CC79A7"),
}
_HANDOFF: Parts = {"transfer_s": ("hand-off", "#56B4E9")}
_VERDICTS = {"met its SLO": "#555555", "missed": _RED, "never sent": _GREY}

_TOKENS_AXIS = alt.Axis(labelExpr="format(datum.value, '~s')")
_MOST_LANES = 12
_TURN_LABELS = 12
_MOST_HEADROOM = 5  # a target further above the slowest turn would flatten every bar


@dataclass(frozen=True, eq=False, repr=False)
class SessionTimeline:
    """What happened to one session. It prints as a table and a chart. Times in its tables are on the run's clock."""

    session: int
    policy: str
    setting: str  # the traffic, the cluster and the targets, in words
    turns: pl.DataFrame  # a row for each turn: its prompt's tokens by source, and the parts of its TTFT
    kv: pl.DataFrame  # stretches of the gap before each turn: the tokens that it could reuse, by where they lay

    @property
    def chart(self) -> Any:
        """The turns and the KV over time, and each turn's tokens and TTFT, as an Altair chart."""
        title = alt.Title(
            f"Session {self.session:,} under {self.policy}", subtitle=wrapped(self.setting, width=140), anchor="start"
        )
        clock = _Clock.of(self.turns)
        panels = (_lanes(self.turns, clock), _places(self, clock), _sources(self.turns), _waits(self.turns))
        return alt.vconcat(*panels, title=title, spacing=14).resolve_scale(color="independent", shape="independent")

    def __repr__(self) -> str:
        return tables.as_text(_page(self))

    def _repr_html_(self) -> str:
        picture = rendering.as_html(rendering.specification(self.chart), "The session's timeline", _WIDTH + 200)
        return tables.as_html(_page(self)) + picture


def _page(timeline: SessionTimeline) -> Page:
    """The turns, grouped by the slowest source of their cached prefix."""
    turns = timeline.turns
    groups = {
        "no reuse": pl.sum_horizontal(*_TIERS, "recomputed_tokens") == 0,
        **{label: pl.col(column) > 0 for column, (label, _) in reversed(_SOURCES.items()) if column != "new_tokens"},
    }
    slowest = pl.coalesce(pl.when(applies).then(pl.lit(label)) for label, applies in groups.items())
    served = turns.drop_nulls("ttft_s").with_columns(group=slowest)
    parts = {label: part for label in reversed(groups) if len(part := served.filter(group=label))}

    def row(label: str, figure: pl.Expr, show: Any) -> Row:
        return Row(label, [show(part.select(figure).item()) for part in parts.values()])

    sections = [
        [
            row("Turns", pl.len(), count),
            row("  routed to another instance or rank", pl.sum("moved"), count),
            row("  within SLO", pl.mean("met_slo"), percent),
        ],
        [
            row("TTFT, mean", pl.mean("ttft_s"), duration),
            *(row(f"  {label}", pl.mean(column), duration) for column, (label, _) in _waits_of(turns).items()),
        ],
    ]
    subagents, unsent = turns.filter(pl.col("agent") > 0)["agent"].n_unique(), len(turns.filter(cause="unsent"))
    heading = [
        f"Session {timeline.session:,} under {timeline.policy}: {_plural(len(turns), 'turn')}"
        + (f" with {_plural(subagents, 'subagent')}," if subagents else "")
        + f" over {duration(_Clock.of(turns).length_s)}",
        f"{(~turns['met_slo']).sum():,} missed the SLO" + (f", of which {unsent:,} never sent." if unsent else "."),
    ]
    notes = ["Each turn is listed under the slowest source of the prefix that it could reuse."] if parts else []
    notes += ["Between turns, the chart shows the KV in the prefill pool, which never has a reply's."] * (
        "transfer_s" in turns
    )
    return Page(heading, list(parts), sections, [*notes, timeline.setting])


def _waits_of(turns: pl.DataFrame) -> Parts:
    return _WAITS | (_HANDOFF if "transfer_s" in turns else {})


def _plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@dataclass(frozen=True)
class _Clock:
    """The time axis, from the session's start."""

    start_s: float
    length_s: float

    @classmethod
    def of(cls, turns: pl.DataFrame) -> "_Clock":
        return cls(*turns.select(pl.min("arrival_s"), length_s=pl.max("end_s") - pl.min("arrival_s")).row(0))

    @property
    def unit(self) -> tuple[str, int]:
        return ("s", 1) if self.length_s < 600 else ("min", 60) if self.length_s < 36_000 else ("h", 3600)

    def read(self, column: str) -> pl.Expr:
        return (pl.col(column) - self.start_s) / self.unit[1]

    def axis(self, field: str, *, is_shown: bool = True) -> alt.X:
        scale = alt.Scale(domain=[0, self.length_s / self.unit[1] or 1], nice=False)
        axis = alt.Axis(title=f"Time since the session began ({self.unit[0]})", grid=False, tickCount=12)
        return alt.X(f"{field}:Q", scale=scale, axis=axis if is_shown else None)


def _lanes(turns: pl.DataFrame, clock: _Clock) -> Any:
    """A bar from each turn's sending to the end of its reply, and some turns' numbers, to find them again below."""
    number = pl.col("agent").rank("dense") - (pl.col("agent") == 0).any()
    met, missed, unsent = map(pl.lit, _VERDICTS)
    bars = turns.select(
        "turn",
        start=clock.read("arrival_s"),
        end=clock.read("end_s"),
        lane=pl.when(number == 0)
        .then(pl.lit("main agent"))
        .when(number < _MOST_LANES)
        .then(pl.format("subagent {}", "agent"))
        .otherwise(pl.lit("other subagents")),
        verdict=pl.when("met_slo").then(met).when(pl.col("cause") == "unsent").then(unsent).otherwise(missed),
    )
    lanes = bars.with_columns(turns["agent"]).sort("agent")["lane"].unique(maintain_order=True).to_list()
    scale = alt.Scale(domain=list(_VERDICTS), range=list(_VERDICTS.values()))
    x = clock.axis("start", is_shown=False)
    drawn = (
        alt.Chart(bars.sort(pl.col("verdict") == missed, maintain_order=True))
        .mark_bar(minBandSize=1, height=12, strokeWidth=0.6)
        .encode(x, alt.X2("end:Q"), alt.Y("lane:N", title=None, sort=lanes))
        .encode(alt.Color("verdict:N", title="Turn", scale=scale), alt.Stroke("verdict:N", scale=scale, legend=None))
    )
    labelled: list[dict[str, Any]] = []
    next_at = 0.0
    for turn, start in bars.select("turn", "start").iter_rows():
        if start >= next_at:
            labelled.append({"label": f"{turn}" if labelled else f"turn {turn}", "start": start})
            next_at = start + (clock.length_s or 1) / clock.unit[1] / _TURN_LABELS
    labels = alt.Chart(pl.DataFrame(labelled)).mark_text(align="left", y=-5, fontSize=10).encode(x, text="label:N")
    return alt.layer(drawn, labels).properties(width=_WIDTH, height=20 * len(lanes))


def _places(timeline: SessionTimeline, clock: _Clock) -> Any:
    """Summed over the session's agents."""
    running = timeline.turns.drop_nulls("ttft_s").select("input_tokens", "end_s", start_s="arrival_s")
    stretches = pl.concat([running, timeline.kv], how="diagonal").fill_null(0)
    changes = pl.concat(
        stretches.select(pl.col(*_PLACES) * sign, time_s=edge) for sign, edge in ((1, "start_s"), (-1, "end_s"))
    )
    levels = changes.group_by("time_s").sum().sort("time_s").select(pl.col(*_PLACES).cum_sum(), at=clock.read("time_s"))
    y = alt.Y("low:Q", title="KV (tokens)", axis=_TOKENS_AXIS)
    return (
        alt.Chart(_stacked(levels, _PLACES, "at", keeps_empty=True), width=_WIDTH, height=150)
        .mark_area(interpolate="step-after")
        .encode(clock.axis("at"), y, alt.Y2("high:Q"), _colour(_PLACES, "Where its KV is"))
    )


def _sources(turns: pl.DataFrame) -> Any:
    y = alt.Y("low:Q", title="Prompt (tokens)", axis=_TOKENS_AXIS)
    moves = turns.filter("moved").select(left="turn", low="input_tokens", move=pl.lit("another instance"))
    shape = alt.Shape("move:N", title="Routed to", scale=alt.Scale(range=["triangle-down"]))
    marks = alt.Chart(moves).mark_point(filled=True, color="black", size=25, yOffset=-5).encode(y, shape, x="left:Q")
    bars = _by_turn(turns, _SOURCES).encode(y, _colour(_SOURCES, "Came from"))
    return alt.layer(bars, marks) if len(moves) else bars


def _waits(turns: pl.DataFrame) -> Any:
    slowest_s, target_s = turns.select(pl.max("ttft_s").fill_null(0), pl.min("ttft_slo_s")).row(0)
    y = alt.Y("low:Q", title="TTFT (s)")
    layers = [_by_turn(turns, _waits_of(turns)).encode(y, _colour(_waits_of(turns), "Spent on"))]
    label = alt.Chart(pl.DataFrame({"low": [target_s], "label": [f"SLO {duration(target_s)}"]}))
    if not slowest_s or target_s <= _MOST_HEADROOM * slowest_s:
        targets = turns.select(left=pl.col("turn") - 0.5, low="ttft_slo_s").sort("left")
        targets = pl.concat([targets, targets.tail(1).with_columns(pl.col("left") + 1)])
        line = alt.Chart(targets).mark_line(interpolate="step-after", strokeDash=[4, 4], color="black", strokeWidth=1)
        layers += [line.encode(y, x="left:Q"), label.mark_text(align="right", x=_WIDTH, dy=-6).encode(y, text="label")]
    else:
        far = label.transform_calculate(label="datum.label + ', far above'")
        layers.append(far.mark_text(align="right", x=_WIDTH, y=-6).encode(text="label:N"))
    return alt.layer(*layers)


def _by_turn(turns: pl.DataFrame, parts: Parts) -> Any:
    first, last = turns.select(pl.min("turn"), last=pl.max("turn")).row(0)
    half = 0.4 if last - first < 100 else 0.5  # thin bars with gaps between them would shimmer
    bars = _stacked(turns, parts, "turn").with_columns(left=pl.col("turn") - half, right=pl.col("turn") + half)
    scale = alt.Scale(domain=[first - 0.5, last + 0.5], nice=False, zero=False)
    axis = alt.Axis(title="Turn", grid=False, format="d", tickCount=min(12, last - first + 1), tickMinStep=1)
    x = alt.X("left:Q", scale=scale, axis=axis)
    return alt.Chart(bars, width=_WIDTH, height=130).mark_rect().encode(x, alt.X2("right:Q"), alt.Y2("high:Q"))


def _stacked(table: pl.DataFrame, parts: Parts, key: str, *, keeps_empty: bool = False) -> pl.DataFrame:
    columns, layers = list(parts), []
    for at, (label, _) in enumerate(parts.values()):
        low, high = (pl.sum_horizontal(pl.lit(0.0), *columns[:end]) for end in (at, at + 1))
        layers.append(table.select(key, part=pl.lit(label), low=low, high=high))
    return pl.concat(layers).filter(keeps_empty | (pl.col("high") > pl.col("low")))


def _colour(parts: Parts, title: str) -> alt.Color:
    labels, colours = zip(*reversed(parts.values()), strict=True)
    scale = alt.Scale(domain=list(labels), range=list(colours))
    return alt.Color("part:N", title=title, scale=scale, legend=alt.Legend(symbolType="square"))
