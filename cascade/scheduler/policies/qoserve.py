"""`qoserve`: QoServe's hybrid priority, its demotion, and chunks as large as the decodes' slack allows."""

from cascade.compiler import compiled
from cascade.estimator import actual_load_s, chunk_pairs, step_s
from cascade.records import Instance, PolicyState, Request
from cascade.scheduler.policies import edf_demote

LARGEST_CHUNK = 2048  # past this, a token costs hardly less
_USABLE_SLACK = 0.9  # the prefills that follow in the step may have longer contexts
# QoServe's α, as seconds of priority for each second of prefill that is left.
_LENGTH_WEIGHT = 4.0


@compiled
def hybrid_priority(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    """Between earliest deadline and shortest remaining prefill."""
    return 0.0, request.deadline_s + _LENGTH_WEIGHT * actual_load_s(request, instance, state, request.computed_tokens)


@compiled
def slack_driven_chunk(request: Request, instance: Instance, state: PolicyState) -> int:
    return within_tpot_slack(request, instance, state, instance.tpot_slack_s)


@compiled
def within_tpot_slack(request: Request, instance: Instance, state: PolicyState, slack_s: float) -> int:
    """The largest step of this request's prefill that fits in the slack, but never less than the scenario's chunk."""
    fits, too_large = state.chunk_size, LARGEST_CHUNK + 1
    while too_large - fits > 1:
        size = (fits + too_large) // 2
        tokens = size - instance.decodes * state.decode_tokens
        pairs = chunk_pairs(state, request.computed_tokens, tokens)
        if step_s(state, instance.decodes, instance.decode_context_tokens, tokens, pairs) <= _USABLE_SLACK * slack_s:
            fits = size
        else:
            too_large = size
    return fits


POLICY = edf_demote.POLICY.replace(order=hybrid_priority, chunk_size=slack_driven_chunk)
