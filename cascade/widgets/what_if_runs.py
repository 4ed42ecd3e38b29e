"""The what-if's runs: its policies side by side, each with its use of the cluster over time."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import polars as pl

from cascade.backends.experiment import assemble
from cascade.backends.native.watchers import Sampler
from cascade.errors import CascadeError
from cascade.profiles.deployment import deploy
from cascade.result import Result
from cascade.runs.comparison import Comparison
from cascade.runs.jobs import Job, usable_cores
from cascade.runs.keys import Keys
from cascade.runs.simulation import run_experiment
from cascade.scenario import Scenario
from cascade.widgets.background import Report


class Run(NamedTuple):
    comparison: Comparison
    usage: dict[str, pl.DataFrame]  # by policy


def run_policies(scenario: Scenario, policies: Sequence[str], report: Report) -> Run:
    if not policies:
        raise CascadeError("Tick at least one policy.")
    deployment = deploy(scenario)
    # As a sweep loads it, so that a file is read again only if it has changed.
    trace = Job("", scenario, Keys().trace_checksum(scenario)).load_trace()
    experiment, ended = assemble(scenario, trace, deployment), dict.fromkeys(policies, 0)

    def run(policy: str) -> tuple[Result, pl.DataFrame]:
        def report_own(requests: int) -> None:
            ended[policy] = requests
            report(sum(ended.values()) / len(policies) / len(experiment.trace))

        report_own(0)
        sampler = Sampler(float(experiment.arrival_s[-1]))
        variant = dataclasses.replace(experiment, scenario=scenario.replace(policy=policy))
        return run_experiment(variant, report_own, sampler), sampler.table

    with ThreadPoolExecutor(usable_cores()) as threads:
        results, usage = zip(*threads.map(run, policies), strict=True)
    return Run(Comparison(results), dict(zip(policies, usage, strict=True)))
