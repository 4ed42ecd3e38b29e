"""The cluster's one heap of all that happens later, but for the ends of steps."""

import math

from cascade.backends.cluster.state import Cluster
from cascade.compiler import compiled, inlined
from cascade.records import NOBODY
from cascade.scheduler.heap import push, remove


@compiled
def set_timer(cluster: Cluster, kind: int, index: int, at_s: float) -> None:
    """The request's timer of this kind must not be set already."""
    timer = kind * len(cluster.requests) + index
    cluster.timers[timer].key = at_s
    cluster.clock.timers = push(cluster.timers, cluster.clock.timers, timer)


@compiled
def cancel_timer(cluster: Cluster, kind: int, index: int) -> None:
    cluster.clock.timers = remove(cluster.timers, cluster.clock.timers, kind * len(cluster.requests) + index)


@inlined
def due_s(cluster: Cluster, kind: int, index: int) -> float:
    """When the timer is due, or last was."""
    return cluster.timers[kind * len(cluster.requests) + index].key


@compiled
def next_timer_s(cluster: Cluster) -> float:
    return math.inf if cluster.clock.timers == NOBODY else cluster.timers[cluster.clock.timers].key


@compiled
def pop_timer(cluster: Cluster) -> tuple[int, int]:
    """Move the clock to the earliest timer, and return its kind and its request."""
    clock = cluster.clock
    timer, clock.now_s = clock.timers, next_timer_s(cluster)
    clock.timers = remove(cluster.timers, timer, timer)
    return divmod(timer, len(cluster.requests))
