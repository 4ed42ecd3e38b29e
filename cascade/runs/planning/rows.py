"""What a plan says of each answer: its cost, its commands, what limits it, and how it fares at other sizes."""

import math
from typing import Any, NamedTuple

from cascade.backends.experiment import assemble
from cascade.charts.labels import duration, growing_queue
from cascade.commands.writing import launch
from cascade.profiles.deployment import deploy
from cascade.result import HOURS_A_MONTH, LATENCIES
from cascade.runs.capacity_problems import too_little_traffic, too_small_to_decide, what_fails
from cascade.runs.jobs import loaded_trace
from cascade.runs.planning.finder import Answer
from cascade.runs.planning.sizer import Sizer
from cascade.runs.planning.space import STOCK, Space
from cascade.runs.rules import SERVICE
from cascade.runs.trials import Steps, Trial
from cascade.scenario import Scenario, scenario_fields

_MORE_LOADS = (1.05, 1.1, 1.2, 1.35, 1.5, 2, 3)  # beyond the headroom, until one fails
_SHORT_S, _FEW_REQUESTS = 300, 1000
_OTHER_SIZES = (0.85, 1.25, 1.6)  # for the chart


class Surroundings(NamedTuple):
    more_load: float  # the most that passed, beyond the headroom
    failing: Trial | None  # at the next load
    other_sizes: list[Trial]


def surroundings_of(sizer: Sizer, answer: Answer) -> Steps[Surroundings]:
    space, candidate, most, failing = sizer.space, answer.candidate, 1.0, None
    for more in _MORE_LOADS:
        (trial,) = yield from sizer.judged([candidate], more=more)
        if trial.shortfall:
            failing = trial
            break
        most = more

    def scaled(share: float) -> Scenario:
        whole = math.floor if share < 1 else math.ceil
        sizes = {pool: whole(share * getattr(candidate, pool)) for pool in space.pools(candidate)}
        return candidate.replace(**{pool: max(1 + space.spares, size) for pool, size in sizes.items()})

    others = [one for one in dict.fromkeys(map(scaled, _OTHER_SIZES)) if one != candidate]
    return Surroundings(most, failing, (yield from sizer.judged(others)))


def row_of(space: Space, answer: Answer, beyond: Surroundings) -> dict[str, Any]:
    scenario, summary, provenance, *_ = answer.as_asked
    cost = space.cost(scenario) if space.prices else None
    tokens_a_month = summary["goodput_tokens_per_s"] * 3600 * HOURS_A_MONTH
    return {
        "scenario": scenario_fields(scenario),
        "gpus": scenario.gpus,
        "cost_per_month": cost,
        "cost_per_million_tokens": cost and cost / tokens_a_month * 1e6,
        "is_stock": scenario.policy == STOCK,
        **{key: provenance[key] for key in ("weights", "slo", "validation", "assumed_figures")},
        "capacity_load": round((1 + space.headroom) * beyond.more_load, 4),
        "limited_by": beyond.failing and beyond.failing.shortfall,
        "limit": beyond.failing and _limit(beyond.failing.summary),
        "problem": _problem(space, answer),
        **launch(scenario, provenance["slo"])._asdict(),
        "summary": summary,
        "headroom_summary": answer.stressed.summary,
    }


def curve_of(space: Space, answer: Answer, beyond: Surroundings) -> list[dict[str, Any]]:
    return [
        {"cost": space.cost(trial.scenario), "passes": not trial.shortfall, "is_answer": trial is answer.stressed}
        | {key: trial.summary[key] for key in LATENCIES}
        for trial in [answer.stressed, *beyond.other_sizes]
    ]


def _problem(space: Space, answer: Answer) -> str | None:
    scenario, summary = answer.as_asked.scenario, answer.as_asked.summary
    doubts = [growing_queue(answer.stressed.summary), too_small_to_decide(answer.stressed.summary, SERVICE)]
    if scenario.remote_restores and scenario.dram_gb:
        doubts.append("With remote_restores on, it counts on other nodes' tiers, which these commands do not share.")
    if (scenario.concurrency or scenario.arrivals == "sessions") and not scenario.run_s:
        stressed = answer.stressed._replace(scenario=space.stressed(answer.candidate))
        doubts.append(
            too_little_traffic(assemble(stressed.scenario, loaded_trace(scenario), deploy(scenario)), stressed)
        )
    if summary["arrival_window_s"] < _SHORT_S or summary["requests"] < _FEW_REQUESTS:
        doubts.append(
            f"{summary['requests']:,} requests over {duration(summary['arrival_window_s'])} are too few for queues and "
            "caches to settle, so this may flatter. Plan on a longer trace."
        )
    return " ".join(filter(None, doubts)) or None


def _limit(summary: dict[str, Any]) -> str:
    failure, _, _remedy = what_fails(summary, SERVICE).partition(";")
    where = f" The bottleneck is the {part}." if (part := summary.get("bottleneck")) else ""
    return f"With more traffic, {failure}.{where}"
