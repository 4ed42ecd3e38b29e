"""Victim hooks, whose highest pair is evicted first, and spill hooks, which say whether its KV goes to DRAM.

Any order hook also serves as a victim hook: it evicts the request that it would run last.
"""

from cascade.compiler import compiled
from cascade.records import Instance, PolicyState, Request
from cascade.scheduler.budget import budget_left_s, guarded_slack_s, remaining_budget_s


@compiled
def most_budget(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    """Tier-2 first, then whoever can best absorb running again."""
    return float(request.tier), budget_left_s(request, request.estimate_s, instance.now_s)


@compiled
def always_spill(request: Request, instance: Instance, state: PolicyState, round_trip_s: float) -> bool:
    return True


@compiled
def spill_within_budget(request: Request, instance: Instance, state: PolicyState, round_trip_s: float) -> bool:
    return round_trip_s <= guarded_slack_s(request, instance, state)


@compiled
def spill_within_initial_budget(request: Request, instance: Instance, state: PolicyState, round_trip_s: float) -> bool:
    return round_trip_s <= remaining_budget_s(request.budget_s, request.arrival_s, instance.now_s)
