"""The table of a capacity search."""

from collections.abc import Callable
from typing import Any

from cascade.charts.labels import (
    assumptions,
    cluster_name,
    duration,
    latency_label,
    percent,
    prefill_pool_lines,
    rate,
    ratio,
    rule_sentence,
    settings_label,
    sized_cluster,
    targets_note,
    trace_name,
    traffic,
)
from cascade.charts.tables import Page, Row
from cascade.result import ANSWERS, LATENCIES, CapacityRecord

_SETTINGS = {
    "chunk_size": "Tuned chunk size",
    "prefill_chunk_size": "  of the prefill pool",
    "max_batch_size": "Tuned batch size",
    "router": "Tuned router",
}


def searched_name(plan: CapacityRecord) -> str:
    if plan.find == "concurrency":
        return f"Concurrent {'sessions' if plan.scenario.arrivals == 'sessions' else 'requests'}"
    return plan.find.capitalize()


def searched_workload(plan: CapacityRecord) -> str:
    """The part of the traffic that the search did not vary."""
    scenario, provenance = plan.scenario, plan.provenance
    name, played = trace_name(provenance["trace"], provenance["stand_in"], scenario, provenance), provenance["played"]
    if plan.find == "instances":
        return f"{name}: {traffic(played, scenario)}"
    if scenario.run_s:
        warmup = f", of which the first {duration(scenario.warmup_s)} do not count" * bool(scenario.warmup_s)
        return f"{name}: sessions for {duration(scenario.run_s)}{warmup}"
    about = f"{name}: {played['requests']:,} requests"
    if plan.find == "load" and played["load"] and scenario.arrivals == "open":
        own_per_s = played["requests"] / played["arrival_window_s"] / played["load"]
        about += f", which a load of 1 sends at {rate(own_per_s)} a second"
    return about


def page_of_capacity(plan: CapacityRecord) -> Page:
    scenario, provenance, policies = plan.scenario, plan.provenance, plan.table.to_dicts()
    name, form = ANSWERS[plan.find], "{:.3g}".format if plan.find == "load" else "{:,.0f}".format
    fewest = "Fewest decode instances" if scenario.prefill_instances else "Fewest instances"
    label = {"load": f"{plan.rule.capitalize()} capacity, load", "instances": fewest}.get(
        plan.find, searched_name(plan)
    )

    def row(label: str, key: str, show: Callable[[Any], str]) -> list[Row]:
        cells = ["–" if policy.get(key) is None else show(policy[key]) for policy in policies]
        return [Row(label, cells)] if key == name or set(cells) != {"–"} else []

    def span(label: str, *ends: str, key: str = name, show: Callable[[Any], str] = form) -> list[Row]:
        pairs = [[policy[f"{key}_{end}"] for end in ends] for policy in policies]
        cells = ["–" if None in pair else " to ".join(map(show, pair)) for pair in pairs]
        return [Row(label, cells)] if set(cells) != {"–"} else []

    def setting(key: str) -> Row:
        values = (policy["settings"][key] or "its own" for policy in policies)
        return Row(_SETTINGS[key], [value if isinstance(value, str) else f"{value:,}" for value in values])

    seeds = plan.table["seeds"].to_numpy().max()
    sections = [
        [
            *row(label, name, form),
            *span(
                f"  with {seeds - 1} resamples" if "resampled" in provenance else f"  over {seeds} seeds", "min", "max"
            ),
            *span("  95% interval", "low", "high"),
            *row("  requests a second", "qps", "{:,.1f}".format),
            *row("  then limited by", "limited_by", str),
        ],
        [
            *row(f"Against {policies[0]['policy']}", "ratio_to_first", ratio),
            *span("  95% interval", "low", "high", key="ratio_to_first", show=ratio),
        ],
        [
            *row("Bound on any policy", "bound", form),
            *row("  share of it reached", "bound_share", "{:.0%}".format),
            *row("With oracle eviction (no server can)", "with_oracle_eviction", form),
        ],
        [
            *(each for key in LATENCIES for each in row(latency_label(key), key, duration)),
            *row("Lost", "lost_rate", percent),
        ],
        list(map(setting, policies[0]["settings"] or ())),
        [
            *row("GPUs", "gpus", "{:,}".format),
            *row("GPU-hours for this traffic", "gpu_hours", "{:,.2f}".format),
            *row("  cost", "cost", "{:,.2f}".format),
            *row("  for a million good tokens", "cost_per_million_tokens", "{:.3g}".format),
        ],
    ]
    cluster = (cluster_name if plan.find == "instances" else sized_cluster)(scenario, provenance)
    heading = [
        searched_workload(plan),
        cluster + settings_label(scenario, provenance),
        *prefill_pool_lines(scenario, provenance),
        rule_sentence(plan.rule, plan.thresholds),
    ]
    return Page(heading, [policy["policy"] for policy in policies], list(filter(None, sections)), _notes(plan))


def _bound_notes(plan: CapacityRecord) -> list[str]:
    shares = [share for policy in plan.table.to_dicts() if (share := policy.get("bound_share"))]
    if not shares:
        return []
    if max(shares) > 1:
        return ["An answer is beyond the bound, so the run saw lighter traffic than the whole trace has. Play longer."]
    return ["The bound assumes perfect reuse, even load and the most efficient steps, so no policy reaches it."]


def _notes(plan: CapacityRecord) -> list[str]:
    """A problem that several policies have is told once, and a warning that it repeats is not told again."""
    sufferers: dict[str, list[str]] = {}
    for policy, problem in plan.table.drop_nulls("problem").select("policy", "problem").iter_rows():
        sufferers.setdefault(problem.removesuffix(plan.provenance.get("long_prompts", "")).strip(), []).append(policy)
    notes = [f"{', '.join(policies)}: {problem}" for problem, policies in sufferers.items() if problem]
    notes += [plan.provenance["fails_service_rule"]] if "fails_service_rule" in plan.provenance else []
    notes += [targets_note(plan.provenance), *_bound_notes(plan)]
    if held := plan.provenance.get("held"):
        notes.append(f"Not tuned, because the scenario sets them: {', '.join(held)}.")
    if "resampled" in plan.provenance:
        notes.append(
            "The answer is for the trace as recorded. Its interval comes from resamples; more seeds sharpen it."
        )
    elif plan.find != "load" and plan.table["seeds"].to_numpy().max() > 1:
        notes.append("The answer is the worst seed's. The intervals and the ratios are of the mean over the seeds.")
    if fewest := plan.provenance.get("too_few_to_resample"):
        notes.append(f"There is no interval, because a trace of fewer than {fewest} sessions cannot be resampled.")
    if "load_is_qps" in plan.provenance:
        notes.append("The trace has no start times, so they are drawn, and a load of 1 is one request a second.")
    if plan.scenario.prefill_pool.hardware != plan.scenario.hardware and plan.table["cost"].is_not_null().any():
        notes.append("The GPUs of both pools are charged at the one price.")
    return notes + assumptions(plan.provenance, plan.provenance["stand_in"])
