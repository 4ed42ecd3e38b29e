"""`qoserve`: QoServe's hybrid priority, its eager relegation, and chunks as large as the decodes' slack allows."""

from cascade.compiler import compiled
from cascade.estimator import actual_load_s
from cascade.records import TIER_1, TIER_2, Instance, PolicyState, Request
from cascade.scheduler.budget import actual_slack_s
from cascade.scheduler.chunks import largest_step_tokens
from cascade.scheduler.policies import edf_demote

# These are the authors' own. Their α is 8 ms for each token that is left, at 8,500 tokens a second.
_LEAST_CHUNK, _MOST_CHUNK = 128, 2552
_STEP_MARGIN = 1.2
_LENGTH_WEIGHT = 68.0


@compiled
def hybrid_priority(request: Request, instance: Instance, state: PolicyState) -> tuple[float, float]:
    """Between earliest deadline and shortest remaining prefill."""
    return 0.0, request.deadline_s + _LENGTH_WEIGHT * actual_load_s(request, instance, state, request.computed_tokens)


@compiled
def relegate_eagerly(request: Request, instance: Instance, state: PolicyState) -> int:
    """For good, and never once it has started."""
    if request.is_admitted or request.tier == TIER_2:
        return request.tier
    return TIER_2 if actual_slack_s(request, instance, state) < 0 else TIER_1


@compiled
def slack_driven_chunk(request: Request, instance: Instance, state: PolicyState) -> int:
    """A larger `chunk_size` raises the authors' limit, which they chose for an A100."""
    seconds, most = instance.deadline_slack_s / _STEP_MARGIN, max(_MOST_CHUNK, state.chunk_size)
    return largest_step_tokens(request, instance, state, seconds, _LEAST_CHUNK, most)


POLICY = edf_demote.POLICY.replace(order=hybrid_priority, tier=relegate_eagerly, chunk_size=slack_driven_chunk)
