"""Restore hooks: the longest prefix, in tokens, that a request may reuse. The rest is recomputed."""

from cascade.compiler import compiled
from cascade.estimator import actual_load_s, estimate_s
from cascade.kv.links import restorable_tokens, restore_s
from cascade.records import Instance, Offer, PolicyState, Request
from cascade.scheduler.budget import budget_left_s, remaining_budget_s


@compiled
def every_hit(request: Request, instance: Instance, state: PolicyState, offer: Offer) -> int:
    return request.prefill_tokens


@compiled
def within_initial_budget(request: Request, instance: Instance, state: PolicyState, offer: Offer) -> int:
    """Eq. 7 as printed, which does not charge for recomputing what is left out."""
    left_s = remaining_budget_s(request.budget_s, request.arrival_s, instance.now_s)
    return restorable_tokens(offer, left_s, state.block_size)


@compiled
def within_budget(request: Request, instance: Instance, state: PolicyState, offer: Offer) -> int:
    """The longest prefix whose transfer fits the budget left after paying to recompute the rest."""
    tokens = offer.hit_tokens
    while True:
        left_s = budget_left_s(request, estimate_s(request, instance, state, tokens), instance.now_s)
        if restore_s(offer, tokens) <= left_s:
            return tokens
        if tokens == offer.hbm_tokens:
            return earliest_first_token(request, instance, state, offer)
        tokens = _next_candidate(offer, tokens, left_s, state.block_size)


@compiled
def earliest_first_token(request: Request, instance: Instance, state: PolicyState, offer: Offer) -> int:
    """The prefix for which transfer and recomputation together are quickest."""
    best, best_s = offer.hbm_tokens, actual_load_s(request, instance, state, offer.hbm_tokens)
    tokens = offer.hit_tokens
    while tokens > offer.hbm_tokens:
        compute_s = actual_load_s(request, instance, state, tokens)
        total_s = restore_s(offer, tokens) + compute_s
        if total_s < best_s:
            best, best_s = tokens, total_s
        tokens = _next_candidate(offer, tokens, best_s - compute_s, state.block_size)
    return best


@compiled
def _next_candidate(offer: Offer, tokens: int, left_s: float, block_size: int) -> int:
    """A shorter prefix leaves more to recompute and so even less time: skip all that Eq. 7 rules out already."""
    return min(tokens - block_size, restorable_tokens(offer, left_s, block_size))
