"""`edf-demote`: earliest deadline first, with Cascade's demotion of requests that can no longer make it."""

from cascade.compiler import compiled
from cascade.records import Instance, PolicyState, Request
from cascade.scheduler.policies.cascade import by_slack
from cascade.scheduler.policies.edf import earliest_deadline
from cascade.scheduler.policies.fcfs import Policy


@compiled
def tier2_then_latest_deadline(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    return float(request.tier), request.deadline_s


POLICY = Policy(order=earliest_deadline, tier=by_slack, victim=tier2_then_latest_deadline)
