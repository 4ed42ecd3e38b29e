"""What is due when: each instance's next step boundary, and the hops in flight."""

import math

from cascade.backends.native.state import Alarm, Cluster
from cascade.compiler import Table, compiled
from cascade.scheduler.queue import push, remove


@compiled
def set_alarm(alarms: Table[Alarm], instance: int, at_s: float) -> None:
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


@compiled
def wake(cluster: Cluster, instance: int) -> None:
    """An idle instance schedules a step after whatever else happens at this same moment."""
    if cluster.alarms[len(cluster.alarms) // 2 + instance].at_s == math.inf:
        set_alarm(cluster.alarms, instance, cluster.clock.now_s)


@compiled
def await_hop(cluster: Cluster, index: int, ends_s: float) -> None:
    cluster.hops[index].key = ends_s
    cluster.clock.transfers = push(cluster.hops, cluster.clock.transfers, index)


@compiled
def forget_hop(cluster: Cluster, index: int) -> None:
    cluster.clock.transfers = remove(cluster.hops, cluster.clock.transfers, index)
