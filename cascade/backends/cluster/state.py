"""Everything that a simulation knows, beyond what the scheduler and the KV manager do."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cascade.backends.experiment import Experiment
from cascade.compiler import Int32, Record, Table, new_table
from cascade.estimator import believing
from cascade.kv.state import KvManager, new_kv_manager
from cascade.records import NOBODY, UNPLACED, Instance, PolicyState, Request
from cascade.scheduler.heap import Rank
from cascade.scheduler.queues import Scheduler, new_scheduler
from cascade.scheduler.routing import Router, new_router

# The kinds of timer, in the order in which they fire at one moment. A request has one of each.
TRANSFER_ENDS, CLIENT_RETURNS, ARRIVES = range(3)
TIMER_KINDS = 3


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
    awaits_transfer: bool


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
    recent_gap_s: float  # the longest step since the decodes last changed
    next_ending_step: int
    block_phase: int  # the step counter modulo the block size
    is_stepping: bool


class Clock(Record):
    now_s: float
    timers: int  # a heap
    sent: int  # requests that have arrived, or whose arrival has a timer
    ended: int
    preempted: int  # in the step being planned, and not yet queued again
    is_closed_loop: bool
    blocking_restore: bool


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
    # By instance:
    instances: Table[Instance]
    workers: Table[Worker]
    decodes: Table[Decode]  # in the order in which they began
    growth: NDArray[np.int32]  # by block phase: decodes that need a new block
    # The event log, which is off while it has no rows:
    recorder: Recorder
    events: Table[Event]


def new_cluster(experiment: Experiment) -> Cluster:
    scenario, trace, state = experiment.scenario, experiment.trace, experiment.new_policy_state()
    count, instances = len(trace), scenario.instances
    is_closed_loop, blocking_restore = scenario.concurrency is not None, scenario.blocking_restore
    arrival_s = np.zeros(count) if is_closed_loop else experiment.arrival_s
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
    )
    scheduler = new_scheduler(experiment.hooks, believing(state, scenario.estimator_bias), requests, instances)
    room_for_tokens = experiment.longest_tokens - trace.input_tokens
    clock = new_table(Clock, 1, timers=NOBODY, is_closed_loop=is_closed_loop, blocking_restore=blocking_restore)
    return Cluster(
        clock=clock[0],
        scheduler=scheduler,
        timing=state,
        router=new_router(scheduler.hooks.route, instances),
        kv=new_kv_manager(
            trace,
            experiment.deployment,
            instances=instances,
            block_size=scenario.block_size,
            blocking_restore=blocking_restore,
        ),
        timers=new_table(Rank, TIMER_KINDS * count),
        preempted=np.zeros(scenario.max_batch_size, np.int32),
        requests=requests,
        ledgers=new_table(Ledger, count, output_tokens=trace.output_tokens, room_for_tokens=room_for_tokens),
        instances=scheduler.instances,
        workers=new_table(Worker, instances),
        decodes=new_table(Decode, (instances, scenario.max_batch_size)),
        growth=np.zeros((instances, scenario.block_size), np.int32),
        recorder=new_table(Recorder, 1)[0],
        events=new_table(Event, 0),
    )
