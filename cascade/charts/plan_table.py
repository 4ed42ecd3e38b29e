"""A plan as a table, with its verdict and its commands."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cascade.catalog import SIZE_THEIR_STEPS
from cascade.charts.labels import (
    assumptions,
    count,
    duration,
    latency_label,
    parallelism,
    percent,
    rule_sentence,
    targets_note,
    workload_label,
)
from cascade.charts.tables import NOT_MATHEMATICS, Page, Row, escape
from cascade.errors import printable
from cascade.result import ATTAINMENT, BIN_ATTAINMENT, HOURS_A_MONTH, LATENCIES, PlanRecord, Thresholds
from cascade.scenario import Scenario

_NO_SHADOW = "# The hook is not planned for this deployment. For shadow mode, take one that has a single pool."


def row_names(scenarios: Sequence[Scenario]) -> list[str]:
    return [
        printable(f"{rank}. {_gpu_names(each)}, {_scheduler(each)}{', split' * bool(each.prefill_instances)}")
        for rank, each in enumerate(scenarios, 1)
    ]


def _gpu_names(scenario: Scenario) -> str:
    return " and ".join(dict.fromkeys(Path(pool.hardware).name for pool in (scenario.prefill_pool, scenario)))


def _scheduler(scenario: Scenario) -> str:
    return "stock vLLM" if scenario.policy == "fcfs" else scenario.policy


def workload_line(plan: PlanRecord) -> str:
    scenario, summary = plan.scenarios[0], plan.rows[0]["summary"]
    model = plan.provenance.get("served_model", scenario.model)
    return printable(f"{model} for {workload_label(summary, scenario, plan.provenance)}")


def stress_label(plan: PlanRecord) -> str:
    return f"{100 * plan.headroom:.3g}% more traffic{' and one instance down' * plan.one_down}"


def verdict(plan: PlanRecord) -> str:
    """The cheapest, and what the hook is worth."""

    def price(at: int) -> str:
        row, scenario = plan.rows[at], plan.scenarios[at]
        gpus = f"{row['gpus']:,} GPU{'s' * (row['gpus'] > 1)} ({_gpu_names(scenario)})"
        pools = ", disaggregated" * bool(scenario.prefill_instances)
        return gpus + (f" at {count(cost)} a month" if (cost := row["cost_per_month"]) else "") + pools

    def cheapest(*, is_stock: bool, in_one_pool: bool = False) -> int | None:
        places = (at for at, row in enumerate(plan.rows) if row["is_stock"] == is_stock)
        return next((at for at in places if not (in_one_pool and plan.scenarios[at].prefill_instances)), None)

    stock, hooked = cheapest(is_stock=True), cheapest(is_stock=False)
    if stock is None or hooked is None:
        return f"The cheapest is {price(0)}, with {_scheduler(plan.scenarios[0])}."
    stock_cost, hooked_cost = (plan.rows[at]["cost_per_month"] or plan.rows[at]["gpus"] for at in (stock, hooked))
    worth = (
        f"The hook saves {1 - hooked_cost / stock_cost:.0%}."
        if hooked_cost < stock_cost
        else "The hook saves nothing here."
    )
    together = cheapest(is_stock=True, in_one_pool=True)
    like_for_like = "" if together is None or together == stock else f". In one pool it needs {price(together)}"
    return f"Stock vLLM needs {price(stock)}{like_for_like}, and Cascade {price(hooked)}. {worth}"


def page_of_plan(plan: PlanRecord) -> Page:
    def of_scenarios(label: str, show: Callable[[Scenario], object]) -> list[Row]:
        cells = [str(show(each) or "–") for each in plan.scenarios]
        return [Row(label, cells)] if set(cells) != {"–"} else []

    def of_rows(label: str, show: Callable[[Any], str], *keys: str) -> list[Row]:
        values = [row[keys[0]][keys[1]] if keys[1:] else row[keys[0]] for row in plan.rows]
        return [Row(label, ["–" if value is None else show(value) for value in values])] if {*values} != {None} else []

    def pool(one: Scenario) -> str:
        return f"{one.instances} × {parallelism(one)}"

    def chunks(one: Scenario) -> str:
        return count(one.prefill_pool.chunk_size) + "+" * (one.policy in SIZE_THEIR_STEPS)

    sections = [
        [
            *of_rows("GPUs", count, "gpus"),
            *of_rows("Cost a month", count, "cost_per_month"),
            *of_rows("  for 1M output tokens", "{:.3g}".format, "cost_per_million_tokens"),
        ],
        [
            *of_scenarios("Instances", pool),
            *of_scenarios("  and to prefill", lambda one: one.prefill_instances and pool(one.prefill_pool)),
            *of_scenarios("Chunk size", chunks),
            *of_scenarios("  to decode", lambda one: one.prefill_instances and count(one.chunk_size)),
            *of_scenarios("Batch size", lambda one: count(one.max_batch_size)),
            *of_scenarios("Router", lambda one: one.prefill_pool.instances * one.attention_dp > 1 and one.router),
            *of_scenarios("DRAM a node, GB", lambda one: one.dram_gb and count(one.dram_gb)),
            *of_scenarios("NVMe a node, GB", lambda one: one.nvme_gb and count(one.nvme_gb)),
        ],
        [
            *(row for key in LATENCIES for row in of_rows(latency_label(key), duration, "summary", key)),
            *of_rows("SLO violations", percent, "summary", "violation_rate"),
            *of_rows("Lost", percent, "summary", "lost_rate"),
        ],
        [
            *of_rows("Passes at", "{:.2f}× load".format, "capacity_load"),
            *of_rows("  then limited by", str, "limited_by"),
        ],
    ]
    scenario, weights = plan.scenarios[0], " or ".join(dict.fromkeys(row["weights"] for row in plan.rows))
    rule = rule_sentence("service", Thresholds(ATTAINMENT, BIN_ATTAINMENT))
    heading = [
        verdict(plan),
        f"{workload_line(plan)}. {weights} weights, {scenario.kv_dtype} KV.",
        f"{targets_note(plan.provenance)} Latencies are at this load.",
        f"{rule} Each also passes with {stress_label(plan)}.",
    ]
    return Page(heading, row_names(plan.scenarios), sections, _notes(plan))


def _notes(plan: PlanRecord) -> list[str]:
    """What several rows share is told once."""
    notes = list(plan.notes)
    for key in ("limit", "problem", "validation"):
        ranks: dict[str, list[str]] = {}
        for rank, row in enumerate(plan.rows, 1):
            ranks.setdefault(row[key], []).append(str(rank))
        notes += [f"{', '.join(of_rows)}: {text}" for text, of_rows in ranks.items() if text]
    if plan.rows[0]["cost_per_month"]:
        notes.append(
            f"Costs are for {HOURS_A_MONTH} hours of GPUs at this load. A node's DRAM and NVMe come with its GPUs."
        )
    assumed = list(dict.fromkeys(name for row in plan.rows for name in row["assumed_figures"]))
    provenance = {key: value for key, value in plan.provenance.items() if key != "validation"}
    return notes + assumptions(provenance | {"assumed_figures": assumed}, plan.rows[0]["summary"]["stand_in"])


def _scripts(plan: PlanRecord, *, in_shadow: bool) -> dict[str, list[str]]:
    scripts = (row["shadow_script" if in_shadow else "script"] or _NO_SHADOW for row in plan.rows)
    lines = (list(map(printable, script.split("\n"))) for script in scripts)
    return dict(zip(row_names(plan.scenarios), lines, strict=True))


def commands_as_text(plan: PlanRecord, *, in_shadow: bool = False) -> str:
    return "\n\n".join("\n".join([f"# {name}", *lines]) for name, lines in _scripts(plan, in_shadow=in_shadow).items())


def commands_as_html(plan: PlanRecord) -> str:
    return "".join(
        f'<details class="{NOT_MATHEMATICS}"><summary>To start {escape(name)}{", in shadow mode" * in_shadow}</summary>'
        f'<pre style="white-space:pre-wrap;overflow-wrap:anywhere">{"<br>".join(map(escape, lines))}</pre></details>'
        for in_shadow in (False, True)
        for name, lines in _scripts(plan, in_shadow=in_shadow).items()
        if lines != [_NO_SHADOW]
    )
