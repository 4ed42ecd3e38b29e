"""`cascade-literal`: the paper's Algorithm 1 as printed, which estimates a budget only on arrival."""

from cascade.compiler import compiled
from cascade.kv.links import restorable_tokens
from cascade.records import TIER_1, TIER_2, Instance, Offer, PolicyState, Request
from cascade.scheduler.budget import remaining_budget_s
from cascade.scheduler.policies.fcfs import Policy


@compiled
def least_initial_budget(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    """Eq. 5 at time zero, with the budget that the request had on arrival."""
    return 0.0, remaining_budget_s(request.budget_s, request.arrival_s, 0.0)


@compiled
def by_initial_budget(request: Request, instance: Instance, state: PolicyState) -> int:
    """Algorithm 1: the budget on arrival decides for good."""
    return TIER_1 if request.budget_s > 0 else TIER_2


@compiled
def within_initial_budget(request: Request, instance: Instance, state: PolicyState, offer: Offer) -> int:
    """Eq. 7 as printed, which does not charge for recomputing what is left out."""
    left_s = remaining_budget_s(request.budget_s, request.arrival_s, instance.now_s)
    return restorable_tokens(offer, left_s, state.block_size)


@compiled
def spill_within_initial_budget(request: Request, instance: Instance, state: PolicyState, round_trip_s: float) -> bool:
    return round_trip_s <= remaining_budget_s(request.budget_s, request.arrival_s, instance.now_s)


POLICY = Policy(
    order=least_initial_budget,
    tier=by_initial_budget,
    restore=within_initial_budget,
    victim=least_initial_budget,
    spill=spill_within_initial_budget,
)
