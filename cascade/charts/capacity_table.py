"""The table of a capacity search."""

from typing import Any

from cascade.charts.labels import assumptions, cluster_name, trace_name
from cascade.charts.tables import Page, Row
from cascade.result import CapacityRecord


def page_of_capacity(plan: CapacityRecord) -> Page:
    scenario, provenance, policies = plan.scenario, plan.provenance, plan.table.to_dicts()
    by_load = plan.find == "load"
    name, form = ("fair_capacity_load", "{:.3g}") if by_load else ("fewest_instances", "{:,}")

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
            *row("Fair capacity, load" if by_load else "Fewest instances", name, form),
            *([Row(f"  over {seeds} seeds", list(map(spread, policies)))] if seeds > 1 else []),
            *row("  requests a second", "qps", "{:,.1f}"),
            *row("  limited by", "limited_by", "{}"),
        ],
        [
            *row("GPUs", "gpus", "{:,}"),
            *row("GPU-hours for this traffic", "gpu_hours", "{:,.2f}"),
            *row("  cost", "cost", "{:,.2f}"),
            *row("  for a million good tokens", "cost_per_million_tokens", "{:.3g}"),
        ],
    ]
    cluster = cluster_name(scenario, provenance)
    heading = [
        trace_name(provenance["trace"], provenance["stand_in"], scenario),
        f"{scenario.instances} × {cluster}" if by_load else cluster,
        f"A run passes if {100 * plan.thresholds.overall:.4g}% of all requests meet their SLO, "
        f"and {100 * plan.thresholds.by_length:.4g}% in every bin of input length.",
    ]
    problems = [f"{policy['policy']}: {policy['problem']}" for policy in policies if policy["problem"]]
    return Page(
        heading,
        [policy["policy"] for policy in policies],
        sections,
        problems + assumptions(provenance, provenance["stand_in"]),
    )
