"""Engine time a request with ten times the requests, and with more instances at the same load each."""

import warnings
from collections.abc import Sequence
from statistics import median

from measuring import REPEATS, report

import cascade
from cascade.traces.mixing import merge

TIMES = 10
CLUSTERS = {"qwen2.5-72b-mha": 9, "llama3-70b": 6}
POLICIES = ("fcfs", "cascade")


def microseconds_a_request(scenarios: Sequence[cascade.Scenario]) -> list[float]:
    """The scenarios take turns, so that a slow spell of the machine falls on them all."""
    rounds = [[cascade.simulate(scenario, progress=False).summary for scenario in scenarios] for _ in range(REPEATS)]
    return [median(1e6 * run["engine_cpu_s"] / run["requests"] for run in runs) for runs in zip(*rounds, strict=True)]


def main() -> None:
    warnings.simplefilter("ignore", cascade.CascadeWarning)  # 1,000 instances get through the trace in a minute
    copies = [cascade.load_trace("mixed", seed=seed) for seed in range(TIMES)]
    longer = merge(copies, [index * copies[0].duration_s for index in range(TIMES)])
    denser = merge(copies, [0.0] * TIMES)
    for model, instances in CLUSTERS.items():
        for policy in POLICIES:
            base = cascade.Scenario(trace=copies[0], model=model, instances=instances, policy=policy)
            wide = base.replace(instances=TIMES * instances)
            scenarios = [base, base.replace(trace=longer), wide.replace(load=TIMES), wide.replace(trace=denser)]
            base_us, longer_us, faster_us, denser_us = microseconds_a_request(scenarios)
            report(f"{instances} × {model}, {policy}, a request", base_us, "µs")
            report("  ten times the requests", longer_us / base_us, "×", at_most=1.5)
            report("  ten times the instances, the trace ten times as fast", faster_us / base_us, "×", at_most=1.5)
            report("  ten times the instances, ten traces side by side", denser_us / base_us, "×", at_most=1.5)
            few, many = (base.replace(instances=count, load=count / instances) for count in (10, 1000))
            few_us, many_us = microseconds_a_request([few, many])
            report("  1,000 instances against 10, the trace sped up to suit", many_us / few_us, "×", at_most=2)


if __name__ == "__main__":
    main()
