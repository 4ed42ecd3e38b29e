"""How many instances serve each trace, and at what load.

The paper sizes its clusters for Mixed only, and with measured GB200 kernels its load does not saturate them.
"""

import math
import statistics
from typing import NamedTuple

from cascade import catalog
from cascade.backends.experiment import prepare
from cascade.cache import RunCache, checksum_at
from cascade.errors import CascadeError
from cascade.estimator import attention_pairs, step_s
from cascade.figures.setup import Setup
from cascade.runs.batch import run_or_raise
from cascade.runs.keys import Keys
from cascade.runs.sweep import with_targets_of
from cascade.scenario import Scenario

_REFERENCE_MODEL = "llama3-70b"  # whose cluster a model that is not in the paper is scaled from
_CLOSE_ENOUGH = 0.02
_LOAD_DIGITS = 4
_FARTHEST_LOAD = 4096


class Load(NamedTuple):
    factor: float
    fcfs_violation_rate: float


def clusters(setup: Setup) -> dict[tuple[str, str], Scenario]:
    """A scenario for each model and trace, at the operating point."""
    factors, placed = loads(setup), {}
    for model in setup.models:
        for trace in setup.traces:
            scenario, load = _sized(setup, model, trace), factors[model, _yardstick(trace)].factor
            if setup.operating_point == "matched" and _yardstick(trace) != trace:
                # Rounding up to whole instances would otherwise leave small clusters far less busy than Mixed's.
                load *= _headroom(setup, model, trace) / _headroom(setup, model, _yardstick(trace))
            placed[model, trace] = scenario.replace(load=_rounded(load))
    return placed


def loads(setup: Setup) -> dict[tuple[str, str], Load]:
    """By model, and the trace that it was found on. The searches advance together, on the native engine."""
    pairs = dict.fromkeys((model, _yardstick(trace)) for model in setup.models for trace in setup.traces)
    bases = {pair: _sized(setup, *pair).replace(policy="fcfs", backend="native") for pair in pairs}
    by_seed = {
        pair: with_targets_of(base, (base.replace(seed=seed) for seed in setup.seeds_for(pair[1]) if seed >= 0))
        for pair, base in bases.items()
    }
    rates: dict[tuple[str, str], dict[float, float]] = {pair: {} for pair in pairs}
    trying = dict.fromkeys(pairs, 1.0)
    while trying:
        scenarios = [scenario.replace(load=load) for pair, load in trying.items() for scenario in by_seed[pair]]
        outcomes = iter(run_or_raise(scenarios, setup.scheduler))
        for pair, load in trying.items():
            rates[pair][load] = statistics.fmean(next(outcomes)["summary"]["violation_rate"] for _ in by_seed[pair])
        searching = trying if setup.operating_point == "matched" else {}
        trying = {pair: guess for pair in searching if (guess := _next_load(rates[pair], *pair))}
    return {pair: Load(*min(tried.items(), key=lambda item: _miss(item[1]))) for pair, tried in rates.items()}


def offered_work(scenario: Scenario) -> float:
    """The instances that the trace would keep busy at its own rate, with full steps and every prefix reused."""
    key = Keys().of(scenario, f"offered work {checksum_at(__file__)}")  # a key covers no code of the figures
    return float(RunCache().remember(key, lambda: _offered_work(scenario)))


def paper_violation_rate() -> float:
    return float(catalog.shipped("paper")["fcfs_violation_rate"])


def _yardstick(trace: str) -> str:
    """The paper's traces share one load factor, found on Mixed. A file has a rate of its own, so it gets its own."""
    return "mixed" if trace in catalog.trace_names() else trace


def _sized(setup: Setup, model: str, trace: str) -> Scenario:
    instances = setup.overrides.get("instances") or math.ceil(_instances_needed(setup, model, trace))
    return setup.scenario(model, trace).replace(instances=instances)


def _headroom(setup: Setup, model: str, trace: str) -> float:
    return _sized(setup, model, trace).instances / _instances_needed(setup, model, trace)


def _instances_needed(setup: Setup, model: str, trace: str) -> float:
    """For each to be offered as much work as one in the paper's cluster is on Mixed."""
    scenario, sizes = setup.scenario(model, trace), catalog.shipped("paper")["mixed_instances"]
    if model in sizes:
        reference = scenario.replace(trace="mixed")
    else:  # without the overrides, which were chosen to suit another model
        reference = Scenario(trace="mixed", model=_REFERENCE_MODEL, duration_s=scenario.duration_s)
        reference = reference.replace(paper_traces=scenario.paper_traces, default_router=scenario.default_router)
    share = 1.0 if reference == scenario else offered_work(scenario) / offered_work(reference)
    return float(sizes[reference.model] * share)


def _rounded(load: float) -> float:
    return float(f"{load:.{_LOAD_DIGITS}g}")


def _offered_work(scenario: Scenario) -> float:
    experiment = prepare(scenario)
    trace, state = experiment.trace, experiment.new_policy_state()
    if trace.duration_s == 0:
        raise CascadeError(f"All the requests of {trace.name} arrive at once, so it has no rate to size a cluster by.")
    inputs, outputs = trace.input_tokens.astype(float), trace.output_tokens.astype(float)
    reused = trace.ideal_hit_rate or 0.0
    prefill, decodes, context = (1 - reused) * inputs.sum(), outputs.sum(), outputs @ (inputs + outputs / 2)
    pairs = (inputs @ inputs) * (1 - reused**2) * attention_pairs(0, 1)
    # The tightest of three limits sets the number of steps: the chunk, the batch, or HBM.
    steps = max((prefill + decodes) / state.chunk_size, decodes / state.max_batch_size, context / state.hbm_tokens)
    mean_step_s = step_s(state, round(decodes / steps), round(context / steps), round(prefill / steps), pairs / steps)
    return float(steps * mean_step_s / trace.duration_s)


def _miss(rate: float) -> float:
    return abs(rate - paper_violation_rate())


def _next_load(rates: dict[float, float], model: str, trace: str) -> float | None:
    """Double or halve until the paper's rate lies between two loads, then bisect. None when done."""
    if min(map(_miss, rates.values())) <= _CLOSE_ENOUGH:
        return None
    light = [load for load, rate in rates.items() if rate < paper_violation_rate()]
    heavy = [load for load in rates if load not in light]
    guess = math.sqrt(max(light) * min(heavy)) if light and heavy else max(light) * 2 if light else min(heavy) / 2
    if not 1 / _FARTHEST_LOAD <= guess <= _FARTHEST_LOAD:
        raise CascadeError(
            f"No load makes FCFS miss the SLO for {paper_violation_rate():.0%} of {trace} on {model}, as it does in "
            f"the paper. It misses {min(rates.values()):.0%} to {max(rates.values()):.0%} at the loads that were "
            "tried. Set operating_point to as-stated to play the trace at its own rate."
        )
    return None if _rounded(guess) in rates else _rounded(guess)
