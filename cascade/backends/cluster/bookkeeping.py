"""Where each moment before a first token went, and the optional log of every change in a request's situation."""

from typing import NamedTuple

import numpy as np
import polars as pl

from cascade.backends.cluster.state import AWAITS_ROOM, DECODE, JOINED, PREFILLED, PULLED, Cluster, Pools
from cascade.compiler import compiled
from cascade.estimator import estimate_s
from cascade.records import NOBODY, Request
from cascade.scheduler.budget import budget_left_s
from cascade.scheduler.queues import FINISHED, LOADING, PREFILLING, REJECTED, STAGING, UNARRIVED, WAITING

_LEDGER_COLUMNS = (
    *("first_token_s", "last_token_s", "max_token_gap_s", "queue_s", "restore_s", "preempt_s", "prefill_s"),
    *("hbm_tokens", "dram_tokens", "nvme_tokens", "decode_preemptions"),
    *("arrival_decodes", "arrival_context_tokens", "planned_reuse_tokens", "timed_out", "is_unsent"),
)
_HANDOFF_COLUMNS = ("transfer_s", "decode_wait_s", "transferred_tokens", "sender")


class Outcomes(NamedTuple):
    """What a backend reports."""

    requests: pl.DataFrame  # times, counts and flags for each request, in the trace's order
    engine_cpu_s: float
    ran_out: bool  # of sessions for its closed-loop clients, before run_s
    prefill_busy_s: float  # the mean time that an instance of a prefill pool spent in steps, after the warm-up
    link_busy_s: float  # the same for a link between the pools, on the busier side


def outcomes_of(pools: Pools, engine_cpu_s: float) -> Outcomes:
    cluster, handoffs = pools.decode, np.asarray(pools.decode.handoffs)
    requests, ledgers, statuses = map(np.asarray, (cluster.requests, cluster.ledgers, cluster.scheduler.statuses))
    patience = np.asarray(cluster.patience)
    first_sent_s = np.where(patience["retries"], patience["first_sent_s"], requests["arrival_s"])
    columns = {
        **{name: requests[name] for name in ("budget_s", "generated_tokens", "preemptions")},
        **{name: patience[name] for name in ("retries", "wasted_tokens")},
        **{name: ledgers[name] for name in _LEDGER_COLUMNS},
        **{name: statuses[name] for name in ("instance", "was_in_tier2")},
        **{name: handoffs[name] for name in _HANDOFF_COLUMNS if len(handoffs)},
        "arrival_s": first_sent_s,
        "queue_s": ledgers["queue_s"] + (requests["arrival_s"] - first_sent_s),
        "rejected": (statuses["phase"] == REJECTED) & ~ledgers["timed_out"] & ~ledgers["is_unsent"],
    }
    table = pl.DataFrame({name: np.ascontiguousarray(column) for name, column in columns.items()})
    clock, sessions = cluster.clock, cluster.sessions
    ran_out = clock.is_closed_loop and clock.run_s < np.inf and sessions[len(sessions) - 1].start_s <= clock.run_s
    prefill_busy_s, links_busy_s = (
        each["busy_s"] - each["busy_in_warmup_s"]
        for each in map(np.asarray, (pools.prefill.workers, cluster.handoff_links))
    )
    # A side's row is padded to the larger pool.
    link_busy_s = max(side.sum() / len(pool.instances) for side, pool in zip(links_busy_s, pools, strict=True))
    return Outcomes(table, engine_cpu_s, bool(ran_out), float(prefill_busy_s.mean()), float(link_busy_s))


@compiled
def charge_wait(cluster: Cluster, request: Request, until_s: float) -> None:
    """Charge the time since the last charge to whatever has held the request up. Call before its phase changes."""
    ledger, phase = cluster.ledgers[request.index], cluster.scheduler.statuses[request.index].phase
    seconds, ledger.charged_until_s = until_s - ledger.charged_until_s, until_s
    if request.generated_tokens:
        return
    if PREFILLED <= ledger.handoff <= PULLED:
        handoff = cluster.handoffs[request.index]
        handoff.transfer_s += seconds
        handoff.decode_wait_s += seconds if ledger.handoff == AWAITS_ROOM else 0.0
    elif request.preemptions and phase != PREFILLING:
        ledger.preempt_s += seconds
    elif phase in (STAGING, LOADING) and ledger.joining == JOINED:
        ledger.restore_s += seconds
    else:
        ledger.queue_s += seconds


@compiled
def charge_chunk(cluster: Cluster, request: Request, until_s: float) -> None:
    """Charge a step to prefill, but for the share of it that redoes work lost to a preemption."""
    ledger = cluster.ledgers[request.index]
    seconds, ledger.charged_until_s = until_s - ledger.charged_until_s, until_s
    redone_tokens = min(request.chunk_tokens, max(0, ledger.reached_tokens - request.computed_tokens))
    ledger.reached_tokens = max(ledger.reached_tokens, request.computed_tokens + request.chunk_tokens)
    if not request.generated_tokens:
        redone_s = 0.0 if ledger.handoff == PULLED else seconds * (redone_tokens / request.chunk_tokens)
        ledger.preempt_s += redone_s
        ledger.prefill_s += seconds - redone_s


@compiled
def note(cluster: Cluster, request: Request, at_s: float) -> None:
    if len(cluster.events):
        _write(cluster, request, at_s, at_s, 0)


@compiled
def note_chunk(cluster: Cluster, request: Request, from_s: float, until_s: float) -> None:
    """Before the window, only the chunk that ends a prefill matters."""
    is_last = request.computed_tokens + request.chunk_tokens == request.prefill_tokens
    if is_last or until_s >= cluster.recorder.from_s:
        _write(cluster, request, from_s, until_s, request.chunk_tokens)


@compiled
def _write(cluster: Cluster, request: Request, from_s: float, until_s: float, chunk_tokens: int) -> None:
    recorder, status = cluster.recorder, cluster.scheduler.statuses[request.index]
    if from_s > recorder.until_s:
        return
    if recorder.followed != NOBODY:
        followed = cluster.scheduler.statuses[recorder.followed]
        shares_pool = (cluster.ledgers[recorder.followed].handoff >= AWAITS_ROOM) == (cluster.role == DECODE)
        is_beside = request.index == recorder.followed or (shares_pool and followed.instance == status.instance)
        if not (UNARRIVED < followed.phase < FINISHED and is_beside):
            return
    recorder.events += 1
    if recorder.events > len(cluster.events):
        return
    event, instance = cluster.events[recorder.events - 1], cluster.instances[status.instance]
    event.from_s, event.until_s, event.request = from_s, until_s, request.index
    event.instance, event.handoff = cluster.first_rank + status.instance, cluster.ledgers[request.index].handoff
    event.phase = status.phase if cluster.ledgers[request.index].joining == JOINED else WAITING
    event.tier, event.preemptions = request.tier, request.preemptions
    event.chunk_tokens, event.decodes = chunk_tokens, instance.decodes
    event.remaining_tokens = request.prefill_tokens - request.computed_tokens - chunk_tokens
    latency_s = estimate_s(request, instance, cluster.scheduler.state, request.computed_tokens)
    event.budget_left_s = budget_left_s(request, latency_s, from_s)
