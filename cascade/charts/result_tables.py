"""Tables of what runs produce: results side by side, and a check against measurements."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from cascade.charts.labels import (
    MOST_CLASSES,
    assumptions,
    count,
    deployment_label,
    duration,
    index,
    percent,
    prefill_pool_lines,
    ratio,
    settings_label,
    targets_note,
    workload_label,
)
from cascade.charts.tables import Page, Row
from cascade.result import (
    CAUSES,
    CHECKED_METRICS,
    LENGTH_BINS,
    LIVE_CAUSES,
    Check,
    RunRecord,
    relative_errors,
)

_GOODPUT = "goodput_tokens_per_s"


def page_of(results: Sequence[RunRecord]) -> Page:
    policies = [result.summary["policy"] for result in results]
    return Page(_heading(results[0]), policies, _sections(results), _notes(results))


def _heading(result: RunRecord) -> list[str]:
    scenario, summary = result.scenario, result.summary
    return [
        workload_label(summary, scenario, result.provenance),
        deployment_label(result) + settings_label(scenario, result.provenance),
        *prefill_pool_lines(scenario, result.provenance),
    ]


def _sections(results: Sequence[RunRecord]) -> list[list[Row]]:
    summaries = [result.summary for result in results]

    def row(label: str, show: Callable[[Any], str], name: str, *keys: str | int) -> Row:
        values: list[Any] = [summary.get(name) for summary in summaries]
        for key in keys:
            values = [value[key] for value in values]
        return Row(label, ["–" if value is None else show(value) for value in values])

    def by_group(group: str) -> list[Row]:
        names = list(first.get(f"violation_rate_by_{group}", ()))
        rates = [row(f"  {name}", percent, f"violation_rate_by_{group}", name) for name in names[:MOST_CLASSES]]
        return [row(f"Jain's index, by {group}", index, f"jain_index_by_{group}"), *rates] if len(names) > 1 else []

    def worst_class() -> list[Row]:
        worst = [max(summary["violation_rate_by_class"].items(), key=lambda item: item[1]) for summary in summaries]
        return [
            Row("Worst class", [name if rate else "–" for name, rate in worst]),
            Row("  its violations", [percent(rate) for _, rate in worst]),
        ]

    first, scenario = summaries[0], results[0].scenario
    baseline = first[_GOODPUT] if len(results) > 1 else 0
    causes = {
        cause: [summary["violations_by_cause"].get(cause, 0) for summary in summaries]
        for cause in (*CAUSES, *LIVE_CAUSES)
    }
    has_tier2_waits = any(summary.get("tier2_wait_p99_s") for summary in summaries)
    sections = [
        [
            row("Goodput, tokens/s", count, _GOODPUT),
            Row("  of the offered", [percent(each[_GOODPUT] / each["offered_tokens_per_s"]) for each in summaries]),
            *([row(f"  against {first['policy']}", lambda own: ratio(own / baseline), _GOODPUT)] if baseline else []),
        ],
        [
            row("SLO violations", percent, "violation_rate"),
            *(Row(f"  cause: {cause}", list(map(count, counts))) for cause, counts in causes.items() if any(counts)),
            *worst_class(),
        ],
        [
            row("Lost", percent, "lost_rate"),
            *([row("Retries", count, "retries")] if scenario.retries else []),
            *([row("Prefill wasted, tokens", count, "wasted_tokens")] if scenario.timeout_s else []),
        ],
        [
            row("Sessions with a miss", percent, "session_violation_rate"),
            row(f"Session length{' within run_s' * bool(scenario.run_s)}, mean", duration, "session_mean_s"),
        ]
        if "sessions" in first
        else [],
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
            *_p90_rows(results, "ttft"),
            row("TTFT, p99", duration, "ttft_p99_s"),
            row("TPOT, mean", duration, "tpot_mean_s"),
            *_p90_rows(results, "tpot"),
            row("TPOT, p99", duration, "tpot_p99_s"),
        ],
        [
            row("Bottleneck", str, "bottleneck"),
            row("Prefill pool, busy", percent, "prefill_utilization"),
            row("  wait in its queue, mean", duration, "queue_mean_s"),
            row("Transfer links, busy", percent, "transfer_utilization"),
            row("Hand-off, mean", duration, "transfer_mean_s"),
            row("  of that, wait for decode", duration, "decode_wait_mean_s"),
            row("Hand-off, p99", duration, "transfer_p99_s"),
            row(f"Decode batch, mean of {scenario.most_running:,}", count, "decode_batch_mean"),
            row("Prefilled on decode pool", percent, "local_prefill_fraction"),
        ]
        if "prefill_utilization" in first
        else [],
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


def _p90_rows(results: Sequence[RunRecord], metric: str) -> list[Row]:
    """Class by class, since each has its own target."""
    targets = results[0].provenance["slo"]
    p90 = pl.col(f"{metric}_s").quantile(0.9, "linear")
    by_result = [
        dict(each.requests.filter(~pl.col("warmup")).group_by("class").agg(p90).iter_rows()) for each in results
    ]
    rows = [
        Row(
            f"{f'  {name}' if len(targets) > 1 else f'{metric.upper()}, p90'} (target {duration(slo[f'{metric}_s'])})",
            ["–" if p90_s.get(name) is None else duration(p90_s[name]) for p90_s in by_result],
        )
        for name, slo in list(targets.items())[:MOST_CLASSES]
    ]
    return [Row(f"{metric.upper()}, p90", [""] * len(results)), *rows] if len(targets) > 1 else rows


def _notes(results: Sequence[RunRecord]) -> list[str]:
    provenance, summary = results[0].provenance, results[0].summary
    targets, notes = provenance["slo"], [targets_note(provenance)]
    if len(targets) > MOST_CLASSES:
        notes.append(f"Only {MOST_CLASSES} of the {len(targets):,} classes are listed; the summary has them all.")
    if len(summary.get("violation_rate_by_tenant", ())) > MOST_CLASSES:
        notes.append(f"Only the {MOST_CLASSES} busiest tenants are listed; Jain's index is over them all.")
    if summary["skipped"]:
        notes.append(f"Rows of the trace that were skipped, such as failed calls: {summary['skipped']:,}.")
    if any(result.summary.get("lost_rate") for result in results):
        notes.append(
            "Lost requests were rejected, timed out, had a first token later than both 60 s and three times its "
            "target, or were never sent because their session was lost. Latencies are of those that were served."
        )
    if growing := [each.summary["policy"] for each in results if each.summary.get("queue_growth_per_s")]:
        notes.append(
            f"Under {', '.join(growing)}, the queue is still growing when the trace ends, so longer traffic at this "
            "rate would fare worse. Add instances, or let `cascade plan` size the cluster."
        )
    stretched_s = [each.summary["window_s"] for each in results]
    if max(stretched_s) > summary.get("arrival_window_s", math.inf):
        notes.append(
            f"The replies took longer than the {duration(summary['arrival_window_s'])} in which the requests came, so "
            f"goodput is over the time that they took, up to {duration(max(stretched_s))}. Play a longer trace."
        )
    summaries = (each.summary for each in results)
    if beyond := [each for each in summaries if each[_GOODPUT] > each.get("peak_tokens_per_s", math.inf)]:
        notes.append(
            f"Under {', '.join(each['policy'] for each in beyond)}, goodput counts so many tokens from after the last "
            f"arrival that it is above the cluster's peak, {count(beyond[0]['peak_tokens_per_s'])} tokens/s. "
            "Size nothing by it, and play a longer trace."
        )
    return notes + assumptions(provenance, summary["stand_in"])


def page_of_check(check: Check) -> Page:
    return _of_points(check) if check.kind == "points" else _of_requests(check)


def _of_points(check: Check) -> Page:
    by_model = check.rows.partition_by("model", as_dict=True)
    indent, groups = "    " if len(by_model) > 1 else "  ", []
    for (model,), of_model in by_model.items():
        groups += [(f"  {model}", of_model)] if len(by_model) > 1 else []
        by_gpu = of_model.partition_by("hardware", as_dict=True) if check.rows["hardware"].n_unique() > 1 else {}
        groups += [(f"{indent}{hardware}", rows) for (hardware,), rows in by_gpu.items()]
    if "framework" in check.rows and check.rows["framework"].n_unique() > 1:
        by_framework = check.rows.partition_by("framework", as_dict=True)
        groups += [(f"  under {framework or '?'}", rows) for (framework,), rows in by_framework.items()]

    def row(metric: str, label: str, rows: pl.DataFrame) -> Row:
        figures = relative_errors(rows, metric)
        sizes = (figures[f"{metric}_{rank}_absolute_error"] for rank in ("median", "p90"))
        cells = ["–" if size is None else percent(size) for size in sizes]
        return Row(label, [f"{len(rows):,}", *cells, _signed(figures[f"{metric}_median_signed_error"])])

    sections = [
        [row(metric, label, rows) for label, rows in [(metric.upper(), check.rows), *groups]]
        for metric in reversed(CHECKED_METRICS)
    ]
    heading = [f"{check.name}: {len(check.rows):,} closed-loop benchmarks"]
    return Page(heading, ["Points", "Median error", "p90 error", "Median, signed"], sections, check.notes)


def _of_requests(check: Check) -> Page:
    summary = check.summary

    def row(metric: str, figure: str) -> Row:
        times_s = (summary[f"{origin}_{metric}_{figure}_s"] for origin in ("measured", "simulated"))
        cells = ["–" if seconds is None else duration(seconds) for seconds in times_s]
        return Row(f"{metric.upper()}, {figure}", [*cells, _signed(summary[f"{metric}_{figure}_error"])])

    sections = [[row(metric, figure) for figure in ("mean", "p99")] for metric in CHECKED_METRICS]
    return Page(
        [f"{check.name}: {len(check.rows):,} requests"], ["Measured", "Simulated", "Error"], sections, check.notes
    )


def _signed(error: float | None) -> str:
    return "–" if error is None else f"{error:+.1%}".replace("-", "−")
