"""Order hooks: a group and a key, lowest first. They rank Tier-1; Tier-2 always runs oldest first."""

from cascade.compiler import compiled
from cascade.records import Instance, PolicyState, Request
from cascade.scheduler.budget import budget_left_s, remaining_budget_s


@compiled
def first_come(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    """vLLM's order: running requests as they were admitted, then waiting ones as they arrived."""
    return (0.0, request.admitted_s) if request.is_admitted else (1.0, request.arrival_s)


@compiled
def earliest_deadline(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    return 0.0, request.deadline_s


@compiled
def shortest_input(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    return 0.0, float(request.input_tokens)


@compiled
def least_budget(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    """Eq. 5 at time zero. All budgets drain at one rate, so that order holds at any time."""
    return 0.0, budget_left_s(request, request.estimate_s, 0.0)


@compiled
def least_initial_budget(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    """The same as printed, where the budget is never estimated again."""
    return 0.0, remaining_budget_s(request.budget_s, request.arrival_s, 0.0)
