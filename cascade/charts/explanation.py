"""One request's explanation, in words, tables and a chart of its timeline and its latency budget."""

import html
from dataclasses import dataclass
from typing import Any

import altair as alt
import polars as pl

from cascade.charts import rendering, tables
from cascade.charts.labels import count, duration, wrapped
from cascade.charts.rendering import policy_colour
from cascade.charts.tables import Page, Row

STATES = ("queue", "queue in Tier-2", "restore to DRAM", "restore to HBM", "preempted", "prefill", "decode", "back-off")
QUEUE, QUEUE_IN_TIER_2, TO_DRAM, TO_HBM, PREEMPTED, PREFILL, DECODE, BACK_OFF = STATES
HANDOFF_STATES = ("wait for decode", "KV transfer")
AWAITS_DECODE, KV_TRANSFER = HANDOFF_STATES

_WIDTH = 640
_COLOURS = (
    "#BBBBBB",
    "#666666",
    "#E69F00",
    "#F0E442",
    "#CC79A7",
    "#0072B2",
    "#009E73",
    "#D55E00",
    "#882255",
    "#56B4E9",
)
_MOST_POINTS = 400
_MOST_SERVED = 8
_CAUSES = {
    "queue": "It would have passed without its wait in the queue.",
    "restore": "It would have passed without the time that its restore took.",
    "preemption": "It would have passed had it not been preempted.",
    "transfer": "It would have passed without its hand-off to the decode pool.",
    "compound": "No single delay is to blame: it would still be late if any one of them were removed.",
    "infeasible": "It would be late even alone on an instance.",
}


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """What happened to one request. It prints as two tables and a chart. Times count from the request's arrival."""

    index: int
    policy: str
    setting: str  # the traffic, the cluster and the targets, in words
    request: dict[str, Any]  # its row of `result.requests`
    timeline: pl.DataFrame  # state, start_s, end_s
    budget: pl.DataFrame  # time_s, budget_left_s
    served: pl.DataFrame  # the requests whose prefills ran on its instance while it waited, most tokens first
    other: "Explanation | None" = None  # the same request under another policy

    @property
    def chart(self) -> Any:
        """The timeline and the budget, as an Altair chart."""
        title = alt.Title(f"Request {self.index:,}", subtitle=wrapped(self.setting, width=140), anchor="start")
        return template(*shape_of(self)).properties(datasets=datasets(self), title=title)

    def __repr__(self) -> str:
        return "\n\n".join(map(tables.as_text, _pages(self)))

    def _repr_html_(self) -> str:
        return as_html(self) + rendering.as_html(
            rendering.specification(self.chart), "The timeline and the budget", _WIDTH + 200
        )


def as_html(explanation: Explanation) -> str:
    pages = "".join(f'<div style="flex:1 1 34em">{tables.as_html(page)}</div>' for page in _pages(explanation))
    return (
        f'<div style="display:flex;flex-wrap:wrap;gap:0 2em" title="{html.escape(explanation.setting)}">{pages}</div>'
    )


def verdict(row: dict[str, Any]) -> str:
    if row.get("shed"):
        return "The policy turned it away on arrival."
    if row["cause"] == "rejected":
        when = f"after {row['generated_tokens']:,} tokens" if row["generated_tokens"] else "on arrival"
        return f"It was rejected {when}, for not fitting in HBM or the context limit."
    if row["cause"] == "unsent":
        return "It was never sent, because an earlier turn of its session was lost."
    tries = f" in {row['retries'] + 1} tries" if row.get("retries") else ""
    if row["cause"] == "timeout":
        return f"Its client gave up after {duration(row['end_s'] - row['arrival_s'])}{tries}, with no first token."
    first = f"Its first token came after {duration(row['ttft_s'])}{tries}, against a target of "
    first += f"{duration(row['ttft_slo_s'])}."
    if row["cause"] == "tpot":
        return f"{first} But the rest took {duration(row['tpot_s'])} each, against {duration(row['tpot_slo_s'])}."
    return f"{first} {_CAUSES.get(row['cause'], 'It met its SLO.')}"


def _pages(explanation: Explanation) -> list[Page]:
    both, request = [explanation, *filter(None, [explanation.other])], explanation.request

    def row(label: str, key: str, show: Any = duration) -> Row:
        return Row(label, ["–" if one.request[key] is None else show(one.request[key]) for one in both])

    parts = {"queue": "queue_s", "restore": "restore_s", "preemption": "preempt_s", "prefill": "prefill_s"}
    places = {"Instance": "instance", "  attention rank": "rank"}
    handoff = []
    if "decode_wait_s" in request:
        parts |= {"hand-off": "transfer_s", "  wait for decode": "decode_wait_s"}
        places = {"Prefill instance": "prefill_instance", "  its rank": "prefill_rank"}
        places |= {"Decode instance": "instance", "  attention rank": "rank"}
        handoff = [row("Tokens transferred", "transferred_tokens", count)]
    sections = [
        [Row("Verdict", [f"missed: {one.request['cause']}" if one.request["cause"] else "met" for one in both])],
        [
            row("Budget on arrival", "budget_s"),
            row("TTFT", "ttft_s"),
            *(row(f"  {name}", key) for name, key in parts.items()),
        ],
        [row("TPOT", "tpot_s"), *(row(label, key, str) for label, key in places.items() if key in request)],
        [row(f"Tokens from {tier}", f"{tier.lower()}_tokens", count) for tier in ("HBM", "DRAM", "NVMe")] + handoff,
    ]
    size = f"{request['input_tokens']:,} tokens in and {request['output_tokens']:,} out"
    title = f"Request {explanation.index:,}: {request['class']}, {size}"
    return [
        Page([title, verdict(request)], [one.policy for one in both], sections, [explanation.setting]),
        _served(explanation),
    ]


def _served(explanation: Explanation) -> Page:
    served = explanation.served
    when = "while it decoded" if explanation.request["cause"] == "tpot" else "before its first token"
    if served.is_empty():
        return Page([f"Its instance prefilled nothing else {when}"], [], [], [])
    rows = [
        Row(
            f"{one['request']:,}",
            [
                one["class"],
                count(one["tokens_prefilled"]),
                duration(one["arrived_s"]),
                duration(one["ttft_slo_s"]),
                "met" if one["met_slo"] else "missed",
            ],
        )
        for one in served.head(_MOST_SERVED).iter_rows(named=True)
    ]
    heading = [
        f"What its instance prefilled {when}",
        f"Tokens: {served['tokens_prefilled'].sum():,}. Requests: {len(served):,}, of which "
        f"{(served['arrived_s'] > 0).sum():,} arrived after it.{' The largest:' * (len(served) > _MOST_SERVED)}",
    ]
    return Page(heading, ["class", "tokens", "arrived at", "target", "SLO"], [rows], [])


def template(policies: tuple[str, ...], has_two_pools: bool) -> Any:
    states = [*STATES, *HANDOFF_STATES * has_two_pools]
    time = alt.X("time_s:Q", title="Time since arrival (s)")
    stretches = (
        alt.Chart(alt.NamedData("timeline"))
        .mark_bar()
        .encode(
            time,
            alt.X2("end_s:Q"),
            alt.Y("policy:N", title=None, sort=list(policies)),
            alt.Color("state:N", title="State", scale=alt.Scale(domain=states, range=list(_COLOURS[: len(states)]))),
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


def shape_of(explanation: Explanation) -> tuple[tuple[str, ...], bool]:
    """The arguments of its `template`."""
    policies = tuple(one.policy for one in (explanation, explanation.other) if one)
    return policies, "decode_wait_s" in explanation.request


def datasets(explanation: Explanation) -> dict[str, list[dict[str, Any]]]:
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
