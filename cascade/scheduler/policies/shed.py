"""`shed`: first come, first served, with Mooncake's routing and its early rejection of requests that would miss."""

from cascade.compiler import compiled
from cascade.estimator import actual_load_s, backlog_s
from cascade.kv.links import restore_s
from cascade.records import Instance, Offer, PolicyState, Request
from cascade.scheduler.policies.fcfs import Policy

# A slot comes free every few steps, so a short line for one costs no deadline.
_SHED_OVERBOOKING = 1.02


@compiled
def lowest_ttft(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    """Among the instances with room to decode, so that a request is turned away only if none would do."""
    ttft_s = backlog_s(instance, state, instance.pending_tokens)
    ttft_s += actual_load_s(request, instance, state, instance.hbm_hit_tokens)
    return 0.0 if _has_slot(instance, state) else 1.0, ttft_s


@compiled
def reject_early(request: Request, instance: Instance, state: PolicyState, offer: Offer) -> bool:
    """Mooncake's two tests: the predicted TTFT is within the target, and the decodes will have room for it."""
    wait_s = max(backlog_s(instance, state, instance.pending_tokens), restore_s(offer, offer.hit_tokens))
    ttft_s = wait_s + actual_load_s(request, instance, state, offer.hit_tokens) + request.handoff_s
    return _has_slot(instance, state) and ttft_s <= request.deadline_s - request.arrival_s


@compiled
def _has_slot(instance: Instance, state: PolicyState) -> bool:
    return instance.unfinished_requests < _SHED_OVERBOOKING * state.max_batch_size


POLICY = Policy(route=lowest_ttft, accept=reject_early)
