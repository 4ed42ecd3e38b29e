"""Everything that a simulation knows, beyond what the scheduler and the KV manager do."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cascade.backends.experiment import Experiment
from cascade.compiler import Int32, Record, Table, new_table
from cascade.estimator import believing
from cascade.kv.state import TIERS, KvManager, new_kv_manager
from cascade.records import NOBODY, UNPLACED, Instance, PolicyState, Request
from cascade.scheduler.heap import Rank
from cascade.scheduler.queues import Scheduler, new_scheduler
from cascade.scheduler.routing import Router, new_router
from cascade.traces.playing import SessionPlan, number_turns
from cascade.traces.turns import wait_counts

# The kinds of timer, in the order in which they fire at one moment. A request has one of each.
TRANSFER_ENDS, TIMES_OUT, CLIENT_RETURNS, ARRIVES = range(4)
TIMER_KINDS = 4

# What stands between a request and its instance's queue.
JOINED, IN_FRONT_END, BEHIND_PLANNED_STEP = range(3)


class Ledger(Record):
    """A request's progress, and where its time went."""

    first_token_s: float
    last_token_s: float
    max_token_gap_s: float
    charged_until_s: float
    queue_s: float
    restore_s: float
    preempt_s: float
    prefill_s: float
    arrival_context_tokens: int  # the load that the estimator saw, and the reuse that it counted on
    arrival_decodes: Int32
    planned_reuse_tokens: Int32
    output_tokens: Int32
    room_for_tokens: Int32  # the most that it can generate within HBM and the context limit
    reached_tokens: Int32  # the furthest that its prefill has come
    hbm_tokens: Int32
    dram_tokens: Int32
    nvme_tokens: Int32
    decode_preemptions: Int32
    awaits_transfer: bool  # or, with the same timer, its turn to join the queue
    joining: Int32
    timed_out: bool
    is_unsent: bool


class Patience(Record):
    """What a request's client has given up on so far."""

    first_sent_s: float  # set when it first gives up
    wasted_tokens: int  # prefilled for nothing
    retries: int


class Transfer(Record):
    """One that a request waits for, among the others that are waited for on its link."""

    seconds: float  # 0 if it has none
    kind: Int32
    owner: Int32
    ahead: Int32
    behind: Int32


class Turn(Record):
    think_s: float
    session: Int32
    waits: Int32  # replies still to end; or 1 until its session starts, if it waits for none
    first_follower: Int32  # where those that wait for it are listed


class Session(Record):
    start_s: float
    client_returns_s: float
    turns_left: Int32
    turns_in_flight: Int32
    is_lost: bool
    has_client: bool  # a closed-loop client, which has yet to go on to another session


class Decode(Record):
    """A running decode, in terms of its instance's step counter, so that a step need not touch it."""

    request: int
    context_offset: int  # its context is this plus the step counter
    last_step: int
    max_gap_s: float


class Worker(Record):
    """The private side of an instance."""

    boundary_s: float  # when the current step was scheduled
    compute_from_s: float  # later than that, if a blocking restore held it up
    ends_s: float  # the current step, or the last
    recent_gap_s: float  # the longest step since the decodes last changed
    next_ending_step: int
    block_phase: int  # the step counter modulo the block size
    is_stepping: bool


class Clock(Record):
    now_s: float
    run_s: float
    timeout_s: float
    request_s: float  # in the front end, before the scheduler has a request
    prompt_token_s: float
    retries: int
    timers: int  # a heap
    sent: int  # requests, or sessions, that have begun or have a timer to begin
    ended: int
    preempted: int  # in the step being planned, and not yet queued again
    is_closed_loop: bool
    has_timeouts: bool
    blocking_restore: bool
    plans_ahead: bool  # asynchronous scheduling


class Event(Record):
    """A request at a moment; or, with `chunk_tokens`, in a step."""

    from_s: float
    until_s: float
    budget_left_s: float
    request: Int32
    instance: Int32
    phase: Int32
    tier: Int32
    preemptions: Int32
    chunk_tokens: Int32
    remaining_tokens: Int32  # to be prefilled after that
    decodes: Int32


class Recorder(Record):
    followed: int  # a request, or NOBODY for all
    from_s: float
    until_s: float
    events: int  # written, or lost for lack of room
    pause_s: float  # a watcher wants to look just before this time; infinite again once the engine has stopped there


class Cluster(NamedTuple):
    clock: Clock
    scheduler: Scheduler  # whose state has the step times that the policy believes
    timing: PolicyState  # with the true ones
    router: Router
    kv: KvManager
    timers: Table[Rank]  # by kind and request, each keyed by when it is due
    preempted: NDArray[np.int32]
    # By request:
    requests: Table[Request]
    ledgers: Table[Ledger]
    patience: Table[Patience]
    transfers: Table[Transfer]
    last_awaited: NDArray[np.int32]  # by link
    # Empty unless sessions are played:
    sessions: Table[Session]
    turns: Table[Turn]  # by request, then one for each session's start, and one to end the last list of followers
    followers: NDArray[np.int32]
    # By instance, which here is an attention rank:
    instances: Table[Instance]
    workers: Table[Worker]
    decodes: Table[Decode]  # in the order in which they began
    growth: NDArray[np.int32]  # by block phase: decodes that need a new block
    # The event log, which is off while it has no rows:
    recorder: Recorder
    events: Table[Event]


def new_cluster(experiment: Experiment) -> Cluster:
    scenario, trace, state = experiment.scenario, experiment.trace, experiment.new_policy_state()
    count, instances = len(trace), scenario.instances * scenario.attention_dp
    is_closed_loop, blocking_restore = scenario.concurrency is not None, scenario.blocking_restore
    arrival_s = np.zeros(count) if is_closed_loop or experiment.sessions else experiment.arrival_s
    deployment, (session, turn) = experiment.deployment, number_turns(trace)
    requests = new_table(
        Request,
        count,
        index=np.arange(count),
        arrival_s=arrival_s,
        deadline_s=arrival_s + experiment.ttft_target_s,
        tpot_target_s=experiment.tpot_target_s,
        class_index=trace.class_index,
        tenant_index=trace.class_index if trace.tenant_index is None else trace.tenant_index,
        input_tokens=trace.input_tokens,
        prefill_tokens=trace.input_tokens,
        tier=UNPLACED,
        session=session,
        turn=turn,
        **({} if trace.extra is None else {"extra": trace.extra}),
    )
    scheduler = new_scheduler(experiment.hooks, believing(state, scenario.estimator_bias), requests, instances)
    room_for_tokens = experiment.longest_tokens - trace.input_tokens
    clock = new_table(
        Clock,
        1,
        run_s=scenario.run_s or math.inf,
        timeout_s=scenario.timeout_s or math.inf,
        request_s=deployment.overheads.request_s,
        prompt_token_s=deployment.overheads.prompt_token_s,
        retries=scenario.retries,
        timers=NOBODY,
        is_closed_loop=is_closed_loop,
        has_timeouts=scenario.timeout_s is not None,
        blocking_restore=blocking_restore,
        plans_ahead=scenario.async_scheduling,
    )
    return Cluster(
        clock=clock[0],
        scheduler=scheduler,
        timing=state,
        router=new_router(scheduler.hooks.route, instances),
        kv=new_kv_manager(
            trace,
            deployment,
            instances=instances,
            blocking_restore=blocking_restore,
            prefix_caching=scenario.prefix_caching,
            tries=scenario.retries + 1,
        ),
        timers=new_table(Rank, TIMER_KINDS * count),
        preempted=np.zeros(scenario.max_batch_size, np.int32),
        requests=requests,
        ledgers=new_table(Ledger, count, output_tokens=trace.output_tokens, room_for_tokens=room_for_tokens),
        patience=new_table(Patience, count),
        transfers=new_table(Transfer, count),
        last_awaited=np.full((TIERS, instances), NOBODY, np.int32),
        **_session_tables(experiment.sessions, is_closed_loop),
        instances=scheduler.instances,
        workers=new_table(Worker, instances, ends_s=-np.inf),
        decodes=new_table(Decode, (instances, scenario.max_batch_size)),
        growth=np.zeros((instances, deployment.kv.block_size), np.int32),
        recorder=new_table(Recorder, 1, pause_s=np.inf)[0],
        events=new_table(Event, 0),
    )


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
