"""A request's KV between two pools, as vLLM's NIXL connector moves it: the decode instance pulls what it lacks."""

import math

from cascade.backends.cluster.bookkeeping import charge_wait, note
from cascade.backends.cluster.decodes import measure_slack
from cascade.backends.cluster.restores import await_timer
from cascade.backends.cluster.state import (
    AWAITS_ROOM,
    PREFILLED,
    PULLED,
    PULLING,
    RECEIVING,
    SENDING,
    TRANSFER_ENDS,
    Cluster,
    Pools,
)
from cascade.backends.cluster.timers import cancel_timer, set_timer
from cascade.compiler import compiled, inlined
from cascade.estimator import backlog_s, estimate_s, step_s
from cascade.kv.hbm import free_tokens, release
from cascade.kv.index import find_hbm_hits
from cascade.kv.links import occupy, restore_s, transfer_s
from cascade.kv.state import Link
from cascade.records import NOBODY, Offer, Request
from cascade.scheduler.queues import LOADING, start_prefill
from cascade.scheduler.routers import prefix_aware
from cascade.traces.prefix_tree import NO_RUN


@inlined
def choose_pool(pools: Pools, request: Request, sender: int, offer: Offer) -> int:
    """For an arrival that is routed to this prefill instance: the decode instance that prefills it instead, or NOBODY.

    If it stays, its budget has to cover the predicted hand-off too.
    """
    prefill, decode = pools.prefill, pools.decode
    decode.handoffs[request.index].sender, request.handoff_s = sender, 0.0
    if not (decode.clock.prefills_locally or decode.router.counts_hits):
        request.handoff_s = _predicted_handoff_s(decode, request, request.input_tokens)
        return NOBODY

    local, remote = decode.instances[_quickest_to_prefill(decode, request)], prefill.instances[sender]
    missing_tokens = request.input_tokens - local.hbm_hit_tokens * decode.router.counts_hits
    handoff_s = _predicted_handoff_s(decode, request, missing_tokens)
    if decode.clock.prefills_locally:
        state, ahead_tokens = prefill.scheduler.state, remote.pending_tokens - remote.tier2_pending_tokens
        remote_s = max(backlog_s(remote, state, ahead_tokens), restore_s(offer, offer.hit_tokens))
        remote_s += estimate_s(request, remote, state, offer.hit_tokens) + handoff_s
        local.now_s, local.free_hbm_tokens = decode.clock.now_s, free_tokens(decode.kv, local.index)
        measure_slack(decode, local)
        if decode.scheduler.hooks.local_prefill(request, local, decode.scheduler.state, remote_s):
            return local.index
    request.handoff_s = handoff_s
    return NOBODY


@inlined
def _quickest_to_prefill(decode: Cluster, request: Request) -> int:
    find_hbm_hits(decode.kv, decode.kv.claims[request.index], request.input_tokens, decode.instances)
    best, best_score = 0, (math.inf, math.inf)
    for number in range(len(decode.instances)):
        score = prefix_aware(request, decode.instances[number], decode.scheduler.state)
        if score < best_score:
            best, best_score = number, score
    return best


@compiled
def _predicted_handoff_s(decode: Cluster, request: Request, tokens: int) -> float:
    """Over idle links, to an idle instance. Any wait beyond that is spent from the budget, like a queue's."""
    pull_s = max(
        _crossing_s(decode.handoff_links[SENDING, 0], tokens), _crossing_s(decode.handoff_links[RECEIVING, 0], tokens)
    )
    return decode.clock.request_s + pull_s + step_s(decode.scheduler.state, 1, request.input_tokens - 1, 0, 0.0)


@inlined
def offer_kv(prefill: Cluster, request: Request) -> None:
    """Its prefill has ended. It leaves the batch but keeps its blocks, and passes the front end once more."""
    prefill.ledgers[request.index].handoff, request.handoff_s = PREFILLED, 0.0
    await_timer(prefill, request.index, prefill.clock.now_s + prefill.clock.request_s)
    note(prefill, request, prefill.clock.now_s)


@inlined
def start_pull(decode: Cluster, request: Request) -> None:
    """For a request that has just been given its room. Each link is one queue, and the pull ends with the later."""
    index, now_s, block_size = request.index, decode.clock.now_s, decode.timing.block_size
    handoff, claim = decode.handoffs[index], decode.kv.claims[index]
    charge_wait(decode, request, now_s)
    decode.ledgers[index].handoff, claim.junction_run = PULLING, NO_RUN  # it computes no state on the way
    decode.clock.awaiting_room -= 1
    start_prefill(decode.scheduler, index, request.input_tokens - 1, LOADING)
    handoff.transferred_tokens = -(-request.input_tokens // block_size) * block_size - claim.hbm_tokens
    for side in (SENDING, RECEIVING):
        link = decode.handoff_links[side, _end_of_pull(decode, index, side)]
        handoff.ends_s[side] = occupy(link, now_s, handoff.transferred_tokens)
        _count_warmup(decode, link)
    await_timer(decode, index, max(handoff.ends_s[SENDING], handoff.ends_s[RECEIVING]))
    note(decode, request, now_s)


@compiled
def end_pull(decode: Cluster, request: Request) -> None:
    """The prefill instance may let go of the KV: it has arrived, or it is no longer wanted."""
    ledger, claim = decode.ledgers[request.index], decode.front.kv.claims[request.index]
    if ledger.handoff == AWAITS_ROOM:
        decode.clock.awaiting_room -= 1
    elif ledger.awaits_transfer:
        _give_back_links(decode, request.index)
    ledger.handoff = PULLED
    release(decode.front.kv, claim, request.input_tokens, claim.own_run, request.input_tokens)


@inlined
def _give_back_links(decode: Cluster, index: int) -> None:
    """Take what is left of a pull out of both queues, so that those behind it end sooner."""
    handoff = decode.handoffs[index]
    for side in (SENDING, RECEIVING):
        owner = _end_of_pull(decode, index, side)
        link, ends_s = decode.handoff_links[side, owner], handoff.ends_s[side]
        unspent_s = min(_crossing_s(link, handoff.transferred_tokens), ends_s - decode.clock.now_s)
        if unspent_s <= 0:
            continue
        link.free_at_s -= unspent_s
        link.busy_s -= unspent_s
        _count_warmup(decode, link)
        for number in range(len(decode.instances)):
            for slot in range(decode.instances[number].prefills):
                other = decode.scheduler.prefills[number, slot]
                its_ends_s = decode.handoffs[other].ends_s
                shares_link = decode.ledgers[other].handoff == PULLING and _end_of_pull(decode, other, side) == owner
                if shares_link and its_ends_s[side] > ends_s:
                    its_ends_s[side] -= unspent_s
                    cancel_timer(decode, TRANSFER_ENDS, other)
                    set_timer(decode, TRANSFER_ENDS, other, max(its_ends_s[SENDING], its_ends_s[RECEIVING]))


@compiled
def _count_warmup(decode: Cluster, link: Link) -> None:
    if decode.clock.now_s < decode.clock.warmup_s:
        link.busy_in_warmup_s = link.busy_s - max(0.0, link.free_at_s - decode.clock.warmup_s)


@compiled
def _end_of_pull(decode: Cluster, index: int, side: int) -> int:
    return decode.handoffs[index].sender if side == SENDING else decode.kv.claims[index].instance


@compiled
def _crossing_s(link: Link, tokens: int) -> float:
    return transfer_s(tokens, link.overhead_s, link.seconds_per_token)
