"""Rules for the local_prefill hook: whether a decode instance prefills a request itself.

`instance` is the decode instance that would have the least to do for it, and `state` is the decode pool's. `remote_s`
is the predicted TTFT by way of the prefill pool, with its backlog and the hand-off.
"""

from cascade.compiler import compiled
from cascade.estimator import actual_load_s, backlog_s, prefill_room
from cascade.records import Instance, PolicyState, Request
from cascade.scheduler.budget import budget_left_s

# The defaults of Dynamo's conditional disaggregation.
_MOST_NEW_TOKENS, _MOST_NEW_SHARE = 2048, 0.7
# Time on a decode instance counts double, since its decodes spend it too.
_LOCAL_WEIGHT = 2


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
    """Cascade's: the budget covers a prefill here, and either not the prefill pool's way or only at twice the cost."""
    local_s = backlog_s(instance, state, instance.pending_tokens)
    local_s += state.guardband * actual_load_s(request, instance, state, instance.hbm_hit_tokens)
    if budget_left_s(request, local_s, instance.now_s) < 0 or not _decodes_can_bear(request, instance, state, local_s):
        return False
    return budget_left_s(request, remote_s, instance.now_s) < 0 or _LOCAL_WEIGHT * local_s < remote_s


@compiled
def _decodes_can_bear(request: Request, instance: Instance, state: PolicyState, local_s: float) -> bool:
    """It has room, and no decode misses its TPOT target. Each step of the prefill gives them tokens, and so slack."""
    new_tokens = request.input_tokens - instance.hbm_hit_tokens
    steps = (instance.pending_tokens + new_tokens) // prefill_room(state, state.chunk_size, instance.decodes)
    has_room = instance.unfinished_requests < state.max_batch_size and new_tokens <= instance.free_hbm_tokens
    return has_room and local_s <= instance.tpot_slack_s + steps * state.accepted_tokens * request.tpot_target_s


RULES = {"never": never, "threshold": by_threshold, "budget": by_budget}
