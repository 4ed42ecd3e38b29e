"""Vidur as it ships: its own requests, round robin and Sarathi scheduler. Only the step times are Cascade's."""

import time

import polars as pl

from cascade.backends import vidur
from cascade.backends.experiment import prepare


def run_on_stock_vidur(scenario):
    """Each request's `ttft_s` and `end_s`, and the CPU seconds that it took."""
    experiment = prepare(scenario)
    trace = experiment.trace
    with vidur.borrowed():
        from vidur.config import SarathiSchedulerConfig
        from vidur.entities import Request
        from vidur.simulator import Simulator

        from cascade.backends.vidur.driver import configure

        began_s = time.process_time()
        columns = (experiment.arrival_s, trace.input_tokens, trace.output_tokens)
        requests = [Request(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
        sarathi = SarathiSchedulerConfig(batch_size_cap=scenario.max_batch_size, chunk_size=scenario.chunk_size)
        Simulator(configure(experiment, requests, sarathi)).run()
        cpu_s = time.process_time() - began_s
    times = ((request.prefill_completed_at - request.arrived_at, request.completed_at) for request in requests)
    return pl.DataFrame(times, ["ttft_s", "end_s"], orient="row"), cpu_s
