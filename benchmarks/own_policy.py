"""A user's copy of Cascade's order, restore, victim and chunk rules, against the built-in policy."""

import sys
import time

from measuring import REPEATS, report

import cascade
from cascade.scheduler.budget import budget_left_s
from cascade.scheduler.policies.cascade import within_budget


def order(request, instance, state):
    return 0, budget_left_s(request, request.estimate_s, 0.0)


def restore(request, instance, state, offer):
    return within_budget(request, instance, state, offer)


def victim(request, instance, state):
    return request.tier, budget_left_s(request, request.estimate_s, instance.now_s)


def chunk_size(request, instance, state):
    return state.chunk_size


def main() -> None:
    scenario = cascade.Scenario(load=1.2)
    cascade.simulate(scenario.replace(duration_s=10), progress=False)
    began_s = time.perf_counter()
    copy = cascade.get_policy("cascade").replace(order=order, restore=restore, victim=victim, chunk_size=chunk_size)
    cascade.register_policy("copy", copy)
    report("Compiling four hooks", time.perf_counter() - began_s, "s")
    runs = [cascade.compare(scenario, ["cascade", "copy"], progress=False) for _ in range(REPEATS)]
    if not runs[0]["copy"].requests.equals(runs[0]["cascade"].requests):
        sys.exit("The copy does not behave as the built-in policy does.")
    built_in_s, copy_s = (min(run[policy].summary["engine_cpu_s"] for run in runs) for policy in ("cascade", "copy"))
    report("Engine time, the copy over the built-in", copy_s / built_in_s, "×", at_most=1.5)


if __name__ == "__main__":
    main()
