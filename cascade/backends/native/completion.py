"""The end of a step: tokens come out, prefills advance, and requests end."""

from cascade.backends.native.accounts import charge_chunk, charge_wait, set_computed
from cascade.backends.native.decodes import start_decoding, stop_decoding, tokens_to_generate
from cascade.backends.native.state import FINISHED, REJECTED, Cluster, Worker, prefetch_request
from cascade.compiler import compiled
from cascade.kv.cache import prefetch_path
from cascade.kv.hbm import mark_computed, release
from cascade.kv.pool import write_through
from cascade.records import NOBODY, Instance, Request
from cascade.scheduler.hooks import Hooks

NEVER = 2**62


@compiled
def advance_decodes(instance: Instance, worker: Worker, block_size: int) -> None:
    instance.steps += 1
    instance.decode_context_tokens += instance.decodes
    worker.block_phase = worker.block_phase + 1 if worker.block_phase + 1 < block_size else 0
    worker.recent_gap_s = max(worker.recent_gap_s, instance.now_s - worker.boundary_s)


@compiled
def end_step(cluster: Cluster, hooks: Hooks, instance: Instance) -> None:
    worker, prefills = cluster.workers[instance.index], cluster.prefills
    advance_decodes(instance, worker, cluster.state.block_size)
    if instance.steps >= worker.next_ending_step:
        _end_decodes(cluster, hooks, instance)
    if not worker.chunks:
        return
    kept = 0
    for position in range(instance.prefills):
        request = cluster.requests[prefills[instance.index, position]]
        if position < worker.chunks:
            _apply_chunk(cluster, hooks, request, instance)
        if request.computed_tokens < request.prefill_tokens:
            prefills[instance.index, kept] = request.index
            kept += 1
    instance.prefills, worker.chunks = kept, 0


@compiled
def _end_decodes(cluster: Cluster, hooks: Hooks, instance: Instance) -> None:
    position, next_ending_step, next_to_end = 0, NEVER, NOBODY
    while position < instance.decodes:
        decode = cluster.decodes[instance.index, position]
        if decode.last_step > instance.steps:
            if decode.last_step < next_ending_step:
                next_ending_step, next_to_end = decode.last_step, decode.request
            position += 1
            continue
        request = cluster.requests[decode.request]
        prefetch_path(cluster.kv, cluster.kv.claims[decode.request])
        _end_request(cluster, request, instance, stop_decoding(cluster, instance, position))
        hooks.after_step(request, instance, cluster.state)
    cluster.workers[instance.index].next_ending_step = next_ending_step
    prefetch_request(cluster, next_to_end)


@compiled
def _apply_chunk(cluster: Cluster, hooks: Hooks, request: Request, instance: Instance) -> None:
    kv, ledger, now_s = cluster.kv, cluster.ledgers[request.index], instance.now_s
    claim = kv.claims[request.index]
    charge_wait(request, ledger, cluster.workers[instance.index].compute_from_s)
    charge_chunk(request, ledger, now_s)
    set_computed(request, instance, request.computed_tokens + request.chunk_tokens)
    mark_computed(kv, claim, request.computed_tokens)

    if request.computed_tokens == request.prefill_tokens:
        if request.generated_tokens:
            ledger.max_token_gap_s = max(ledger.max_token_gap_s, now_s - ledger.last_token_s)
        else:
            ledger.first_token_s = now_s
        ledger.last_token_s = now_s
        request.generated_tokens += 1
        write_through(kv, claim, claim.own_run, request.prefill_tokens, now_s)
        if tokens_to_generate(cluster, request):
            start_decoding(cluster, request, instance)
        else:
            _end_request(cluster, request, instance, request.prefill_tokens)
    hooks.after_step(request, instance, cluster.state)
    request.chunk_tokens = 0


@compiled
def _end_request(cluster: Cluster, request: Request, instance: Instance, context_tokens: int) -> None:
    kv, ledger = cluster.kv, cluster.ledgers[request.index]
    claim, is_complete = kv.claims[request.index], request.generated_tokens == ledger.output_tokens
    ledger.phase, request.has_ended = FINISHED if is_complete else REJECTED, True
    last_run = claim.answer_run if is_complete else claim.own_run
    write_through(kv, claim, last_run, context_tokens, instance.now_s)
    release(kv, claim, context_tokens, last_run, context_tokens)
    instance.unfinished_requests -= 1
    cluster.clock.ended += 1
    cluster.clock.idle_clients += 1
