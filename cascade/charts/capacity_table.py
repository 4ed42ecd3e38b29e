"""The table of a capacity search."""

from typing import Any

from cascade.charts.labels import (
    assumptions,
    cluster_name,
    prefill_pool_lines,
    settings_label,
    sized_cluster,
    trace_name,
)
from cascade.charts.tables import Page, Row
from cascade.result import ANSWERS, CapacityRecord


def searched_name(plan: CapacityRecord) -> str:
    if plan.find == "concurrency":
        return f"Concurrent {'sessions' if plan.scenario.arrivals == 'sessions' else 'requests'}"
    return plan.find.capitalize()


def page_of_capacity(plan: CapacityRecord) -> Page:
    scenario, provenance, policies = plan.scenario, plan.provenance, plan.table.to_dicts()
    name, form = ANSWERS[plan.find], "{:.3g}" if plan.find == "load" else "{:,}"
    fewest = "Fewest decode instances" if scenario.prefill_instances else "Fewest instances"
    label = {"load": "Fair capacity, load", "instances": fewest}.get(plan.find, searched_name(plan))

    def row(label: str, key: str, pattern: str) -> list[Row]:
        cells = ["–" if policy[key] is None else pattern.format(policy[key]) for policy in policies]
        return [Row(label, cells)] if key == name or set(cells) != {"–"} else []

    def spread(policy: dict[str, Any]) -> str:
        return (
            "–" if policy[name] is None else " to ".join(form.format(policy[f"{name}_{end}"]) for end in ("min", "max"))
        )

    seeds = policies[0]["seeds"]
    sections = [
        [
            *row(label, name, form),
            *([Row(f"  over {seeds} seeds", list(map(spread, policies)))] if seeds > 1 else []),
            *row("  requests a second", "qps", "{:,.1f}"),
            *row("  lost", "lost_rate", "{:.1%}"),
            *row("  limited by", "limited_by", "{}"),
        ],
        [
            *row("GPUs", "gpus", "{:,}"),
            *row("GPU-hours for this traffic", "gpu_hours", "{:,.2f}"),
            *row("  cost", "cost", "{:,.2f}"),
            *row("  for a million good tokens", "cost_per_million_tokens", "{:.3g}"),
        ],
    ]
    cluster = (cluster_name if plan.find == "instances" else sized_cluster)(scenario, provenance)
    heading = [
        trace_name(provenance["trace"], provenance["stand_in"], scenario),
        cluster + settings_label(scenario, provenance),
        *prefill_pool_lines(scenario, provenance),
        f"A run passes if {100 * plan.thresholds.overall:.4g}% of all requests meet their SLO, "
        f"and {100 * plan.thresholds.by_length:.4g}% in every bin of input length.",
    ]
    return Page(heading, [policy["policy"] for policy in policies], sections, _notes(plan))


def _notes(plan: CapacityRecord) -> list[str]:
    """A problem that several policies have is told once, and a warning that it repeats is not told again."""
    sufferers: dict[str, list[str]] = {}
    for policy, problem in plan.table.drop_nulls("problem").select("policy", "problem").iter_rows():
        sufferers.setdefault(problem.removesuffix(plan.provenance.get("long_prompts", "")).strip(), []).append(policy)
    notes = [f"{', '.join(policies)}: {problem}" for problem, policies in sufferers.items() if problem]
    if "load_is_qps" in plan.provenance:
        notes.append("The trace has no start times, so they are drawn, and a load of 1 is one request a second.")
    if plan.scenario.prefill_pool.hardware != plan.scenario.hardware and plan.table["cost"].is_not_null().any():
        notes.append("The GPUs of both pools are charged at the one price.")
    return notes + assumptions(plan.provenance, plan.provenance["stand_in"])
