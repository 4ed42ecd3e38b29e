"""Learning how long outputs are from the requests that have ended, as any server can."""

from cascade.compiler import compiled
from cascade.records import PolicyState, Request

_REMEMBERED_OUTPUTS = 500


@compiled
def learn_output(request: Request, state: PolicyState, mean: int) -> None:
    """`mean` is the place in the policy's memory of a running mean, whose count is in the next."""
    if request.has_ended and request.generated_tokens:
        state.memory[mean + 1] = min(state.memory[mean + 1] + 1, _REMEMBERED_OUTPUTS)
        state.memory[mean] += (request.generated_tokens - state.memory[mean]) / state.memory[mean + 1]
