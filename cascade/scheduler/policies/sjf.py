"""`sjf`: the shortest prompt runs first, and the longest is preempted first."""

from cascade.compiler import compiled
from cascade.records import Instance, PolicyState, Request
from cascade.scheduler.policies.fcfs import Policy


@compiled
def shortest_input(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    return 0.0, float(request.input_tokens)


POLICY = Policy(order=shortest_input, victim=shortest_input)
