"""An instance's running decodes. A step costs the same however many there are."""

import math

from cascade.backends.cluster.state import Cluster, Decode, Worker
from cascade.compiler import compiled
from cascade.records import Instance, PolicyState, Request
from cascade.scheduler.budget import next_token_due_s
from cascade.scheduler.queues import DECODING


@compiled
def tokens_to_generate(cluster: Cluster, request: Request) -> int:
    ledger = cluster.ledgers[request.index]
    return min(ledger.output_tokens, ledger.room_for_tokens) - request.generated_tokens


@compiled
def start_decoding(cluster: Cluster, request: Request, instance: Instance) -> None:
    worker = cluster.workers[instance.index]
    # The steps so far belong to the others' gaps, and not to the newcomer's.
    for slot in range(instance.decodes):
        other = cluster.decodes[instance.index, slot]
        other.max_gap_s = max(other.max_gap_s, worker.recent_gap_s)
    worker.recent_gap_s = 0.0

    decode = cluster.decodes[instance.index, instance.decodes]
    decode.request, decode.max_gap_s = request.index, 0.0
    decode.context_offset = request.prefill_tokens - worker.position
    decode.last_position = worker.position + tokens_to_generate(cluster, request)
    if not instance.decodes or decode.last_position < worker.next_ending_position:
        worker.next_ending_position = decode.last_position
    cluster.scheduler.statuses[request.index].phase = DECODING
    _count(cluster, decode, instance, +1)


@compiled
def advance_decodes(instance: Instance, worker: Worker, timing: PolicyState) -> None:
    """With drafts, a step yields the same for all its decodes: as many tokens as keep the mean at accepted_tokens."""
    instance.steps += 1
    instance.decode_context_tokens += instance.decodes * worker.step_yield
    worker.position += worker.step_yield
    worker.block_phase += worker.step_yield
    while worker.block_phase >= timing.block_size:
        worker.block_phase -= timing.block_size
    if timing.decode_tokens > 1:
        worker.step_yield = min(
            int((instance.steps + 1) * timing.accepted_tokens) - worker.position, timing.decode_tokens
        )
    worker.recent_gap_s = max(worker.recent_gap_s, instance.now_s - worker.boundary_s)


@compiled
def stop_decoding(cluster: Cluster, request: Request, instance: Instance) -> int:
    """Take a decode out of the batch, bring its records up to date, and return the tokens that it has room for."""
    worker, slot = cluster.workers[instance.index], 0
    while cluster.decodes[instance.index, slot].request != request.index:
        slot += 1
    decode, ledger = cluster.decodes[instance.index, slot], cluster.ledgers[request.index]
    # Its last step may have accepted drafts beyond its end.
    context_tokens = decode.context_offset + min(worker.position, decode.last_position)
    request.generated_tokens = context_tokens - request.input_tokens + 1
    # A step that is under way has already taken room for what it yields.
    reserved_tokens = decode.context_offset + worker.position + worker.is_stepping * worker.step_yield
    ledger.max_token_gap_s = max(ledger.max_token_gap_s, decode.max_gap_s, worker.recent_gap_s)
    ledger.last_token_s = instance.now_s
    _count(cluster, decode, instance, -1)
    for later in range(slot, instance.decodes):
        cluster.decodes[instance.index, later] = cluster.decodes[instance.index, later + 1]
    return reserved_tokens


@compiled
def measure_slack(cluster: Cluster, instance: Instance) -> None:
    due_s, with_credit_s, position = math.inf, math.inf, cluster.workers[instance.index].position
    for slot in range(instance.decodes):
        decode = cluster.decodes[instance.index, slot]
        request, first_token_s = cluster.requests[decode.request], cluster.ledgers[decode.request].first_token_s
        generated_tokens = decode.context_offset + position - request.input_tokens + 1
        own_s = next_token_due_s(first_token_s, generated_tokens, request.tpot_target_s)
        due_s = min(due_s, own_s)
        with_credit_s = min(with_credit_s, own_s + max(0.0, request.deadline_s - first_token_s))
    instance.tpot_slack_s, instance.deadline_slack_s = due_s - instance.now_s, with_credit_s - instance.now_s


@compiled
def _count(cluster: Cluster, decode: Decode, instance: Instance, sign: int) -> None:
    instance.decodes += sign
    instance.decode_context_tokens += sign * (decode.context_offset + cluster.workers[instance.index].position)
    # It needs a new block at the positions that find its context a whole number of blocks.
    cluster.growth[instance.index, -decode.context_offset % cluster.timing.block_size] += sign
