"""Route hooks. A request goes to the instance with the lowest pair, and to the first of equals."""

from cascade.compiler import compiled
from cascade.records import Instance, PolicyState, Request


@compiled
def prefix_aware(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    """The paper's router: a token already in HBM is worth one token of prefill load."""
    tokens = instance.pending_tokens + request.input_tokens - instance.hbm_hit_tokens
    return float(tokens), float(instance.unfinished_requests)


@compiled
def round_robin(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    return float(instance.routed_requests), 0.0


@compiled
def least_loaded(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    return float(instance.unfinished_requests), 0.0


ROUTERS = {"prefix-aware": prefix_aware, "round-robin": round_robin, "least-loaded": least_loaded}
