"""How near the synthetic `agentic` trace comes to recorded sessions, in its statistics and in what it simulates to.

python benchmarks/agentic_against_recorded.py weka_sessions.tar.xz
"""

import sys
import warnings

import numpy as np

import cascade
from cascade.traces.trace import Trace
from cascade.traces.turns import link_turns

SCENARIO = cascade.Scenario(
    **{"model": "llama3-70b", "instances": 2, "max_model_len": 1_048_576, "policy": "fcfs"},
    **{"arrivals": "sessions", "concurrency": 60, "run_s": 10_800, "warmup_s": 1800, "ramp_s": 1200, "max_gap_s": 300},
    slo={"default": {"ttft_s": 60, "tpot_s": 0.05}},
)
METRICS = ("goodput_tokens_per_s", "hbm_hit_rate", "ttft_p90_s", "tpot_p90_s")
TIERS = {"HBM only": {"dram_gb": 0, "nvme_gb": 0}, "with DRAM": {"nvme_gb": 0}, "with DRAM and NVMe": {}}


def statistics(trace: Trace) -> dict[str, float]:
    _, firsts, turns = np.unique(trace.conversation, return_index=True, return_counts=True)
    think_s = np.delete(link_turns(trace).think_s, firsts)
    columns = {"turns": turns, "first prompt": trace.input_tokens[firsts], "prompt": trace.input_tokens}
    columns |= {"output": trace.output_tokens, "think_s": think_s}
    return {
        **{f"{name}, p{rank}": np.percentile(values, rank) for name, values in columns.items() for rank in (50, 90)},
        "prompts over 131,072": np.mean(trace.input_tokens > 131_072),
        "ideal hit rate": trace.ideal_hit_rate,
    }


def answers(scenario: cascade.Scenario) -> dict[str, float]:
    summary = cascade.simulate(scenario, progress=False).summary
    plans = {
        name: cascade.capacity(scenario.replace(**sizes), "fcfs", find="concurrency", seeds=1, progress=False)
        for name, sizes in TIERS.items()
    }
    capacities = {f"agents, {name}": plan.table["capacity_concurrency"][0] or 0 for name, plan in plans.items()}
    return {**{name: summary[name] for name in METRICS}, **capacities}


if __name__ == "__main__":
    warnings.simplefilter("ignore", cascade.CascadeWarning)
    traces = [cascade.load_trace(sys.argv[1]), *(cascade.load_trace("agentic", seed=seed) for seed in range(3))]
    figures = [statistics(trace) | answers(SCENARIO.replace(trace=trace)) for trace in traces]
    print(f"{'':28}{'recorded':>12}{'synthetic, seeds 0 to 2':>36}")
    for name in figures[0]:
        print(f"{name:28}" + "".join(f"{each[name]:12,.6g}" for each in figures))
