"""Route hooks. A request goes to the instance with the lowest pair, and to the first of equals."""

from cascade.compiler import compiled
from cascade.profiles.step_times import TABLE_TOKENS
from cascade.records import Instance, PolicyState, Request

# Assumed, since a router cannot know an output's length: for how many steps a request shares its instance's batch.
SHARED_STEPS = 64


@compiled
def load_aware(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    """The paper's router, plus the time that the instance's requests add to each decode step, in prefill tokens."""
    prefill_token_s = state.by_tokens_s[TABLE_TOKENS] / TABLE_TOKENS + state.mixed.prefill_token_s
    step_s = instance.unfinished_requests * (prefill_token_s + state.decode_only.decode_sequence_s)
    step_s += instance.prompt_tokens * state.decode_only.decode_context_s
    without_a_slot = max(0, instance.unfinished_requests + 1 - state.max_batch_size)
    step_s += state.by_tokens_s[1] * without_a_slot / state.max_batch_size
    tokens, requests = prefix_aware(request, instance, state)
    return tokens + int(SHARED_STEPS * step_s / prefill_token_s), requests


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


ROUTERS = {
    "load-aware": load_aware,
    "prefix-aware": prefix_aware,
    "round-robin": round_robin,
    "least-loaded": least_loaded,
}
