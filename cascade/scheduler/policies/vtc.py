"""`vtc`, the Virtual Token Counter: the tenant that an instance has served least goes first."""

from cascade.compiler import compiled
from cascade.records import POLICY_MEMORY, Instance, PolicyState, Request
from cascade.scheduler.policies.fcfs import Policy

_OUTPUT_WEIGHT = 2  # against an input token, as in the paper
# Each instance has a page of the policy's memory: the key that it served last, then its tenants' counters.
_PAGE = 1024


@compiled
def least_served(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    """A request's key is what its tenant's counter will read when its turn comes, so no queue is ever sorted again."""
    last_served, counter = _last_served_at(instance), _counter_at(request, instance)
    if request.is_admitted:
        state.memory[last_served] = max(state.memory[last_served], request.memory)
        return 0.0, request.admitted_s
    if not request.memory:
        # The lift: a tenant that was away has saved nothing up.
        request.memory = max(state.memory[counter], state.memory[last_served], 1.0)
        state.memory[counter] = request.memory + request.input_tokens
    return 1.0, request.memory


@compiled
def count_output(request: Request, instance: Instance, state: PolicyState) -> None:
    """A prompt that left unserved is refunded, or a tenant whose clients often give up would starve."""
    if request.has_ended and request.memory:
        was_served = request.is_admitted or request.preemptions > 0
        tokens = _OUTPUT_WEIGHT * request.generated_tokens if was_served else -request.input_tokens
        state.memory[_counter_at(request, instance)] += tokens


@compiled
def _last_served_at(instance: Instance) -> int:
    return instance.index * _PAGE % POLICY_MEMORY


@compiled
def _counter_at(request: Request, instance: Instance) -> int:
    return _last_served_at(instance) + 1 + request.tenant_index % (_PAGE - 1)


POLICY = Policy(order=least_served, after_step=count_output)
