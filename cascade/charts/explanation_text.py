"""An explanation in words and tables."""

import html
from typing import TYPE_CHECKING, Any

from cascade.charts import tables
from cascade.charts.labels import count, deployment_label, duration, trace_label
from cascade.charts.tables import Page, Row
from cascade.result import Result

if TYPE_CHECKING:
    from cascade.runs.explanation import Explanation

_MOST_SERVED = 8
_CAUSES = {
    "queue": "It would have passed without its wait in the queue.",
    "restore": "It would have passed without the time that its restore took.",
    "preemption": "It would have passed had it not been preempted.",
    "compound": "No one overhead is to blame: it would be late without any one of them.",
    "infeasible": "It would be late even alone on an instance.",
}


def setting(result: Result) -> str:
    return f"{trace_label(result)}, {deployment_label(result)}"


def as_text(explanation: "Explanation") -> str:
    return "\n\n".join(map(tables.as_text, _pages(explanation)))


def as_html(explanation: "Explanation") -> str:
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
    first = f"Its first token came after {duration(row['ttft_s'])}, against a target of {duration(row['ttft_slo_s'])}."
    if row["cause"] == "tpot":
        return f"{first} But the rest took {duration(row['tpot_s'])} each, against {duration(row['tpot_slo_s'])}."
    return f"{first} {_CAUSES.get(row['cause'], 'It met its SLO.')}"


def _pages(explanation: "Explanation") -> list[Page]:
    both, request = [explanation, *filter(None, [explanation.other])], explanation.request

    def row(label: str, key: str, show: Any = duration) -> Row:
        return Row(label, ["–" if one.request[key] is None else show(one.request[key]) for one in both])

    parts = {"queue": "queue_s", "restore": "restore_s", "preemption": "preempt_s", "prefill": "prefill_s"}
    sections = [
        [Row("Verdict", [f"missed: {one.request['cause']}" if one.request["cause"] else "met" for one in both])],
        [
            row("Budget on arrival", "budget_s"),
            row("TTFT", "ttft_s"),
            *(row(f"  {name}", key) for name, key in parts.items()),
        ],
        [row("TPOT", "tpot_s"), row("Instance", "instance", str)],
        [row(f"Tokens from {tier}", f"{tier.lower()}_tokens", count) for tier in ("HBM", "DRAM", "NVMe")],
    ]
    size = f"{request['input_tokens']:,} tokens in and {request['output_tokens']:,} out"
    title = f"Request {explanation.index:,}: {request['class']}, {size}"
    return [
        Page([title, verdict(request)], [one.policy for one in both], sections, [explanation.setting]),
        _served(explanation),
    ]


def _served(explanation: "Explanation") -> Page:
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
