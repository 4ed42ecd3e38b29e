"""Why a search for capacity has no answer, or why its answer should be doubted."""

from collections.abc import Iterator, Sequence
from typing import Any

from cascade.backends.experiment import Experiment
from cascade.charts.labels import duration, growing_queue
from cascade.result import Find
from cascade.runs.rules import SERVICE, Rule, failing_group, small_failures
from cascade.runs.search import root_causes
from cascade.runs.trials import Trial

# With fewer than this for each client, much of a run is its end, when clients have nothing left to start.
_WORK_FOR_A_CLIENT = 4
# Sessions must keep starting for this many of their lifetimes, for as many to be under way as their rate implies.
_LIFETIMES_TO_SETTLE = 2

_MOST_NAMED = 4

_WHY = {
    "infeasible": "would be late even alone on an instance; loosen the TTFT target, or raise tensor_parallel",
    "rejected": "do not fit in HBM or in max_model_len; raise tensor_parallel, or that limit",
    "shed": "are shed by the policy; choose one that serves them",
    "queue": "wait too long in a queue; add instances, raise chunk_size, or try another router",
    "restore": "wait too long for a restore; use a faster tier, or a policy that bounds restores",
    "preemption": "are preempted; give them more HBM, with a higher tensor_parallel",
    "transfer": "wait too long for their hand-off; raise kv_transfer_gb_per_s, or add decode instances",
    "compound": "have too little time to spare for any wait; loosen the TTFT target, or raise tensor_parallel",
    "tpot": "miss their TPOT target; loosen it, or lower chunk_size",
    "timeout": "time out; raise timeout_s",
    "unsent": "are never sent, because an earlier turn of their session was lost",
}
_TO_RELIEVE = {"prefill pool": "prefill_instances", "transfer links": "kv_transfer_gb_per_s"}
_SET_RUN_S = "Set run_s (--run-s), and sessions are drawn again for that long."


def fails_service_rule(answers: Sequence[Trial]) -> str | None:
    failures = [
        f"under {answer.scenario.policy}, {group} (p99 TTFT {duration(answer.summary['ttft_p99_s'])})"
        for answer in answers
        if not answer.shortfall and (group := failing_group(answer.summary, SERVICE))
    ]
    advice = "To size a cluster, set rule to service (--rule service)."
    return f"The fair rule's answer fails the service rule: {'; '.join(failures)}. {advice}" if failures else None


def too_small_to_decide(summary: dict[str, Any], rule: Rule) -> str | None:
    groups = small_failures(summary, rule)[:_MOST_NAMED] if rule.name == "service" else []
    named = "; ".join(f"{group.attainment:.0%} of the {group.requests} of {group.name}" for group in groups)
    return f"Some groups fail, but have too few requests to decide. These meet the SLO: {named}." if groups else None


def what_fails(summary: dict[str, Any], rule: Rule) -> str:
    """The group, the commonest cause, and its remedy."""
    cause, count = max(root_causes(summary).items(), key=lambda item: item[1])
    why = _WHY[cause]
    if cause == "rejected" and summary["violations_by_cause"]["unsent"]:
        why = why.replace(";", ", or follow one that does not;")
    return f"{failing_group(summary, rule)}: {count:,.0f} requests {why}."


def why_none(easiest: Trial, find: Find, rule: Rule) -> str:
    scenario = easiest.scenario
    if find == "instances":
        what, where = "size", f"With {scenario.instances:,} instances"
    else:
        what, where = find, f"At {find} {scenario.load or scenario.qps or scenario.concurrency:,.4g}"
    verdict = f"No {what} meets the SLO under the {rule.name} rule. {where}, {what_fails(easiest.summary, rule)}"
    if (bottleneck := easiest.summary.get("bottleneck")) in _TO_RELIEVE:
        verdict += f" The bottleneck is the {bottleneck}: raise {_TO_RELIEVE[bottleneck]}."
    return " ".join([verdict, *_cold_start(easiest), *_long_prompts(easiest)])


def doubts(experiment: Experiment | None, answer: Trial, find: Find, limits: list[Trial | None]) -> Iterator[str]:
    """`limits` has, for each seed, the run that failed just beyond its answer.

    `experiment` is the answer's, or None if `run_s` draws sessions again, so that they cannot run short.
    """
    never_fails = find != "instances" and None in limits
    if never_fails:
        yield f"The trace is too short to overload this cluster: it passes at the highest {find} that is tried."
    if experiment and (thin := too_little_traffic(experiment, answer)):
        yield thin
    elif never_fails and experiment and experiment.sessions:
        yield _SET_RUN_S
    yield from {doubt for limit in limits if limit for doubt in _cold_start(limit)}
    yield from _long_prompts(answer)
    if growth := growing_queue(answer.summary):
        yield growth


def too_little_traffic(experiment: Experiment, answer: Trial) -> str | None:
    scenario, plan = experiment.scenario, experiment.sessions
    if scenario.concurrency:
        count, unit = (len(plan.start_s), "sessions") if plan else (len(experiment.trace), "requests")
        if count >= _WORK_FOR_A_CLIENT * scenario.concurrency:
            return None
        remedy = _SET_RUN_S if plan else "Play a longer trace, or set arrivals to sessions and give run_s."
        return (
            f"The trace has only {count:,} {unit}, too few to keep {scenario.concurrency:,} clients busy, "
            f"so this answer may flatter the cluster. {remedy}"
        )
    lifetime_s = answer.summary.get("session_mean_s")
    if not (plan and lifetime_s and (scenario.load or scenario.qps)):
        return None
    if plan.period_s >= _LIFETIMES_TO_SETTLE * lifetime_s:
        return None
    return (
        f"At this load all the sessions start within {plan.period_s:,.0f} s, and one lasts {lifetime_s:,.0f} s, so "
        f"fewer are under way than at a steady rate, and this answer flatters the cluster. {_SET_RUN_S}"
    )


def _cold_start(failed: Trial) -> list[str]:
    scenario, summary = failed.scenario, failed.summary
    if (scenario.concurrency or 1) == 1 or scenario.ramp_s is not None:
        return []
    if root_causes(summary)["unsent"] < summary["violation_rate"] * summary["requests"] / 2:
        return []
    return [
        "Lost sessions set the limit. All clients start at once with nothing cached, and that burst alone can lose "
        "them. To start them one by one, set ramp_s and warmup_s."
    ]


def _long_prompts(trial: Trial) -> list[str]:
    return [trial.provenance["long_prompts"]] if "long_prompts" in trial.provenance else []
