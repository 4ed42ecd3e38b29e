"""Tier hooks: whether a request belongs in Tier-1 or in Tier-2."""

from cascade.compiler import compiled
from cascade.records import TIER_1, TIER_2, Instance, PolicyState, Request
from cascade.scheduler.budget import actual_slack_s, guarded_slack_s


@compiled
def single_tier(request: Request, instance: Instance, state: PolicyState) -> int:
    return TIER_1


@compiled
def by_initial_budget(request: Request, instance: Instance, state: PolicyState) -> int:
    """Algorithm 1: the budget on arrival decides for good."""
    return TIER_1 if request.budget_s > 0 else TIER_2


@compiled
def by_slack(request: Request, instance: Instance, state: PolicyState) -> int:
    """Entering Tier-1 takes more slack than staying there, so that a request does not swing between the two."""
    if request.tier == TIER_1:
        return TIER_2 if actual_slack_s(request, instance, state) < 0 else TIER_1
    return TIER_1 if guarded_slack_s(request, instance, state) > 0 else TIER_2
