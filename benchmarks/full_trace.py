"""Engine time and peak memory on the whole synthetic Mixed trace, each run in a process of its own."""

import json
from statistics import median

from measuring import CASCADE_RUN, REPEATS, measure, report, warm_up

from cascade.catalog import PAPER_POLICIES

# The cluster carries a load of about 1, so the second is more than twice that.
LOADS = (1.0, 2.4)


def main() -> None:
    warm_up()
    peak_gb = 0.0
    for load in LOADS:
        for policy in (*PAPER_POLICIES, "cascade-literal", "cascade-plus"):
            runs = [measure([*CASCADE_RUN, "--load", load, "--policy", policy, "--json"]) for _ in range(REPEATS)]
            engine_s = median(json.loads(run.stdout)[0]["engine_cpu_s"] for run in runs)
            report(f"{policy} at load {load}, engine", engine_s, "CPU s", at_most=2)
            peak_gb = max(peak_gb, *(run.peak_gb for run in runs))
    report("peak memory of any of those processes", peak_gb, "GB", at_most=1)


if __name__ == "__main__":
    main()
