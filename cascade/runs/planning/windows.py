"""The busiest part of a long trace, on which candidates are compared before one is confirmed on the whole."""

from typing import NamedTuple

import numpy as np

from cascade.scenario import Scenario
from cascade.traces.trace import Trace, load_factor
from cascade.workload import selected

_WARM_UP = 0.25  # of a window's length, played before it to fill the caches and the queues
_WORTH_CUTTING = 2.5  # times a window's requests
_OUTPUT_WEIGHT = 4  # roughly what an output token costs, in prompt tokens


class Window(NamedTuple):
    """In the trace's own time."""

    start_s: float
    warmup_s: float
    duration_s: float
    load_a_qps: float

    def of(self, scenario: Scenario) -> Scenario:
        load = scenario.qps * self.load_a_qps if scenario.qps else scenario.load or 1.0  # or qps would level the peak
        return scenario.replace(
            start_s=self.start_s, duration_s=self.duration_s, warmup_s=self.warmup_s / load, load=load
        )


def busiest(scenario: Scenario, whole: Trace, requests: int, played_s: float) -> Window | None:
    """With at least so many requests and seconds. None if the trace is hardly longer, or replies set its pace."""
    if scenario.arrivals == "sessions" or scenario.concurrency or scenario.resample or not whole.has_arrivals:
        return None
    trace = selected(scenario.replace(sample=1.0), whole)
    if len(trace) * scenario.sample < _WORTH_CUTTING * requests or not trace.duration_s:
        return None
    arrival_s, load_a_qps = trace.arrival_s, load_factor(trace, 1 / scenario.sample)
    load = scenario.qps * load_a_qps if scenario.qps else scenario.load or 1.0
    length_s = max(played_s * load, requests * load_a_qps)
    ends = np.searchsorted(arrival_s, arrival_s + length_s)
    work = np.append(0, np.cumsum(trace.input_tokens + _OUTPUT_WEIGHT * trace.output_tokens))
    peak = int(np.argmax(work[ends] - work[:-1]))
    first = int(np.searchsorted(arrival_s, arrival_s[peak] - _WARM_UP * length_s))
    if len(trace) < _WORTH_CUTTING * (ends[peak] - first):
        return None
    offset_s, warmup_s = (
        whole.arrival_s[np.searchsorted(whole.arrival_s, scenario.start_s)],
        arrival_s[peak] - arrival_s[first],
    )
    return Window(float(offset_s + arrival_s[first]), 0.99 * float(warmup_s), float(warmup_s + length_s), load_a_qps)
