"""From a Scenario to a Result."""

import dataclasses
import platform
from typing import Any

import numba
import numpy as np
import polars as pl

import cascade
from cascade import metrics
from cascade.backends.native import driver
from cascade.experiment import Experiment, prepare
from cascade.result import Result
from cascade.scenario import Scenario


def simulate(scenario: Scenario, *, progress: bool = True) -> Result:
    """Run the scenario. A run that takes a while shows its progress on standard error, unless told not to."""
    return run_experiment(prepare(scenario), progress=progress)


def run_experiment(experiment: Experiment, *, progress: bool) -> Result:
    outcomes = driver.run(experiment, progress=progress)
    requests = metrics.request_table(experiment, outcomes.requests)
    summary = metrics.summarize(experiment, requests, outcomes.engine_cpu_s)
    return Result(experiment.scenario, summary, requests, _provenance(experiment))


def _provenance(experiment: Experiment) -> dict[str, Any]:
    trace, deployment, block_size = experiment.trace, experiment.deployment, experiment.scenario.block_size
    versions = {module.__name__: module.__version__ for module in (cascade, numba, np, pl)}
    return {
        "versions": {**versions, "python": platform.python_version()},
        "trace_sha256": experiment.trace_checksum,
        "trace_format": trace.format,
        "trace_notes": list(trace.notes),
        "weights": deployment.weights,
        "guardband": float(experiment.new_policy_state().guardband),
        "slo": {name: dataclasses.asdict(targets) for name, targets in experiment.targets.items()},
        "kv_bytes_per_token": deployment.kv_bytes_per_token,
        "hbm_kv_tokens": deployment.hbm_blocks * block_size,
        "dram_kv_tokens": deployment.dram_blocks * block_size,
        "nvme_kv_tokens": deployment.nvme_blocks * block_size,
        "assumed_figures": list(deployment.assumed),
    }
