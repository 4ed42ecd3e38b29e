"""A request's life outside the steps: it is sent, routed and restored, and in the end gives back all that it held."""

import numpy as np

from cascade.backends.cluster.bookkeeping import charge_wait, note
from cascade.backends.cluster.clients import is_sent, note_end, send_at, send_requests
from cascade.backends.cluster.decodes import stop_decoding
from cascade.backends.cluster.restores import await_transfer, give_back_link, stop_awaiting
from cascade.backends.cluster.state import (
    ARRIVES,
    BEHIND_PLANNED_STEP,
    CLIENT_RETURNS,
    IN_FRONT_END,
    JOINED,
    TIMES_OUT,
    TRANSFER_ENDS,
    Cluster,
)
from cascade.backends.cluster.timers import cancel_timer, pop_timer, set_timer
from cascade.compiler import compiled, inlined, prefetch
from cascade.kv.cache import prefetch_path
from cascade.kv.hbm import drop_own_blocks, mark_computed, release
from cascade.kv.index import assign, lookup, prefetch_arrivals
from cascade.kv.state import NVME, REMOTE
from cascade.kv.transfers import accept_offer, cross_nodes, finish_staging, start_staging, write_through
from cascade.records import NOBODY, Offer, Request
from cascade.scheduler.queues import (
    DECODING,
    FINISHED,
    LOADING,
    PREFILLING,
    REJECTED,
    SET_ASIDE,
    enqueue,
    estimate_again,
    expect_reuse,
    forget_tier,
    place,
    set_aside,
)
from cascade.scheduler.routing import note_load, route

# The back-off doubles from one to the other, as in OpenAI's and Anthropic's client libraries.
FIRST_BACKOFF_S, LONGEST_BACKOFF_S = 0.5, 8.0


@compiled
def fire_timer(cluster: Cluster) -> int:
    """Handle the earliest timer. Returns the instance that has new work through it, or NOBODY."""
    kind, index = pop_timer(cluster)
    request, status = cluster.requests[index], cluster.scheduler.statuses[index]
    if kind == CLIENT_RETURNS:
        send_requests(cluster, 1)
    elif kind == ARRIVES:
        _arrive(cluster, request)
        return NOBODY if request.has_ended else status.instance
    elif kind == TIMES_OUT:
        _time_out(cluster, request)
        return status.instance
    elif _end_transfer(cluster, request):
        return status.instance
    return NOBODY


@inlined
def _arrive(cluster: Cluster, request: Request) -> None:
    scheduler, kv, clock = cluster.scheduler, cluster.kv, cluster.clock
    ledger, status = cluster.ledgers[request.index], scheduler.statuses[request.index]
    _prefetch_next_arrivals(cluster, request.index)
    is_retry, ledger.timed_out, ledger.charged_until_s = ledger.timed_out, False, clock.now_s
    ledger.is_unsent = not (is_retry or is_sent(cluster, request))
    if ledger.is_unsent or ledger.room_for_tokens < 1:
        is_refused_turn = len(cluster.sessions) and not ledger.is_unsent
        end_request(cluster, request, request.deadline_s if is_refused_turn else clock.now_s)
        return

    status.instance = route(cluster.router, scheduler, kv, request, clock.now_s)
    assign(kv, kv.claims[request.index], status.instance)
    instance, offer = cluster.instances[status.instance], look_up(cluster, request)
    if not scheduler.hooks.accept(request, instance, scheduler.state, offer):
        # Were its client to go on at once, it would find nothing changed, and use up the trace in no time.
        end_request(cluster, request, request.deadline_s)
        return
    status.phase = SET_ASIDE
    instance.routed_requests += 1
    instance.unfinished_requests += 1
    instance.prompt_tokens += request.input_tokens
    if clock.has_timeouts:
        set_timer(cluster, TIMES_OUT, request.index, clock.now_s + clock.timeout_s)
    restore_and_enqueue(cluster, request, offer)
    ledger.arrival_decodes, ledger.arrival_context_tokens = instance.decodes, instance.decode_context_tokens
    ledger.planned_reuse_tokens = request.computed_tokens
    note_load(cluster.router, instance)


@inlined
def _prefetch_next_arrivals(cluster: Cluster, index: int) -> None:
    prefetch_arrivals(cluster.kv, index)
    later = min(index + 3, len(cluster.requests) - 1)
    prefetch(cluster.requests[later])
    prefetch(cluster.ledgers[later])
    prefetch(cluster.scheduler.statuses[later])
    prefetch(cluster.scheduler.ranks[later])
    prefetch(cluster.kv.claims[later])
    for kind in (TRANSFER_ENDS, ARRIVES):
        prefetch(cluster.timers[kind * len(cluster.requests) + later])


@compiled
def look_up(cluster: Cluster, request: Request) -> Offer:
    claim = cluster.kv.claims[request.index]
    prefetch_path(cluster.kv, claim)
    return lookup(cluster.kv, claim, request.prefill_tokens, cluster.clock.now_s)


@compiled
def restore_and_enqueue(cluster: Cluster, request: Request, offer: Offer) -> None:
    """Ask the policy how much of the cached prefix to restore, and queue the request or first stage that in DRAM."""
    scheduler, kv, now_s, index = cluster.scheduler, cluster.kv, cluster.clock.now_s, request.index
    claim, block_size = kv.claims[index], scheduler.state.block_size
    expect_reuse(scheduler, index, offer.hit_tokens)
    limit = scheduler.hooks.restore(request, cluster.instances[claim.instance], scheduler.state, offer)
    limit = max(offer.hbm_tokens, min(limit, request.prefill_tokens) // block_size * block_size)
    if limit < offer.hit_tokens:
        request.computed_tokens = limit
        estimate_again(scheduler, index)
    place(scheduler, index)
    if accept_offer(kv, claim, offer, limit):
        ends_s = start_staging(kv, claim, offer, now_s)
        await_transfer(cluster, index, (NVME, offer.nvme_node), claim.staged_tokens - claim.nvme_from_tokens, ends_s)
    elif request.preemptions:
        enqueue(scheduler, index)
    else:
        _join_queue(cluster, request)
    note(cluster, request, now_s)


@compiled
def _join_queue(cluster: Cluster, request: Request) -> None:
    """Once the front end has passed it on, and any step that was planned ahead without it has begun."""
    clock, ledger = cluster.clock, cluster.ledgers[request.index]
    due_s = request.arrival_s + clock.request_s + clock.prompt_token_s * request.input_tokens
    step_ends_s = cluster.workers[cluster.scheduler.statuses[request.index].instance].ends_s
    if due_s > clock.now_s:
        ledger.joining = IN_FRONT_END
    elif clock.plans_ahead and step_ends_s > clock.now_s and ledger.joining != BEHIND_PLANNED_STEP:
        ledger.joining, due_s = BEHIND_PLANNED_STEP, np.nextafter(step_ends_s, np.inf)
    else:
        charge_wait(cluster, request, clock.now_s)
        ledger.joining = JOINED
        enqueue(cluster.scheduler, request.index)
        return
    ledger.awaits_transfer = True
    set_timer(cluster, TRANSFER_ENDS, request.index, due_s)


@inlined
def _end_transfer(cluster: Cluster, request: Request) -> bool:
    """Returns whether it was the last of its phase."""
    kv, now_s, claim = cluster.kv, cluster.clock.now_s, cluster.kv.claims[request.index]
    stop_awaiting(cluster, request.index)
    if request.is_admitted:
        finish_loading(cluster, request, now_s)
    elif claim.remote_tokens:
        tokens = claim.remote_tokens
        await_transfer(cluster, request.index, (REMOTE, claim.node), tokens, cross_nodes(kv, claim, now_s))
        return False
    else:
        if cluster.ledgers[request.index].joining == JOINED:
            finish_staging(kv, claim, now_s)
            charge_wait(cluster, request, now_s)
        _join_queue(cluster, request)
        note(cluster, request, now_s)
    return True


@compiled
def finish_loading(cluster: Cluster, request: Request, at_s: float) -> None:
    charge_wait(cluster, request, at_s)
    cluster.scheduler.statuses[request.index].phase = PREFILLING
    mark_computed(cluster.kv, cluster.kv.claims[request.index], request.computed_tokens)
    note(cluster, request, at_s)


@compiled
def release_request(cluster: Cluster, request: Request) -> None:
    """Give back whatever it holds of transfers, the batch and HBM, in any phase. What it computed stays cached."""
    kv, ledger, status = cluster.kv, cluster.ledgers[request.index], cluster.scheduler.statuses[request.index]
    claim = kv.claims[request.index]
    if ledger.awaits_transfer:
        stop_awaiting(cluster, request.index)
        cancel_timer(cluster, TRANSFER_ENDS, request.index)
        ledger.joining = JOINED
    if status.phase == DECODING:
        context_tokens = stop_decoding(cluster, request, cluster.instances[status.instance])
        # A step that is under way has already taken room for one more token.
        reserved_tokens = context_tokens + cluster.workers[status.instance].is_stepping
        last_run = claim.answer_run if request.generated_tokens == ledger.output_tokens else claim.own_run
        write_through(kv, claim, last_run, context_tokens, cluster.clock.now_s)
        release(kv, claim, reserved_tokens, last_run, context_tokens)
    elif request.is_admitted:
        computed_tokens = claim.hbm_tokens if status.phase == LOADING else request.computed_tokens
        release(kv, claim, request.prefill_tokens, claim.own_run, computed_tokens)


@compiled
def end_request(cluster: Cluster, request: Request, client_returns_s: float) -> None:
    """The one way out, however it ends and whatever it holds. A closed-loop client sends again at the given time."""
    ledger, status = cluster.ledgers[request.index], cluster.scheduler.statuses[request.index]
    if status.phase >= SET_ASIDE:
        _leave_instance(cluster, request)
    status.phase = FINISHED if request.generated_tokens == ledger.output_tokens else REJECTED
    request.has_ended, ledger.last_token_s = True, cluster.clock.now_s
    cluster.clock.ended += 1
    note_end(cluster, request, client_returns_s)


@compiled
def _leave_instance(cluster: Cluster, request: Request) -> None:
    instance = cluster.instances[cluster.scheduler.statuses[request.index].instance]
    release_request(cluster, request)
    set_aside(cluster.scheduler, request.index)
    instance.unfinished_requests -= 1
    instance.prompt_tokens -= request.input_tokens
    note_load(cluster.router, instance)


@inlined
def _time_out(cluster: Cluster, request: Request) -> None:
    """The client gives up. A step that is under way still takes its time, and the request gets nothing from it."""
    scheduler, clock, index = cluster.scheduler, cluster.clock, request.index
    ledger, patience, number = cluster.ledgers[index], cluster.patience[index], scheduler.statuses[index].instance
    reached_tokens = max(ledger.reached_tokens, request.chunk_tokens and request.computed_tokens + request.chunk_tokens)
    patience.wasted_tokens += max(0, reached_tokens - ledger.hbm_tokens - ledger.dram_tokens - ledger.nvme_tokens)
    if not patience.retries:
        patience.first_sent_s = request.arrival_s
    ledger.timed_out = True
    give_back_link(cluster, index)
    _leave_instance(cluster, request)
    drop_own_blocks(cluster.kv, cluster.kv.claims[index])
    cluster.workers[number].next_ending_step = 0  # so that the step's end is not mistaken for one that only decodes

    request.has_ended, request.chunk_tokens = True, 0
    cluster.instances[number].now_s = clock.now_s
    scheduler.hooks.after_step(request, cluster.instances[number], scheduler.state)
    request.is_admitted = False
    ledger.reached_tokens = ledger.hbm_tokens = ledger.dram_tokens = ledger.nvme_tokens = 0
    note(cluster, request, clock.now_s)
    forget_tier(scheduler, index)
    if patience.retries == clock.retries:
        end_request(cluster, request, clock.now_s)
        return
    request.has_ended, request.memory, request.computed_tokens, request.preemptions = False, 0.0, 0, 0
    ledger.queue_s = ledger.restore_s = ledger.preempt_s = ledger.prefill_s = 0.0
    send_at(cluster, request, clock.now_s + min(FIRST_BACKOFF_S * 2.0**patience.retries, LONGEST_BACKOFF_S))
    patience.retries += 1
