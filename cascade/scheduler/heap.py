"""Priority queues, of requests or of timers, as pairing heaps threaded through one table.

A queue is just the index of its first request, or NOBODY. Any number of queues share the table, so none
needs room of its own. Each function that changes a queue returns its new first request.
"""

from cascade.compiler import Int32, Record, Table, compiled, inlined
from cascade.records import NOBODY


class Rank(Record):
    group: float
    key: float
    tier: Int32
    child: Int32
    sibling: Int32
    previous: Int32  # the parent of a first child, else the sibling before


@compiled
def is_ahead(ranks: Table[Rank], first: int, second: int) -> bool:
    """By tier, group and key; the earlier arrival wins a tie."""
    one, other = ranks[first], ranks[second]
    if one.tier != other.tier:
        return one.tier < other.tier
    if one.group != other.group:
        return one.group < other.group
    return one.key < other.key if one.key != other.key else first < second


@compiled
def ahead_of_two(ranks: Table[Rank], first: int, second: int) -> int:
    """Either may be NOBODY."""
    return first if second == NOBODY or (first != NOBODY and is_ahead(ranks, first, second)) else second


@compiled
def push(ranks: Table[Rank], queue: int, request: int) -> int:
    ranks[request].child = NOBODY
    return _meld(ranks, queue, request)


@compiled
def remove(ranks: Table[Rank], queue: int, request: int) -> int:
    rank = ranks[request]
    children = _meld_siblings(ranks, rank.child)
    if request == queue:
        return children
    if ranks[rank.previous].child == request:
        ranks[rank.previous].child = rank.sibling
    else:
        ranks[rank.previous].sibling = rank.sibling
    if rank.sibling != NOBODY:
        ranks[rank.sibling].previous = rank.previous
    return _meld(ranks, queue, children)


@compiled
def _meld(ranks: Table[Rank], first: int, second: int) -> int:
    winner = ahead_of_two(ranks, first, second)
    loser = second if winner == first else first
    if loser != NOBODY:
        elder = ranks[winner].child
        ranks[loser].sibling, ranks[loser].previous = elder, winner
        if elder != NOBODY:
            ranks[elder].previous = loser
        ranks[winner].child = loser
    return winner


@inlined
def _meld_siblings(ranks: Table[Rank], request: int) -> int:
    """Meld in pairs going forward, then all together going back, which keeps removal logarithmic."""
    pairs = NOBODY
    while request != NOBODY:
        partner = ranks[request].sibling
        following = NOBODY if partner == NOBODY else ranks[partner].sibling
        pair = _meld(ranks, request, partner)
        ranks[pair].sibling = pairs
        pairs, request = pair, following
    queue = NOBODY
    while pairs != NOBODY:
        following = ranks[pairs].sibling
        queue = _meld(ranks, queue, pairs)
        pairs = following
    return queue
