"""Sending a trace's requests to a server, each at its time, however far behind the server is."""

import asyncio
import contextlib
import math
import secrets
import time
import warnings
from typing import Any, NamedTuple

import numpy as np

from cascade import storage
from cascade.backends.experiment import Experiment, prepare
from cascade.errors import CascadeError, CascadeWarning
from cascade.live.client.measurements import Recording, measured_result
from cascade.live.client.prompts import prompt_of
from cascade.live.client.server import Answer, Server, connect, run_to_end
from cascade.live.targets import CLASS_KEY, TARGET_KEY
from cascade.progress import Progress, progress_bar
from cascade.result import Result
from cascade.scenario import Scenario

_TICK_S = 0.02
# The hook publishes twice a second.
_SETTLE_S = 1.2
# The client is behind once it is late by this share of the tightest target, and by more than a busy machine's jitter.
_LAG_SHARE, _JITTER_S = 0.05, 0.02
_OVERRULED = ("invalid_target", "forbidden_target", "clamped_target")


class _Played(NamedTuple):
    began_s: float
    answers: list[Answer]
    lag_s: float


def replay(
    url: str,
    scenario: Scenario,
    *,
    decision_log: storage.PathLike | None = None,
    timeout_s: float = 600.0,
    progress: bool = True,
) -> Result:
    """Play the scenario's trace against a vLLM server, and measure what the simulator would predict.

    The server's `decision_log`, if it is within reach, adds what no client can see. A request that hears nothing
    for `timeout_s` fails.
    """
    if not 0 < timeout_s < math.inf:
        raise CascadeError(f"The timeout must be a positive number of seconds, not {timeout_s}.")
    if decision_log is not None:
        storage.read_bytes(decision_log)  # a wrong path must not cost a run
    if not {"hardware", "slo"} & scenario.model_fields_set:
        _warn(
            f"The SLOs are those of {scenario.model} on {scenario.hardware}. "
            "Set slo, or give the server's profile as hardware."
        )
    experiment = prepare(scenario)
    _allow_many_connections()
    with progress_bar("replay", len(experiment.trace), "requests", shown=progress) as report:
        recording = run_to_end(lambda: _record(url, experiment, timeout_s, report))
    _warn_of_trouble(experiment, recording)
    return measured_result(experiment, recording, decision_log)


async def _record(url: str, experiment: Experiment, timeout_s: float, report: Progress) -> Recording:
    async with connect(url, timeout_s) as server:
        before, salt = await server.metrics(), secrets.randbits(48)
        hook = before.labels("cascade:info")
        began_s, answers, lag_s = await _play(server, experiment, salt, report)
        after = before
        if hook:
            await asyncio.sleep(_SETTLE_S)
            with contextlib.suppress(CascadeError):  # a server that died has still given a result
                after = await server.metrics()
        overruled = sum(
            after.total("cascade:fallbacks_total", reason=reason)
            - before.total("cascade:fallbacks_total", reason=reason)
            for reason in _OVERRULED
        )
        about: dict[str, Any] = {"model": server.model, "hooked": bool(hook), "client_lag_s": lag_s}
        return Recording(hook.get("policy", "fcfs"), about, f"replay{salt:x}", began_s, answers, int(overruled))


async def _play(server: Server, experiment: Experiment, salt: int, report: Progress) -> _Played:
    trace, clients = experiment.trace, experiment.scenario.concurrency
    targets_s, idle_clients = experiment.ttft_target_s, asyncio.Semaphore(clients or len(trace))
    sending_lags_s, reading_lags_s, ended = [0.0], [0.0], 0

    def body_of(index: int) -> bytes:
        xargs = {CLASS_KEY: trace.class_names[trace.class_index[index]], TARGET_KEY: float(targets_s[index])}
        return server.request_body(prompt_of(trace, index, salt), int(trace.output_tokens[index]), xargs)

    async def send(index: int, body: bytes) -> Answer:
        nonlocal ended
        if not clients:
            sending_lags_s.append(time.perf_counter() - began_s - experiment.arrival_s[index])
        answer = await server.complete(body, f"replay{salt:x}-{index}")
        if not answer.error and answer.counts[-1] < trace.output_tokens[index]:
            answer.error = f"the answer stopped after {answer.counts[-1]:,} of {trace.output_tokens[index]:,} tokens"
        ended += 1
        idle_clients.release()
        return answer

    async def keep_watch() -> None:
        """A late tick shows that tokens, too, are being read late."""
        while ended < len(trace):
            due_s = time.perf_counter() + _TICK_S
            await asyncio.sleep(_TICK_S)
            reading_lags_s.append(time.perf_counter() - due_s)
            report(ended)

    async with asyncio.TaskGroup() as group:
        began_s, tasks = math.nan, []
        for index in range(len(trace)):
            body = body_of(index)
            if index == 0:
                began_s = time.perf_counter()
                group.create_task(keep_watch())
            await idle_clients.acquire()
            if not clients:
                await asyncio.sleep(began_s + experiment.arrival_s[index] - time.perf_counter())
            tasks.append(group.create_task(send(index, body)))
            await asyncio.sleep(0)  # off it goes, before the next prompt is made
    lag_s = max(float(np.quantile(lags_s, 0.99)) for lags_s in (sending_lags_s, reading_lags_s))
    return _Played(began_s, [task.result() for task in tasks], lag_s)


def _warn_of_trouble(experiment: Experiment, recording: Recording) -> None:
    if errors := [answer.error for answer in recording.answers if answer.error]:
        _warn(
            f"{len(errors):,} of {len(recording.answers):,} requests failed, and count as violations. "
            f"The first: {errors[0]}"
        )
    lag_s = recording.about["client_lag_s"]
    if lag_s > max(_JITTER_S, _LAG_SHARE * experiment.ttft_target_s.min()):
        _warn(
            f"The client fell behind, by {lag_s:.3g} s at the 99th percentile, so the times are partly its own. "
            "Lower the load, or replay from a less busy machine."
        )
    if recording.overruled:
        _warn(
            f"The server overruled the TTFT targets of {recording.overruled:,} requests. They are judged by the "
            "scenario's targets all the same; give its config the same classes, or widen client_targets."
        )


def _allow_many_connections() -> None:
    """An overloaded server keeps thousands of requests waiting, and the usual limit on open files is 1,024."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**20) if hard > 0 else 10_240), hard))


def _warn(message: str) -> None:
    warnings.warn(message, CascadeWarning, stacklevel=2)
