"""One run of a batch: gathered where the user's files are, and carried out wherever there is a core."""

import dataclasses
import pickle
import threading
from functools import lru_cache
from typing import Any, NamedTuple

from cascade.errors import CascadeError
from cascade.experiment import assemble
from cascade.profiles.deployment import Deployment
from cascade.progress import Progress
from cascade.scenario import Scenario
from cascade.scheduler.hooks import Hooks
from cascade.scheduler.policies import compile_policy
from cascade.simulation import run_experiment
from cascade.sweeps.distributions import distributions
from cascade.traces.loading import load_trace
from cascade.traces.trace import Trace

Outcome = dict[str, Any]  # `summary`, `provenance` and `distributions`; or else `error`

_LOADING = threading.Lock()


class Job(NamedTuple):
    key: str
    scenario: Scenario
    trace_checksum: str | None  # when the key was made

    @property
    def source(self) -> tuple[str | Trace, int | None, int, str | None]:
        """Equal for the jobs that play the same requests."""
        scenario = self.scenario
        seed = scenario.seed if self.trace_checksum is None else 0
        return scenario.trace, scenario.trace_block_size, seed, self.trace_checksum

    def load_trace(self) -> Trace:
        with _LOADING:  # so that threads do not all load the same one
            return _loaded(*self.source)


def carry_out(job: Job, trace: Trace, deployment: Deployment, report: Progress, pickled_policy: bytes = b"") -> Outcome:
    experiment = assemble(job.scenario, trace, deployment)
    if pickled_policy:
        experiment = dataclasses.replace(experiment, own_hooks=_unpickled_hooks(pickled_policy))
    result = run_experiment(experiment, report)
    return {
        "summary": result.summary,
        "provenance": result.provenance,
        "distributions": distributions(experiment, result.requests),
    }


def failure(error: BaseException) -> Outcome:
    return {"error": str(error) if isinstance(error, CascadeError) else f"{type(error).__name__}: {error}"}


@lru_cache(maxsize=2)
def _loaded(source: str | Trace, block_size: int | None, seed: int, checksum: str | None) -> Trace:
    trace = source if isinstance(source, Trace) else load_trace(source, block_size=block_size, seed=seed)
    if checksum not in (None, trace.checksum):
        raise CascadeError(f"{trace.name} changed during the sweep. Run the sweep again.")
    return trace


@lru_cache(maxsize=16)
def _unpickled_hooks(pickled_policy: bytes) -> Hooks:
    return compile_policy(pickle.loads(pickled_policy))
