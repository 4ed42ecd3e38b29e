"""Everything that the engine knows, beyond what a policy may see."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cascade.backends.experiment import Experiment
from cascade.compiler import Int32, Record, Table, compiled, new_table, prefetch
from cascade.estimator import believing
from cascade.kv.state import KvManager, new_kv_manager
from cascade.records import NOBODY, UNPLACED, Instance, PolicyState, Request
from cascade.scheduler.queue import Rank
from cascade.scheduler.steps import fixed_chunk

# A request's phases. It is admitted from LOADING on.
UNARRIVED, STAGING, WAITING, LOADING, PREFILLING, DECODING, FINISHED, REJECTED = range(8)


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
    reviewed_in: int  # the last round of its instance that asked for its tier
    arrival_context_tokens: int  # the load that the estimator saw, and the reuse that it counted on
    arrival_decodes: Int32
    planned_reuse_tokens: Int32
    phase: Int32
    output_tokens: Int32
    room_for_tokens: Int32  # the most that it can generate within HBM and the context limit
    reached_tokens: Int32  # the furthest that its prefill has come
    hbm_tokens: Int32
    dram_tokens: Int32
    nvme_tokens: Int32
    decode_preemptions: Int32
    next_hopeful: Int32
    is_hopeful: bool
    is_protected: bool  # it has had a turn on Tier-2's share
    was_in_tier2: bool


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
    credit_tokens: float
    rounds: int  # attempts to schedule a step
    next_ending_step: int
    block_phase: int  # the step counter modulo the block size
    tier1_queue: int  # with resuming decodes at its head
    tier2_queue: int
    hopefuls: int  # the list of those in the Tier-2 queue whose deadline has not passed
    chunks: int  # prefills in the current step
    victims: int  # evicted, and not yet queued again
    is_stepping: bool
    has_preempted: bool  # in this round


class Clock(Record):
    now_s: float
    arrived: int
    ended: int
    idle_clients: int  # closed loop only
    transfers: int  # the queue of hops in flight
    is_closed_loop: bool
    blocking_restore: bool
    has_fixed_chunk: bool  # then nobody reads the decodes' slack, which takes a pass over them


class Alarm(Record):
    at_s: float
    instance: int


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
    state: PolicyState  # with the step times that the policy believes
    timing: PolicyState  # with the true ones
    kv: KvManager
    # By request:
    requests: Table[Request]
    ledgers: Table[Ledger]
    ranks: Table[Rank]
    hops: Table[Rank]  # keyed by the time at which each ends
    # By instance:
    instances: Table[Instance]
    workers: Table[Worker]
    decodes: Table[Decode]  # in the order in which they began
    prefills: NDArray[np.int32]  # those in the current step first
    growth: NDArray[np.int32]  # by block phase: decodes that need a new block
    alarms: Table[Alarm]  # a tournament of the instances' next step boundaries
    victims: NDArray[np.int32]
    # The event log, which is off while it has no rows:
    recorder: Recorder
    events: Table[Event]


def new_cluster(experiment: Experiment) -> Cluster:
    scenario, trace, state = experiment.scenario, experiment.trace, experiment.new_policy_state()
    count, instances = len(trace), scenario.instances
    is_closed_loop = scenario.concurrency is not None
    arrival_s = np.zeros(count) if is_closed_loop else experiment.arrival_s
    batch = (instances, scenario.max_batch_size)
    leaves = 1 << (instances - 1).bit_length()
    clock = new_table(
        Clock,
        1,
        idle_clients=scenario.concurrency or 0,
        transfers=NOBODY,
        is_closed_loop=is_closed_loop,
        blocking_restore=scenario.blocking_restore,
        has_fixed_chunk=experiment.hooks.chunk_size is fixed_chunk,
    )
    return Cluster(
        clock=clock[0],
        state=believing(state, scenario.estimator_bias),
        timing=state,
        kv=new_kv_manager(
            trace,
            experiment.deployment,
            instances=instances,
            block_size=scenario.block_size,
            blocking_restore=scenario.blocking_restore,
        ),
        requests=new_table(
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
        ),
        ledgers=new_table(
            Ledger,
            count,
            output_tokens=trace.output_tokens,
            room_for_tokens=experiment.longest_tokens - trace.input_tokens,
        ),
        ranks=new_table(Rank, count),
        hops=new_table(Rank, count),
        instances=new_table(Instance, instances, index=np.arange(instances)),
        workers=new_table(Worker, instances, tier1_queue=NOBODY, tier2_queue=NOBODY, hopefuls=NOBODY),
        decodes=new_table(Decode, batch),
        prefills=np.zeros(batch, np.int32),
        growth=np.zeros((instances, scenario.block_size), np.int32),
        alarms=new_table(Alarm, 2 * leaves, at_s=np.inf, instance=np.arange(2 * leaves) - leaves),
        victims=np.zeros(scenario.max_batch_size, np.int32),
        recorder=new_table(Recorder, 1)[0],
        events=new_table(Event, 0),
    )


@compiled
def prefetch_request(cluster: Cluster, index: int) -> None:
    if index != NOBODY:
        prefetch(cluster.requests[index])
        prefetch(cluster.ledgers[index])
        prefetch(cluster.hops[index])
        prefetch(cluster.kv.claims[index])
