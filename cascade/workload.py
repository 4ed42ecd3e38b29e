"""Which requests of its trace a scenario plays, and when they arrive."""

import math
from typing import Any

from cascade import catalog
from cascade.fields import TRACE_BOUND_FIELDS
from cascade.scenario import LOADING_FIELDS, Scenario
from cascade.traces import trace as traces
from cascade.traces.resampling import resampled
from cascade.traces.sessions import Floats
from cascade.traces.trace import Trace

_ALIKE_IN_FILES = (
    *("trace_block_size", "trace_time_unit", "trace_columns", "trace_prompts"),
    *("arrivals", "concurrency", "run_s", "max_gap_s", "ramp_s", "warmup_s"),
)


def dropped_fields(old_trace: Any, new_trace: Any) -> list[str]:
    """A new trace is played whole and at its own rate. One file is read, and its clients behave, as the one before."""
    are_files = not any(isinstance(each, str) and each in catalog.all_trace_names() for each in (old_trace, new_trace))
    return [name for name in TRACE_BOUND_FIELDS if not (are_files and name in _ALIKE_IN_FILES)]


def on_trace(scenario: Scenario, trace: Any) -> Scenario:
    """On that trace, without the `dropped_fields`; or as it is, if the trace is its own."""
    if trace == scenario.trace:
        return scenario
    usual = {name: Scenario.model_fields[name].default for name in dropped_fields(scenario.trace, trace)}
    by_class = {
        field: {name: each for name, each in getattr(scenario, field).items() if name == traces.DEFAULT_CLASS}
        for field in ("slo", "fallback_slo")
    }
    return scenario.replace(trace=trace, **usual, **by_class)


def loading_arguments(scenario: Scenario) -> dict[str, Any]:
    return {argument: getattr(scenario, name) for name, argument in LOADING_FIELDS.items()}


def selected(scenario: Scenario, whole: Trace) -> Trace:
    """The scenario's window and sample of the trace."""
    trace, seed = whole, (whole.recipe or {}).get("seed", scenario.seed)  # a loaded trace's seed is the one saved
    if scenario.qps and not whole.has_arrivals:
        trace = traces.with_poisson_arrivals(trace, scenario.qps / scenario.sample, seed)
    if scenario.start_s or scenario.duration_s:
        trace = traces.between(trace, scenario.start_s, scenario.start_s + (scenario.duration_s or math.inf))
    trace = traces.sampled(trace, scenario.sample, seed) if scenario.sample < 1 else trace
    return resampled(trace, scenario.seed, as_sessions=scenario.arrivals == "sessions") if scenario.resample else trace


def played(scenario: Scenario, whole: Trace) -> tuple[Trace, Floats]:
    """The selected requests, and their open-loop arrivals at the scenario's load."""
    trace = selected(scenario, whole)
    load = traces.load_factor(trace, scenario.qps) if scenario.qps and whole.has_arrivals else scenario.load
    return trace, trace.arrival_s / load if load else trace.arrival_s


def depends_on_seed(scenario: Scenario) -> bool:
    """Leaving aside a file without arrivals, which only reading it would reveal."""
    return scenario.resample or scenario.sample < 1 or catalog.is_drawn(scenario.trace, scenario.paper_traces)


def at_load(scenario: Scenario, factor: float) -> Scenario:
    """With so many times its traffic. An open loop's warm-up still covers the same requests."""
    if scenario.concurrency:
        return scenario.replace(concurrency=math.ceil(round(factor * scenario.concurrency, 6)))
    field = "qps" if scenario.qps else "load"
    warmup = {"warmup_s": scenario.warmup_s / factor} if scenario.warmup_s and not scenario.run_s else {}
    return scenario.replace(**{field: float(f"{factor * (getattr(scenario, field) or 1):.6g}")}, **warmup)
