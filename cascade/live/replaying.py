"""Sending a trace's requests to a server, each at its time, and making a Result of what came back."""

import asyncio
import contextlib
import dataclasses
import math
import secrets
import time
import warnings
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cascade import storage
from cascade.backends import metrics
from cascade.backends.experiment import Experiment, prepare
from cascade.errors import CascadeError, CascadeWarning
from cascade.live.client import Answer, Server, connect, prompt_of, run_to_end
from cascade.live.config import CLASS_KEY, TARGET_KEY
from cascade.live.decisions import load_decisions
from cascade.progress import Progress, progress_bar
from cascade.records import RESUMING
from cascade.result import LIVE_CAUSES
from cascade.runs.execution import provenance
from cascade.runs.simulation import Result
from cascade.scenario import Scenario

_TICK_S = 0.02
# The hook publishes twice a second.
_SETTLE_S = 1.2
# The client is behind once it is late by this share of the tightest target, and by more than a busy machine's jitter.
_LAG_SHARE, _JITTER_S = 0.05, 0.02
_OVERRULED = ("invalid_target", "forbidden_target", "clamped_target")

_HITS = ("hbm_tokens", "dram_tokens", "nvme_tokens")
_OF_THE_FIRST_TOKEN = ("budget_s", "restore_s", "preempt_s", "prefill_s")
_LOGGED = {
    "instance": pl.Int64,
    **dict.fromkeys(_OF_THE_FIRST_TOKEN, pl.Float64),
    **dict.fromkeys((*_HITS, "planned_reuse_tokens", "preemptions", "decode_preemptions"), pl.Int64),
    "was_in_tier2": pl.Boolean,
}
_SEEN = {
    **dict.fromkeys(("arrival_s", "first_token_s", "last_token_s", "max_token_gap_s"), pl.Float64),
    **dict.fromkeys(("generated_tokens", "cached_tokens"), pl.Int64),
    "rejected": pl.Boolean,
    "error": pl.String,
}


class _Played(NamedTuple):
    began_s: float
    answers: list[Answer]
    lag_s: float


class Recording(NamedTuple):
    policy: str
    about: dict[str, Any]  # for the provenance
    id_prefix: str
    began_s: float
    answers: list[Answer]
    overruled: int  # requests whose target the server did not take


def replay(
    url: str,
    scenario: Scenario,
    *,
    decision_log: storage.PathLike | None = None,
    timeout_s: float = 600.0,
    progress: bool = True,
) -> Result:
    """Send the scenario's requests to the vLLM server at `url`, and return a Result with the simulator's metrics.

    `decision_log` is the path of the server's decision log. It adds what a client cannot see: the causes of
    violations, and the tiers that cache hits came from. A request fails after `timeout_s` seconds of silence.
    """
    if not 0 < timeout_s < math.inf:
        raise CascadeError(f"The timeout must be a positive number of seconds, not {timeout_s}.")
    if decision_log is not None:
        storage.read_bytes(decision_log)  # a wrong path must not cost a run
    if not {"hardware", "slo"} & scenario.model_fields_set:
        _warn(
            f"The SLOs default to those of {scenario.model} on {scenario.hardware}. "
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
            f"The client fell behind, by {lag_s:.3g} s at the 99th percentile, so its own delay is in the times. "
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


def measured_result(experiment: Experiment, recording: Recording, decision_log: storage.PathLike | None) -> Result:
    scenario = experiment.scenario.model_copy(update={"policy": recording.policy})
    experiment = dataclasses.replace(experiment, scenario=scenario)
    seen = pl.DataFrame([_row(answer, recording.began_s) for answer in recording.answers], _SEEN, orient="row")
    logged = _logged(decision_log, recording.id_prefix)
    ttft_s, nothing = pl.col("first_token_s") - pl.col("arrival_s"), pl.lit(None, pl.Int64)
    outcomes = (
        seen.with_row_index()
        .join(logged, on="index", how="left", maintain_order="left")
        .with_columns(
            queue_s=ttft_s - pl.col("restore_s") - pl.col("preempt_s") - pl.col("prefill_s"),
            arrival_decodes=nothing,
            arrival_context_tokens=nothing,
        )
    )

    failed, unattributed = LIVE_CAUSES
    cause = (
        pl.when(pl.col("error").is_not_null() & pl.col("cause").ne_missing("rejected"))
        .then(pl.lit(failed))
        .when(
            pl.col("cause").ne_missing("rejected")
            & (pl.col("ttft_s") > pl.col("ttft_slo_s"))
            & pl.col("queue_s").is_null()
        )
        .then(pl.lit(unattributed))
        .otherwise("cause")
    )
    requests = metrics.request_table(experiment, outcomes).hstack(seen.select("cached_tokens", "error"))
    requests = requests.with_columns(cause=cause, met_slo=cause.is_null(), shed=False)
    summary = _summary(experiment, requests, has_log=not logged.is_empty())
    return Result(scenario, summary, requests, {**provenance(experiment), "live": recording.about})


def _row(answer: Answer, began_s: float) -> tuple[object, ...]:
    times_s = np.array(answer.times_s or [answer.ended_s]) - began_s
    return (
        answer.sent_s - began_s,
        float(times_s[0]),
        float(times_s[-1]),
        float(np.diff(times_s).max(initial=0)),
        answer.counts[-1] if answer.counts else 0,
        answer.cached_tokens,
        answer.status == 400,  # how vLLM turns down a request that can never fit
        answer.error,
    )


def _logged(path: storage.PathLike | None, id_prefix: str) -> pl.DataFrame:
    """A row for each of the replay's requests that the log saw to its first token."""
    empty = pl.DataFrame(schema={"index": pl.UInt32, **_LOGGED})
    if path is None:
        return empty
    try:
        decisions = load_decisions(path)
    except CascadeError as error:
        _warn(f"The result was made without the decision log. {error}")
        return empty

    def first(event: str, *columns: str) -> pl.Expr:
        return pl.col(columns).filter(pl.col("event") == event).first()

    is_preemption = pl.col("event") == "preempt"
    logged = (
        decisions.with_columns(index=pl.col("request_id").str.extract(rf"{id_prefix}-(\d+)").cast(pl.UInt32))
        .drop_nulls("index")
        .group_by("index")
        .agg(
            first("first_token", *_OF_THE_FIRST_TOKEN, "was_in_tier2"),
            first("admit", *_HITS),
            instance=pl.first("engine"),
            planned_reuse_tokens=first("arrive", "computed_tokens"),
            preemptions=is_preemption.sum(),
            decode_preemptions=(is_preemption & (pl.col("tier") == RESUMING)).sum(),
        )
        .drop_nulls("prefill_s")
    )
    if logged.is_empty():
        _warn(f"{path} has none of this replay's requests. Is it this server's log?")
    return logged.select(empty.columns).cast(empty.schema)


def _summary(experiment: Experiment, requests: pl.DataFrame, *, has_log: bool) -> dict[str, Any]:
    """The simulator's, with None for what was not seen."""
    summary, measured = metrics.summarize(experiment, requests, 0.0), requests.filter(~pl.col("warmup"))
    counts = {cause: int((measured["cause"] == cause).sum()) for cause in LIVE_CAUSES}
    summary["violations_by_cause"] |= counts
    summary["completed"] -= counts["failed"]
    summary["engine_cpu_s"] = None
    if not has_log:
        summary |= dict.fromkeys(
            ("hbm_hit_rate", "dram_hit_rate", "nvme_hit_rate", "preemptions", "decode_preemptions")
        )
        hit_rate = measured.select(pl.sum("cached_tokens") / pl.sum("input_tokens")).item()
        summary["prefix_hit_rate"] = hit_rate if measured["cached_tokens"].count() else None
    return summary
