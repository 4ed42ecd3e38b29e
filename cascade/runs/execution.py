"""Running one prepared experiment on its backend, and recording where the result came from."""

import functools
import platform
import re
from collections.abc import Iterable
from typing import Any

import numba
import numpy as np
import polars as pl

import cascade
from cascade.backends import metrics, vidur
from cascade.backends.caveats import workload_caveats
from cascade.backends.experiment import Experiment
from cascade.backends.native import driver
from cascade.backends.native.watchers import Watcher
from cascade.backends.pool_metrics import summarize_pools
from cascade.errors import warn_at_users_line
from cascade.profiles.deployment import Deployment, extrapolation
from cascade.profiles.evidence import deployment_notes
from cascade.progress import Progress, progress_bar
from cascade.result import CAVEATS, RunRecord
from cascade.scenario import Scenario


def warn_of_caveats(provenances: Iterable[dict[str, Any]]) -> None:
    """Each once, however many of the runs it bears on. Of those that differ only in their figures, the last."""
    messages = (each[caveat] for each in provenances for caveat in CAVEATS if caveat in each)
    for message in {re.sub(r"\b\d[\d,.]*", "", message): message for message in messages}.values():
        warn_at_users_line(message)


def run_with_progress(experiment: Experiment, *, shown: bool) -> RunRecord:
    with progress_bar(experiment.scenario.policy, len(experiment.trace), "requests", shown=shown) as report:
        return run_experiment(experiment, report)


def run_experiment(experiment: Experiment, report: Progress, watcher: Watcher | None = None) -> RunRecord:
    """A watched run is the native engine's, since only that keeps an event log."""
    is_on_vidur = experiment.scenario.backend == "vidur" and watcher is None
    run = vidur.run if is_on_vidur else functools.partial(driver.run, watcher=watcher)
    while (outcomes := run(experiment, report)).ran_out:
        experiment = experiment.with_more_sessions()
    requests = metrics.request_table(experiment, outcomes.requests)
    summary = metrics.summarize(experiment, requests, outcomes.engine_cpu_s)
    summary |= summarize_pools(experiment, requests, outcomes)
    origin: dict[str, Any] = provenance(experiment) | workload_caveats(experiment, requests)
    if is_on_vidur:
        origin["versions"]["vidur"] = vidur.VERSION
    scenario, deployment = experiment.scenario, experiment.deployment
    too_far = extrapolation(scenario, deployment.coverage, requests)
    if deployment.prefill:
        too_far = too_far or extrapolation(scenario.prefill_pool, deployment.prefill.coverage, requests)
    if too_far:
        origin["extrapolation"] = too_far
    return RunRecord(experiment.scenario, summary, requests, origin)


def provenance(experiment: Experiment) -> dict[str, Any]:
    trace, deployment, tiered = experiment.trace, experiment.deployment, experiment.deployment.prefill_pool
    versions = {module.__name__: module.__version__ for module in (cascade, numba, np, pl)}
    return {
        "versions": {**versions, "python": platform.python_version()},
        "trace_sha256": experiment.trace_checksum,
        "trace_format": trace.format,
        "trace_duration_s": experiment.whole_trace_s,
        "trace_notes": list(trace.notes),
        "weights": deployment.weights,
        "guardband": float(experiment.new_policy_state().guardband),
        "slo": {name: dict(vars(targets)) for name, targets in experiment.targets.items()},
        "slo_origins": experiment.target_origins,
        "kv_bytes_per_token": deployment.kv_bytes_per_token,
        "state_bytes_per_sequence": deployment.kv.state_bytes,
        "stored_bytes_per_token": tiered.kv.stored_bytes_per_token,
        "block_size": deployment.kv.block_size,
        "hbm_kv_tokens": deployment.hbm_tokens * experiment.scenario.attention_dp,
        "dram_kv_tokens": tiered.dram_blocks * tiered.kv.block_size,
        "nvme_kv_tokens": tiered.nvme_blocks * tiered.kv.block_size,
        "assumed_figures": list(deployment.assumed),
        **_of_prefill_pool(experiment.scenario, deployment),
        **deployment_notes(experiment.scenario, deployment),
        **({"assumed_think_times": plan.assumed} if (plan := experiment.sessions) and plan.assumed else {}),
        **({"unused_route_hook": unused} if (unused := experiment.unused_route_hook) else {}),
        **({"served_model": deployment.served_model} if deployment.served_model else {}),
    }


def _of_prefill_pool(scenario: Scenario, decode: Deployment) -> dict[str, Any]:
    if (prefill := decode.prefill) is None:
        return {}
    ranks = scenario.prefill_pool.attention_dp
    return {
        "prefill_weights": prefill.weights,
        "prefill_hbm_kv_tokens": prefill.hbm_tokens * ranks,
        "kv_transfer_gb_per_s": {
            "prefill": prefill.handoff_gb_per_s * ranks,
            "decode": decode.handoff_gb_per_s * scenario.attention_dp,
        },
    }
