"""What the hook adds to vLLM's `schedule()`, with 128 requests running and 1,000 waiting.

Runs in the environment of `make test-live`. The two schedulers take their steps in turn, on requests drawn alike.
"""

import os
import statistics
import tempfile
import time

os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"

import numpy as np
from cpu_worker import rig
from cpu_worker.in_process import Core
from measuring import report

from cascade.live.client import random_tokens

ENGINE = rig.ENGINE.model_copy(update={"chunk_size": 512, "max_batch_size": 128, "hbm_kv_tokens": 600_000})
WAITING = 1000
STEPS = 3000
CASES = {"128 decodes, nobody admitted": (3000, 3001), "requests come and go": (100, 1000)}


def schedule_times_s(cores: list[Core], output_range: tuple[int, int]) -> list[list[float]]:
    random, serial = np.random.default_rng(0), 0
    times_s: list[list[float]] = [[] for _ in cores]
    while len(times_s[0]) < STEPS:
        for core_index, core in enumerate(cores):
            scheduler, serials = core.scheduler, range(serial, serial + WAITING - len(core.scheduler.waiting))
            for number in serials:
                prompt = random_tokens(int(random.integers(100, 1000)), number)
                outputs = int(random.integers(*output_range))
                core.add(str(number), prompt, outputs, cascade_ttft_s=float(random.choice([0.5, 5, 60, 600])))
            serial += len(serials)
            is_full = len(scheduler.running) >= ENGINE.max_batch_size - 2
            began_s = time.perf_counter()
            step = scheduler.schedule()
            if is_full:
                times_s[core_index].append(time.perf_counter() - began_s)
            core.finish_without_worker(step)
    return times_s


def main() -> None:
    for case, output_range in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            config = rig.write_config(folder, ENGINE, hardware="h100", model="llama3.1-8b", decision_log=None)
            with Core(None, ENGINE) as stock, Core(config, ENGINE) as hooked:
                times_s = schedule_times_s([stock, hooked], output_range)
        print(case)
        for name, average in (("median", statistics.median), ("mean", statistics.fmean)):
            stock_s, hooked_s = map(average, times_s)
            report(f"  stock schedule(), {name}", stock_s * 1e6, "µs")
            report(f"  added by the hook, {name}", 100 * (hooked_s / stock_s - 1), "%", at_most=10)


if __name__ == "__main__":
    main()
