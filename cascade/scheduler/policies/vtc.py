"""`vtc`, the Virtual Token Counter: the tenant that an instance has served least goes first."""

from cascade.compiler import compiled
from cascade.records import POLICY_MEMORY, Instance, PolicyState, Request
from cascade.scheduler.policies.fcfs import Policy

_OUTPUT_WEIGHT = 2  # against an input token, as in the paper
# Each instance has a page of the policy's memory: the counter that it served last, then its tenants' accounts.
# A tenant's outputs are _SETTLED plus the instance's position for each of _DECODES, so a step need not touch them.
_PROMPTS, _SETTLED, _DECODES = range(3)
_ACCOUNT = 3
_IS_DECODING = -1.0  # in a request's memory, which until then has its tenant's prompts before its own


@compiled
def least_served(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    """A request's key is its tenant's counter once the tenant's earlier prompts are served."""
    last_served, account = _page_at(instance, state), _account_at(request, instance, state)
    outputs = state.memory[account + _SETTLED] + state.memory[account + _DECODES] * _position(instance, state)
    charge = _OUTPUT_WEIGHT * outputs
    if request.is_admitted:
        state.memory[last_served] = max(state.memory[last_served], request.memory + charge)
        return 0.0, request.admitted_s
    if not request.memory:
        # The lift: a tenant that was away has saved nothing up.
        request.memory = max(state.memory[account + _PROMPTS], state.memory[last_served] - charge, 1.0)
        state.memory[account + _PROMPTS] = request.memory + request.input_tokens
        request.rank_can_grow = True
    return 1.0, request.memory + charge


@compiled
def count_output(request: Request, instance: Instance, state: PolicyState) -> None:
    """A prompt that left unserved is refunded, or a tenant whose clients often give up would starve."""
    account = _account_at(request, instance, state)
    if request.memory == _IS_DECODING and request.has_ended:
        state.memory[account + _DECODES] -= 1
        state.memory[account + _SETTLED] += _position(instance, state)
    elif request.memory > 0 and request.has_ended:  # its decode, if it had one, was on another pool
        state.memory[account + _SETTLED] += request.generated_tokens
        if not (request.is_admitted or request.preemptions):
            state.memory[account + _PROMPTS] -= request.input_tokens
    elif request.memory > 0 and request.generated_tokens:
        state.memory[account + _DECODES] += 1
        state.memory[account + _SETTLED] += request.generated_tokens - _position(instance, state)
        request.memory = _IS_DECODING


@compiled
def _position(instance: Instance, state: PolicyState) -> int:
    """The tokens of a decode that was in all its steps."""
    return int(instance.steps * state.accepted_tokens)


@compiled
def _page_size(state: PolicyState) -> int:
    return max(1 + _ACCOUNT, POLICY_MEMORY // state.instances)


@compiled
def _page_at(instance: Instance, state: PolicyState) -> int:
    return instance.index * _page_size(state) % POLICY_MEMORY


@compiled
def _account_at(request: Request, instance: Instance, state: PolicyState) -> int:
    return _page_at(instance, state) + 1 + _ACCOUNT * (request.tenant_index % ((_page_size(state) - 1) // _ACCOUNT))


POLICY = Policy(order=least_served, after_step=count_output)
