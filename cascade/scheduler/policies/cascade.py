"""`cascade`, as the paper's prose has it: a request's budget is brought up to date as it waits and runs."""

from cascade.compiler import compiled
from cascade.estimator import actual_load_s, estimate_s
from cascade.kv.links import restorable_tokens, restore_s
from cascade.records import TIER_1, TIER_2, Instance, Offer, PolicyState, Request
from cascade.scheduler.budget import actual_slack_s, budget_left_s, guarded_slack_s
from cascade.scheduler.policies.fcfs import Policy


@compiled
def least_budget(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    """Eq. 5 at time zero. All budgets drain at one rate, so that order holds at any time."""
    return 0.0, budget_left_s(request, request.estimate_s, 0.0)


@compiled
def by_slack(request: Request, instance: Instance, state: PolicyState) -> int:
    """Entering Tier-1 takes more slack than staying there, so that a request does not swing between the two."""
    if request.tier == TIER_1:
        return TIER_2 if actual_slack_s(request, instance, state) < 0 else TIER_1
    return TIER_1 if guarded_slack_s(request, instance, state) > 0 else TIER_2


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


@compiled
def most_budget(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    """Tier-2 first, then whoever can best absorb running again."""
    return float(request.tier), budget_left_s(request, request.estimate_s, instance.now_s)


@compiled
def spill_within_budget(request: Request, instance: Instance, state: PolicyState, round_trip_s: float) -> bool:
    return round_trip_s <= guarded_slack_s(request, instance, state)


POLICY = Policy(order=least_budget, tier=by_slack, restore=within_budget, victim=most_budget, spill=spill_within_budget)
