"""Rules for the local_prefill hook: whether a decode instance prefills a request itself.

`instance` is the decode instance that would have the least to do for it, and `state` is the decode pool's. `remote_s`
is the predicted TTFT by way of the prefill pool, with its backlog and the hand-off.
"""

from cascade.compiler import compiled
from cascade.estimator import backlog_s, estimate_s
from cascade.records import Instance, PolicyState, Request
from cascade.scheduler.budget import budget_left_s

# The defaults of Dynamo's conditional disaggregation.
_MOST_NEW_TOKENS, _MOST_NEW_SHARE = 2048, 0.7


@compiled
def never(request: Request, instance: Instance, state: PolicyState, remote_s: float) -> bool:
    return False


@compiled
def by_threshold(request: Request, instance: Instance, state: PolicyState, remote_s: float) -> bool:
    """Dynamo's: what the decode instance has not cached is short, and not most of the prompt."""
    new_tokens = request.input_tokens - instance.hbm_hit_tokens
    return new_tokens < _MOST_NEW_TOKENS and new_tokens < _MOST_NEW_SHARE * request.input_tokens


@compiled
def by_budget(request: Request, instance: Instance, state: PolicyState, remote_s: float) -> bool:
    """Cascade's: the prefill pool would overspend the budget, this instance would not, and its decodes can bear it."""
    now_s, new_tokens = instance.now_s, request.input_tokens - instance.hbm_hit_tokens
    if budget_left_s(request, remote_s, now_s) >= 0:
        return False
    local_s = backlog_s(instance, state, instance.pending_tokens)
    local_s += estimate_s(request, instance, state, instance.hbm_hit_tokens)
    # Each step of the prefill also gives the decodes their next tokens, and so adds to their slack.
    chunk = max(1, state.chunk_size - instance.decodes * state.decode_tokens)
    earned_s = (instance.pending_tokens + new_tokens) // chunk * state.accepted_tokens * request.tpot_target_s
    has_room = instance.unfinished_requests < state.max_batch_size and new_tokens <= instance.free_hbm_tokens
    return has_room and budget_left_s(request, local_s, now_s) >= 0 and local_s <= instance.tpot_slack_s + earned_s


RULES = {"never": never, "threshold": by_threshold, "budget": by_budget}
