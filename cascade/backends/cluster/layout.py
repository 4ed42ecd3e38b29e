"""Laying out a simulation's tables for an experiment."""

import math
from typing import Any

import numpy as np

from cascade.backends.cluster.oracle import foresee
from cascade.backends.cluster.state import (
    BOTH,
    DECODE,
    PREFILL,
    TIMER_KINDS,
    Clock,
    Cluster,
    Decode,
    Event,
    Foresight,
    Front,
    Handoff,
    Ledger,
    Patience,
    Pools,
    Recorder,
    Session,
    Transfer,
    Turn,
    Worker,
)
from cascade.backends.experiment import Experiment, pool_state
from cascade.catalog import LIVE_STEP_LIMIT
from cascade.compiler import Table, new_table
from cascade.errors import CascadeError
from cascade.estimator import believing
from cascade.kv.state import HBM, NVME, TIERS, Link, new_kv_manager
from cascade.profiles.deployment import Deployment
from cascade.records import NOBODY, UNPLACED, Request
from cascade.scenario import Scenario
from cascade.scheduler.heap import Rank
from cascade.scheduler.hooks import Hooks
from cascade.scheduler.local_prefill import never
from cascade.scheduler.policies import for_two_pools
from cascade.scheduler.policies.fcfs import hold_nothing, no_prefetch
from cascade.scheduler.queues import new_scheduler
from cascade.scheduler.routing import new_router
from cascade.traces.playing import SessionPlan, number_turns, previous_turns
from cascade.traces.turns import wait_counts


def new_pools(experiment: Experiment) -> Pools:
    try:
        return _new_pools(experiment)
    except MemoryError:
        scenario = experiment.scenario
        raise CascadeError(
            f"There is not enough memory to simulate {len(experiment.trace):,} requests on "
            f"{scenario.instances + scenario.prefill_instances:,} instances with batches of {scenario.most_running:,}. "
            "Lower instances or max_batch_size, or play less of the trace with duration_s."
        ) from None


def _new_pools(experiment: Experiment) -> Pools:
    scenario, deployment, shared = experiment.scenario, experiment.deployment, _shared_tables(experiment)
    if deployment.prefill is None:
        both = _new_pool(experiment, BOTH, experiment.hooks, shared)
        return Pools(both, both)
    prefill_hooks, decode_hooks = for_two_pools(experiment.hooks, scenario.decode_router, scenario.local_prefill)
    prefill = _new_pool(experiment, PREFILL, prefill_hooks, shared)
    decode = _new_pool(experiment, DECODE, decode_hooks, shared)
    decode.clock.prefills_locally = decode_hooks.local_prefill is not never
    # A request is in the queues of one pool at a time.
    scheduler = decode.scheduler._replace(statuses=prefill.scheduler.statuses, ranks=prefill.scheduler.ranks)
    return Pools(prefill, decode._replace(scheduler=scheduler, front=prefill.front, foresights=prefill.foresights))


def _new_pool(experiment: Experiment, role: int, hooks: Hooks, shared: dict[str, Any]) -> Cluster:
    scenario, deployment, first_rank = experiment.scenario, experiment.deployment, 0
    if role == PREFILL:
        scenario, deployment, first_rank = scenario.prefill_pool, deployment.prefill_pool, _ranks(scenario)
    state, ranks = pool_state(scenario, deployment, only_prefills=role == PREFILL), _ranks(scenario)
    limits = {"most_step_tokens": max(LIVE_STEP_LIMIT, scenario.chunk_size)} if scenario.live_limits else {}
    scheduler = new_scheduler(hooks, believing(state, scenario.estimator_bias), shared["requests"], ranks, **limits)
    kv = new_kv_manager(
        experiment.trace,
        deployment,
        instances=ranks,
        blocking_restore=scenario.blocking_restore,
        prefix_caching=scenario.prefix_caching,
        remote_restores=scenario.remote_restores,
        tries=scenario.retries + 1,
    )
    has_oracle = scenario.oracle_eviction and role != DECODE
    return Cluster(
        role=role,
        first_rank=first_rank,
        front=Front(scheduler, kv),
        scheduler=scheduler,
        timing=state,
        router=new_router(hooks.route, ranks),
        kv=kv,
        preempted=np.zeros(state.max_batch_size, np.int32),
        last_awaited=np.full((TIERS, ranks), NOBODY, np.int32),
        foresights=foresee(kv, with_answers=role == BOTH) if has_oracle else new_table(Foresight, 0),
        instances=scheduler.instances,
        workers=new_table(Worker, ranks, ends_s=-np.inf, step_yield=int(state.accepted_tokens)),
        decodes=new_table(Decode, (ranks, min(state.max_batch_size, len(experiment.trace)))),
        growth=np.zeros((ranks, deployment.kv.block_size), np.int32),
        **shared,
    )


def _ranks(pool: Scenario) -> int:
    return pool.instances * pool.attention_dp


def _shared_tables(experiment: Experiment) -> dict[str, Any]:
    scenario, trace, deployment, count = (
        experiment.scenario,
        experiment.trace,
        experiment.deployment,
        len(experiment.trace),
    )
    is_closed_loop, hooks = scenario.concurrency is not None, experiment.hooks
    prefetches = hooks.prefetch is not no_prefetch
    clock = new_table(
        Clock,
        1,
        warmup_s=scenario.warmup_s,
        run_s=scenario.run_s or math.inf,
        timeout_s=scenario.timeout_s or math.inf,
        request_s=deployment.overheads.request_s,
        prompt_token_s=deployment.overheads.prompt_token_s,
        retries=scenario.retries,
        timers=NOBODY,
        lowest_held_tier=HBM if scenario.live_limits else NVME,
        retains=scenario.prefix_caching
        and (hooks.retain is not hold_nothing or prefetches or scenario.oracle_eviction),
        prefetches=prefetches,
        is_closed_loop=is_closed_loop,
        has_timeouts=scenario.timeout_s is not None,
        blocking_restore=scenario.blocking_restore,
        plans_ahead=scenario.async_scheduling,
    )
    fits = trace.input_tokens <= experiment.longest_prompt_tokens
    room_for_tokens = np.where(fits, experiment.longest_tokens - trace.input_tokens, 0)
    return {
        "clock": clock[0],
        "timers": new_table(Rank, TIMER_KINDS * count),
        "requests": _requests(experiment),
        "ledgers": new_table(Ledger, count, output_tokens=trace.output_tokens, room_for_tokens=room_for_tokens),
        "patience": new_table(Patience, count),
        "transfers": new_table(Transfer, count),
        "handoffs": new_table(Handoff, count if deployment.prefill else 0),
        "handoff_links": _handoff_links(scenario, deployment),
        **_session_tables(experiment.sessions, is_closed_loop),
        "recorder": new_table(Recorder, 1, pause_s=np.inf)[0],
        "events": new_table(Event, 0),
    }


def _requests(experiment: Experiment) -> Any:
    trace, (session, turn) = experiment.trace, number_turns(experiment.trace)
    is_sent_by_clients = experiment.scenario.concurrency or experiment.sessions
    arrival_s = np.zeros(len(trace)) if is_sent_by_clients else experiment.arrival_s
    return new_table(
        Request,
        len(trace),
        index=np.arange(len(trace)),
        arrival_s=arrival_s,
        deadline_s=arrival_s + experiment.ttft_target_s,
        tpot_target_s=experiment.tpot_target_s,
        class_index=trace.class_index,
        tenant_index=trace.class_index if trace.tenant_index is None else trace.tenant_index,
        input_tokens=trace.input_tokens,
        prefill_tokens=trace.input_tokens,
        tier=UNPLACED,
        gap_s=-1.0,
        session_start_s=math.inf,
        previous=previous_turns(trace),
        session=session,
        turn=turn,
        **({} if trace.extra is None else {"extra": trace.extra}),
    )


def _handoff_links(scenario: Scenario, decode: Deployment) -> Table[Link]:
    """Both carry the decode side's bytes: each of its GPUs reads all that it needs, copies too."""
    ranks = max(_ranks(scenario), _ranks(scenario.prefill_pool)) if decode.prefill else 0
    bytes_per_s = 1e9 * np.array([[decode.prefill_pool.handoff_gb_per_s], [decode.handoff_gb_per_s]])
    links: Table[Link] = new_table(
        Link,
        (2, ranks),
        overhead_s=decode.kv.state_bytes / bytes_per_s,
        seconds_per_token=decode.kv.bytes_per_token / bytes_per_s,
    )
    return links


def _session_tables(plan: SessionPlan | None, is_closed_loop: bool) -> dict[str, Any]:
    if plan is None:
        return {"sessions": new_table(Session, 0), "turns": new_table(Turn, 0), "followers": np.zeros(0, np.int32)}
    count, sessions = len(plan.session), len(plan.start_s)
    opening = np.flatnonzero(wait_counts(plan.waits, count) == 0)
    awaited, followers = np.concatenate([plan.waits, np.column_stack([count + plan.session[opening], opening])]).T
    rows = count + sessions + 1
    turns = new_table(
        Turn,
        rows,
        waits=np.bincount(followers, minlength=rows),
        first_follower=np.cumsum(np.bincount(awaited + 1, minlength=rows)),
    )
    turns["think_s"][:count], turns["session"][:count] = plan.think_s, plan.session
    return {
        "sessions": new_table(
            Session, sessions, start_s=plan.start_s, turns_left=np.bincount(plan.session), has_client=is_closed_loop
        ),
        "turns": turns,
        "followers": followers[np.argsort(awaited, kind="stable")].astype(np.int32),
    }
