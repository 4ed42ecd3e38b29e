"""`edf`: the earliest deadline runs first, and the latest is preempted first."""

from cascade.compiler import compiled
from cascade.records import Instance, PolicyState, Request
from cascade.scheduler.policies.fcfs import Policy


@compiled
def earliest_deadline(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    return 0.0, request.deadline_s


POLICY = Policy(order=earliest_deadline, victim=earliest_deadline)
