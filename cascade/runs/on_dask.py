"""Jobs on a Dask cluster. Traces, profiles and policies travel with them, so workers need none of the user's files."""

import contextlib
from collections.abc import Generator, Sequence
from typing import Any

from cascade.errors import CascadeError
from cascade.profiles.deployment import Deployment, deploy
from cascade.runs.jobs import Job, Outcome, carry_out, failure
from cascade.runs.keys import code_version
from cascade.scheduler.policies import snapshot_of
from cascade.traces.trace import Trace

_CONNECT_TIMEOUT_S = 10


def connect(scheduler: Any) -> contextlib.AbstractContextManager[Any]:
    """A client for an address, closed afterwards; or the caller's own client, left open."""
    try:
        from distributed import Client
    except ImportError:
        raise CascadeError('Dask is not installed. Run: pip install ".[dask]"') from None
    if isinstance(scheduler, Client):
        return contextlib.nullcontext(scheduler)
    if not isinstance(scheduler, str):
        raise CascadeError(f"scheduler must be an address or a distributed.Client, not {type(scheduler).__name__}.")
    try:
        return contextlib.closing(Client(scheduler, timeout=_CONNECT_TIMEOUT_S, set_as_default=False))
    except (OSError, ValueError) as error:
        raise CascadeError(f"No Dask scheduler answers at {scheduler}. Check the address. ({error})") from None


def run_on_dask(jobs: Sequence[Job], scheduler: Any) -> Generator[tuple[Job, Outcome], None, None]:
    """Each job's outcome as it ends. Closing the generator cancels the rest."""
    with connect(scheduler) as client:
        from distributed import as_completed

        traces: dict[object, Any] = {}
        waiting = {}
        try:
            for job in jobs:
                try:
                    waiting[_submit(client, job, traces)] = job
                except CascadeError as error:
                    yield job, failure(error)
            for future in as_completed(waiting, loop=client.loop):
                try:
                    outcome = future.result()
                except Exception as error:  # also a job that killed its workers, or a lost scheduler
                    outcome = failure(error)
                yield waiting.pop(future), outcome
        finally:
            for future in waiting:
                future.release()


def _submit(client: Any, job: Job, traces: dict[object, Any]) -> Any:
    snapshot = snapshot_of(job.scenario.policy)
    if snapshot and not snapshot.pickled:
        raise CascadeError(f"The policy {job.scenario.policy} reads a value that cannot be sent to a worker.")
    if job.trace_checksum is not None and job.source not in traces:
        # As a task, not scattered: the scheduler can then make it again if its worker dies.
        traces[job.source] = client.submit(_hold, job.load_trace(), pure=False)
    if isinstance(job.scenario.trace, Trace):
        sent = job._replace(scenario=job.scenario.model_copy(update={"trace": job.scenario.trace.name}))
    else:
        sent = job
    pickled_policy = snapshot.pickled if snapshot else b""
    parts = (code_version(), sent, traces.get(job.source), deploy(job.scenario), pickled_policy)
    return client.submit(_work, *parts, pure=False)


def _hold(trace: Trace) -> Trace:
    return trace


def _work(version: str, job: Job, trace: Trace | None, deployment: Deployment, pickled_policy: bytes) -> Outcome:
    if version != code_version():
        raise CascadeError("A Dask worker has another version of Cascade or NumPy. Install the same ones everywhere.")
    return carry_out(job, trace or job.load_trace(), deployment, lambda ended: None, pickled_policy)
