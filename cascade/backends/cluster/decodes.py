"""An instance's running decodes. A step costs the same however many there are."""

import math

from cascade.backends.cluster.state import Cluster, Decode, Worker
from cascade.compiler import compiled
from cascade.records import Instance, Request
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
    for position in range(instance.decodes):
        other = cluster.decodes[instance.index, position]
        other.max_gap_s = max(other.max_gap_s, worker.recent_gap_s)
    worker.recent_gap_s = 0.0

    decode = cluster.decodes[instance.index, instance.decodes]
    decode.request, decode.max_gap_s = request.index, 0.0
    decode.context_offset = request.prefill_tokens - instance.steps
    decode.last_step = instance.steps + tokens_to_generate(cluster, request)
    if not instance.decodes or decode.last_step < worker.next_ending_step:
        worker.next_ending_step = decode.last_step
    cluster.scheduler.statuses[request.index].phase = DECODING
    _count(cluster, decode, instance, +1)


@compiled
def advance_decodes(instance: Instance, worker: Worker, block_size: int) -> None:
    instance.steps += 1
    instance.decode_context_tokens += instance.decodes
    worker.block_phase = worker.block_phase + 1 if worker.block_phase + 1 < block_size else 0
    worker.recent_gap_s = max(worker.recent_gap_s, instance.now_s - worker.boundary_s)


@compiled
def stop_decoding(cluster: Cluster, request: Request, instance: Instance) -> int:
    """Take a decode out of the batch, bring its records up to date, and return its context's length."""
    position = 0
    while cluster.decodes[instance.index, position].request != request.index:
        position += 1
    decode, ledger = cluster.decodes[instance.index, position], cluster.ledgers[request.index]
    context_tokens = decode.context_offset + instance.steps
    request.generated_tokens = context_tokens - request.input_tokens + 1
    recent_gap_s = cluster.workers[instance.index].recent_gap_s
    ledger.max_token_gap_s = max(ledger.max_token_gap_s, decode.max_gap_s, recent_gap_s)
    ledger.last_token_s = instance.now_s
    _count(cluster, decode, instance, -1)
    for later in range(position, instance.decodes):
        cluster.decodes[instance.index, later] = cluster.decodes[instance.index, later + 1]
    return context_tokens


@compiled
def tpot_slack_s(cluster: Cluster, instance: Instance) -> float:
    due_s = math.inf
    for position in range(instance.decodes):
        decode = cluster.decodes[instance.index, position]
        request, first_token_s = cluster.requests[decode.request], cluster.ledgers[decode.request].first_token_s
        generated_tokens = decode.context_offset + instance.steps - request.input_tokens + 1
        due_s = min(due_s, next_token_due_s(first_token_s, generated_tokens, request.tpot_target_s))
    return due_s - instance.now_s


@compiled
def _count(cluster: Cluster, decode: Decode, instance: Instance, sign: int) -> None:
    instance.decodes += sign
    instance.decode_context_tokens += sign * (decode.context_offset + instance.steps)
    # It needs a new block in the steps that find its context a whole number of blocks.
    cluster.growth[instance.index, -decode.context_offset % cluster.timing.block_size] += sign
