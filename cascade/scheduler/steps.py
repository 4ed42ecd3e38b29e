"""Hooks on the step itself, and the Tier-2 share of it."""

from cascade.compiler import compiled
from cascade.records import Instance, PolicyState, Request


@compiled
def fixed_chunk(request: Request, instance: Instance, state: PolicyState) -> int:
    return state.chunk_size


@compiled
def keep_no_account(request: Request, instance: Instance, state: PolicyState) -> None:
    """The after-step hook of a policy that has no state of its own."""


@compiled
def accrue_credit(credit_tokens: float, share: float, chunk_tokens: int) -> float:
    """Tier-2's credit after one more step in which it has a request. It gets a turn at a whole chunk's worth."""
    return credit_tokens if credit_tokens >= chunk_tokens else credit_tokens + share * chunk_tokens
