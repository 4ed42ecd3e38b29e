"""The KV transfers that requests wait for. One whose client gives up leaves its link to those behind it."""

from cascade.backends.cluster.state import TRANSFER_ENDS, Cluster
from cascade.backends.cluster.timers import cancel_timer, due_s, set_timer
from cascade.compiler import compiled, inlined
from cascade.kv.links import transfer_s
from cascade.records import NOBODY


@compiled
def await_timer(cluster: Cluster, index: int, ends_s: float) -> None:
    cluster.ledgers[index].awaits_transfer = True
    set_timer(cluster, TRANSFER_ENDS, index, ends_s)


@compiled
def await_transfer(cluster: Cluster, index: int, link: tuple[int, int], tokens: int, ends_s: float) -> None:
    """For the transfer that has just been queued on this link, given by its kind and its owner."""
    await_timer(cluster, index, ends_s)
    # Without staging, a restore books all its links at once, and nothing can be taken back.
    if cluster.clock.has_timeouts and tokens > 0 and cluster.kv.settings.stages_in_dram:
        transfer, speed = cluster.transfers[index], cluster.kv.links[link]
        transfer.seconds = transfer_s(tokens, speed.overhead_s, speed.seconds_per_token)
        transfer.kind, transfer.owner = link
        transfer.ahead, transfer.behind, cluster.last_awaited[link] = cluster.last_awaited[link], NOBODY, index
        if transfer.ahead != NOBODY:
            cluster.transfers[transfer.ahead].behind = index


@compiled
def stop_awaiting(cluster: Cluster, index: int) -> None:
    """Its timer has fired, or has been cancelled."""
    cluster.ledgers[index].awaits_transfer = False
    transfer = cluster.transfers[index]
    if cluster.clock.has_timeouts and transfer.seconds:
        transfer.seconds = 0.0
        if transfer.ahead != NOBODY:
            cluster.transfers[transfer.ahead].behind = transfer.behind
        if transfer.behind == NOBODY:
            cluster.last_awaited[transfer.kind, transfer.owner] = transfer.ahead
        else:
            cluster.transfers[transfer.behind].ahead = transfer.ahead


@inlined
def give_back_link(cluster: Cluster, index: int) -> None:
    """Take what is left of the request's transfer, if it has one, out of the link's queue."""
    transfer, now_s = cluster.transfers[index], cluster.clock.now_s
    if not transfer.seconds:
        return
    unspent_s = min(transfer.seconds, due_s(cluster, TRANSFER_ENDS, index) - now_s)
    link = cluster.kv.links[transfer.kind, transfer.owner]
    link.free_at_s -= unspent_s
    link.busy_s -= unspent_s
    behind = int(transfer.behind)
    while behind != NOBODY:
        cancel_timer(cluster, TRANSFER_ENDS, behind)
        set_timer(cluster, TRANSFER_ENDS, behind, due_s(cluster, TRANSFER_ENDS, behind) - unspent_s)
        behind = cluster.transfers[behind].behind
