"""An explanation's timeline, above its budget as it drains."""

from typing import TYPE_CHECKING, Any

import altair as alt
import polars as pl

from cascade.charts.rendering import as_html, policy_colour, specification
from cascade.runs.replays import STATES

if TYPE_CHECKING:
    from cascade.runs.explanation import Explanation

_WIDTH = 640
_COLOURS = ("#BBBBBB", "#666666", "#E69F00", "#F0E442", "#CC79A7", "#0072B2", "#009E73")
_MOST_POINTS = 400


def template(policies: tuple[str, ...]) -> Any:
    time = alt.X("time_s:Q", title="Time since arrival (s)")
    stretches = (
        alt.Chart(alt.NamedData("timeline"))
        .mark_bar()
        .encode(
            time,
            alt.X2("end_s:Q"),
            alt.Y("policy:N", title=None, sort=list(policies)),
            alt.Color("state:N", title="State", scale=alt.Scale(domain=list(STATES), range=list(_COLOURS))),
            tooltip=["state:N", alt.Tooltip("time_s:Q", format=".3f"), alt.Tooltip("end_s:Q", format=".3f")],
        )
    )
    target = alt.Chart(alt.NamedData("target")).encode(time)
    slo = [target.mark_rule(strokeDash=[4, 4]), target.mark_text(text="SLO", align="left", dx=3, y=-6)]
    budget = (
        alt.Chart(alt.NamedData("budget"))
        .mark_line()
        .encode(time, alt.Y("budget_left_s:Q", title="Budget left (s)"), policy_colour(policies))
    )
    ends = budget.transform_filter(alt.datum.is_last).mark_point(filled=True, size=50, opacity=1)
    spent = alt.Chart(alt.NamedData("target")).mark_rule(color="#888").encode(y=alt.datum(0))
    return alt.vconcat(
        alt.layer(stretches, *slo).properties(width=_WIDTH, height=34 * len(policies)),
        alt.layer(budget, ends, spent, slo[0]).properties(width=_WIDTH, height=170),
    ).resolve_scale(x="shared", color="independent")


def policies_of(explanation: "Explanation") -> tuple[str, ...]:
    return tuple(one.policy for one in (explanation, explanation.other) if one)


def datasets(explanation: "Explanation") -> dict[str, list[dict[str, Any]]]:
    """A long decode would dwarf the wait, so it is cut short, unless it is what went wrong."""
    both, request = [explanation, *filter(None, [explanation.other])], explanation.request
    horizon_s = 1.1 * max(request["ttft_slo_s"], *(one.request["ttft_s"] or 0 for one in both))
    timeline, budget = [], []
    for one in both:
        policy, stretches = pl.lit(one.policy), one.timeline
        if request["cause"] != "tpot":
            stretches = stretches.filter(pl.col("start_s") < horizon_s).with_columns(
                pl.col("end_s").clip(upper_bound=horizon_s)
            )
        timeline += stretches.select("state", "end_s", time_s="start_s", policy=policy).to_dicts()
        points = pl.concat([one.budget.gather_every(len(one.budget) // _MOST_POINTS + 1), one.budget.tail(1)])
        budget += points.with_columns(policy=policy, is_last=pl.int_range(pl.len()) == pl.len() - 1).to_dicts()
    return {"timeline": timeline, "budget": budget, "target": [{"time_s": request["ttft_slo_s"]}]}


def as_picture(chart: Any) -> str:
    return as_html(specification(chart), "The timeline and the budget", _WIDTH + 200)
