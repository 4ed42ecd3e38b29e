"""The event loop. At one moment, the cluster's timers fire first, and then its instances step, in their order."""

import math
from typing import Any

import numpy as np

from cascade.backends.cluster.bookkeeping import note_chunk
from cascade.backends.cluster.decodes import advance_decodes
from cascade.backends.cluster.lifecycle import fire_timer
from cascade.backends.cluster.state import Cluster
from cascade.backends.cluster.steps import end_step, grow_decodes, start_step
from cascade.backends.cluster.timers import next_timer_s
from cascade.compiler import Record, Table, compiled, compiled_without_gil, inlined, new_table
from cascade.estimator import attention_pairs, step_s
from cascade.kv.hbm import free_blocks
from cascade.kv.state import HBM
from cascade.records import NOBODY


class Alarm(Record):
    """An instance's next step boundary; or, in the upper half of their tournament, the earlier of two."""

    at_s: float
    instance: int


def new_alarms(instances: int) -> Any:
    leaves = 1 << (instances - 1).bit_length()
    return new_table(Alarm, 2 * leaves, at_s=np.inf, instance=np.arange(2 * leaves) - leaves)


@compiled_without_gil
def advance(cluster: Cluster, alarms: Table[Alarm], events: int) -> None:
    """Handle this many events, or all that are left, or all that come before a watcher's pause."""
    pause_s = cluster.recorder.pause_s
    while events > 0 and cluster.clock.ended < len(cluster.requests):
        timer_s = min(next_timer_s(cluster), pause_s)
        events = _coast(cluster, alarms, timer_s, events) - 1
        now_s, number = alarms[1].at_s, alarms[1].instance
        if now_s < timer_s:
            if cluster.workers[number].is_stepping:
                end_step(cluster, number, now_s)
            _set_alarm(alarms, number, _step_end_s(cluster, number) if start_step(cluster, number, now_s) else math.inf)
        elif timer_s < pause_s:
            number = fire_timer(cluster)
            if number != NOBODY and alarms[len(alarms) // 2 + number].at_s == math.inf:
                _set_alarm(alarms, number, timer_s)
        elif pause_s < math.inf:
            cluster.recorder.pause_s = math.inf
            return
        else:
            raise RuntimeError("Requests remain but nothing is due. This is a bug in Cascade.")


@inlined
def _step_end_s(cluster: Cluster, number: int) -> float:
    instance, from_s = cluster.instances[number], cluster.workers[number].compute_from_s
    chunks, tokens, pairs = cluster.scheduler.queues[number].chunks, 0, 0.0
    for position in range(chunks):
        request = cluster.requests[cluster.scheduler.chunks[number, position]]
        tokens += request.chunk_tokens
        pairs += attention_pairs(request.computed_tokens, request.chunk_tokens)
    end_s = from_s + step_s(cluster.timing, instance.decodes, instance.decode_context_tokens, tokens, pairs)
    for position in range(chunks if len(cluster.events) else 0):
        note_chunk(cluster, cluster.requests[cluster.scheduler.chunks[number, position]], from_s, end_s)
    return end_s


@inlined
def _coast(cluster: Cluster, alarms: Table[Alarm], timer_s: float, events: int) -> int:
    """Most steps only decode, end nothing and leave nothing to plan: take a short path. Returns the events left."""
    # Only an arrival can notice such steps, so an instance runs on alone if no arrival can come before the next timer.
    alone_until_s = -math.inf if cluster.clock.is_closed_loop or len(cluster.sessions) else timer_s
    while events > 0 and alarms[1].at_s < timer_s and _only_decodes(cluster, alarms[1].instance):
        number, due_s = alarms[1].instance, alarms[1].at_s
        instance, worker = cluster.instances[number], cluster.workers[number]
        while True:
            instance.now_s = due_s
            advance_decodes(instance, worker, cluster.timing.block_size)
            worker.boundary_s = due_s
            grow_decodes(cluster, instance)
            due_s += step_s(cluster.timing, instance.decodes, instance.decode_context_tokens, 0, 0.0)
            events -= 1
            if not (events and due_s < alone_until_s and _only_decodes(cluster, number)):
                break
        _set_alarm(alarms, number, due_s)
    return events


@compiled
def _only_decodes(cluster: Cluster, number: int) -> bool:
    instance, worker = cluster.instances[number], cluster.workers[number]
    if not worker.is_stepping or instance.pending_tokens or instance.steps + 1 >= worker.next_ending_step:
        return False
    return free_blocks(cluster.kv.caches[HBM, number]) >= instance.decodes


@compiled
def _set_alarm(alarms: Table[Alarm], instance: int, at_s: float) -> None:
    """Replay the instance's matches. `alarms[1]` is then the earliest, and the first instance among equals."""
    position = len(alarms) // 2 + instance
    alarms[position].at_s = at_s
    while position > 1:
        rival = alarms[position ^ 1]
        # Arithmetic in place of a branch, which would be mispredicted every other time.
        rival_wins = (rival.at_s < at_s) | ((rival.at_s == at_s) & (rival.instance < instance))
        instance ^= (instance ^ rival.instance) & (0 - rival_wins)
        at_s = min(at_s, rival.at_s)
        position >>= 1
        alarms[position].at_s, alarms[position].instance = at_s, instance
