"""Results side by side."""

from collections.abc import Callable, Sequence
from typing import Any

from rich.console import Group

from cascade.charts import tables
from cascade.charts.labels import assumptions, count, deployment_label, duration, index, percent, ratio, trace_label
from cascade.charts.tables import Page, Row
from cascade.result import CAUSES, LENGTH_BINS, LIVE_CAUSES, Result

_MOST_CLASSES = 8


def for_terminal(results: Sequence[Result]) -> Group:
    return tables.for_terminal(page_of(results))


def as_text(results: Sequence[Result]) -> str:
    return tables.as_text(page_of(results))


def as_html(results: Sequence[Result]) -> str:
    return tables.as_html(page_of(results))


def page_of(results: Sequence[Result]) -> Page:
    policies = [result.summary["policy"] for result in results]
    return Page(_heading(results[0]), policies, _sections(results), _notes(results[0]))


def _is_served(result: Result) -> bool:
    return bool({"live", "served_model"} & result.provenance.keys())


def _heading(result: Result) -> list[str]:
    scenario, summary = result.scenario, result.summary
    if scenario.concurrency:
        load = f"from {scenario.concurrency:,} closed-loop clients"
    else:
        load = f"at {summary['requests'] / summary['window_s']:,.3g} a second"
        load += f" (load {scenario.load:g})" if scenario.load else ""
    precision = f", TP{scenario.tensor_parallel}, {result.provenance['weights']} weights, {scenario.kv_dtype} KV"
    return [
        f"{trace_label(result)}: {summary['requests']:,} requests {load}",
        deployment_label(result) + ("" if _is_served(result) else precision),
    ]


def _sections(results: Sequence[Result]) -> list[list[Row]]:
    summaries = [result.summary for result in results]

    def row(label: str, show: Callable[[float], str], name: str, *keys: str | int) -> Row:
        values: list[Any] = [summary.get(name) for summary in summaries]
        for key in keys:
            values = [value[key] for value in values]
        return Row(label, ["–" if value is None else show(value) for value in values])

    def goodput_over(label: str, tokens_per_s: float, show: Callable[[float], str]) -> list[Row]:
        return [row(label, lambda value: show(value / tokens_per_s), "goodput_tokens_per_s")] if tokens_per_s else []

    def by_group(group: str) -> list[Row]:
        names = list(first.get(f"violation_rate_by_{group}", ()))
        rates = [row(f"  {name}", percent, f"violation_rate_by_{group}", name) for name in names[:_MOST_CLASSES]]
        return [row(f"Jain's index, by {group}", index, f"jain_index_by_{group}"), *rates] if len(names) > 1 else []

    first = summaries[0]
    baseline = first["goodput_tokens_per_s"] if len(results) > 1 else 0
    causes = {
        cause: [summary["violations_by_cause"].get(cause, 0) for summary in summaries]
        for cause in (*CAUSES, *LIVE_CAUSES)
    }
    has_tier2_waits = any(summary.get("tier2_wait_p99_s") for summary in summaries)
    sections = [
        [
            row("Goodput, tokens/s", count, "goodput_tokens_per_s"),
            *goodput_over("  of the offered", first["offered_tokens_per_s"], percent),
            *goodput_over(f"  against {first['policy']}", baseline, ratio),
        ],
        [
            row("SLO violations", percent, "violation_rate"),
            *(Row(f"  cause: {cause}", list(map(count, counts))) for cause, counts in causes.items() if any(counts)),
        ],
        [
            row("Jain's index, by length", index, "jain_index"),
            *(
                row(f"  violations, {name}", percent, "violation_rate_by_length", at)
                for at, name in enumerate(LENGTH_BINS)
            ),
        ],
        by_group("class"),
        by_group("tenant"),
        [
            row("TTFT, p50", duration, "ttft_p50_s"),
            row("TTFT, p99", duration, "ttft_p99_s"),
            row("TPOT, mean", duration, "tpot_mean_s"),
            row("TPOT, p99", duration, "tpot_p99_s"),
        ],
        [
            row("Prefix hit rate", percent, "prefix_hit_rate"),
            *(row(f"  {tier}", percent, f"{tier.lower()}_hit_rate") for tier in ("HBM", "DRAM", "NVMe")),
        ],
        [
            row("Sent to Tier-2", percent, "tier2_fraction"),
            *([row("  their wait, p99", duration, "tier2_wait_p99_s")] if has_tier2_waits else []),
            row("Preempted prefills", "{:,}".format, "preemptions"),
            row("Preempted decodes", "{:,}".format, "decode_preemptions"),
        ],
    ]
    return [section for section in sections if section]


def _notes(result: Result) -> list[str]:
    provenance, summary = result.provenance, result.summary
    targets = [
        f"{name} {duration(slo['ttft_s'])} and {duration(slo['tpot_s'])}" for name, slo in provenance["slo"].items()
    ]
    notes = [f"TTFT and TPOT targets: {'; '.join(targets[:_MOST_CLASSES])}."]
    if len(targets) > _MOST_CLASSES:
        notes.append(f"Only {_MOST_CLASSES} of the {len(targets):,} classes are listed; the summary has them all.")
    if len(summary.get("violation_rate_by_tenant", ())) > _MOST_CLASSES:
        notes.append(f"Only the {_MOST_CLASSES} busiest tenants are listed; Jain's index is over them all.")
    if summary["skipped"]:
        notes.append(f"Rows of the trace skipped for having no input or no output: {summary['skipped']:,}.")
    return notes + assumptions(provenance, summary["stand_in"])
