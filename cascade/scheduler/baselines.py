"""The hooks of `edf-demote`, `shed` and `qoserve`. docs/policies.md says where each departs from its source."""

from cascade.compiler import compiled
from cascade.estimator import actual_load_s, attention_pairs, prefill_s
from cascade.kv.links import restore_s
from cascade.records import Instance, Offer, PolicyState, Request
from cascade.scheduler.steps import within_tpot_slack

# A slot comes free every few steps, so a short line for one costs no deadline.
_SHED_OVERBOOKING = 1.02
# QoServe's α, as seconds of priority for each second of prefill that is left.
_LENGTH_WEIGHT = 4.0


@compiled
def tier2_then_latest_deadline(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    return float(request.tier), request.deadline_s


@compiled
def reject_early(request: Request, instance: Instance, state: PolicyState, offer: Offer) -> bool:
    """Mooncake's two tests: the predicted TTFT is within the target, and the decodes will have room for it."""
    backlog = instance.pending_tokens
    queue_s = prefill_s(state, backlog, 0, instance.decodes, instance.decode_context_tokens)
    queue_s -= state.mixed.prefill_pair_s * attention_pairs(0, backlog)  # it is many prompts, not one long one
    ttft_s = max(queue_s, restore_s(offer, offer.hit_tokens)) + actual_load_s(
        request, instance, state, offer.hit_tokens
    )
    has_slot = instance.unfinished_requests < _SHED_OVERBOOKING * state.max_batch_size
    return has_slot and ttft_s <= request.deadline_s - request.arrival_s


@compiled
def hybrid_priority(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    """Between earliest deadline and shortest remaining prefill."""
    return 0.0, request.deadline_s + _LENGTH_WEIGHT * actual_load_s(request, instance, state, request.computed_tokens)


@compiled
def slack_driven_chunk(request: Request, instance: Instance, state: PolicyState) -> int:
    return within_tpot_slack(request, instance, state, instance.tpot_slack_s)
