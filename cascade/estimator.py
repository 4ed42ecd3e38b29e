"""Step times, and the TTFT estimator built on them (section IV-B of the paper)."""

import itertools
from typing import cast

import numpy as np

from cascade.compiler import Table, compiled, inlined, new_table
from cascade.profiles.step_times import TABLE_TOKENS, AttentionTerms, StepTimes
from cascade.records import Floats, Instance, PolicyState, Request
from cascade.traces.prefix_tree import Integers

# The prompt, and each decode's context, for which the default guardband is worked out.
REFERENCE_TOKENS = 4096


def new_policy_state(
    step_times: StepTimes,
    *,
    chunk_size: int,
    max_batch_size: int,
    block_size: int,
    hbm_tokens: int,
    accepted_tokens: float = 1.0,
    only_prefills: bool = False,
) -> PolicyState:
    """A state with the default guardband and no Tier-2 share."""
    table = new_table(
        PolicyState,
        1,
        chunk_size=chunk_size,
        max_batch_size=max_batch_size,
        block_size=block_size,
        hbm_tokens=hbm_tokens,
        decode_only=tuple(step_times.decode_only),
        mixed=tuple(step_times.mixed),
        window=tuple(step_times.window),
        reread_pairs=step_times.reread_pairs,
        launch_floor_s=step_times.launch_floor_s,
        graph_tokens=step_times.graph_tokens,
        ranks=step_times.ranks,
        only_prefills=only_prefills,
        decode_tokens=step_times.decode_tokens,
        accepted_tokens=accepted_tokens,
        drafting_s=step_times.drafting_s,
        experts_s=step_times.experts_s,
        by_tokens_s=step_times.by_tokens_s,
    )
    state = cast(PolicyState, table[0])
    state.guardband = default_guardband(state)
    return state


def believing(state: PolicyState, factor: float) -> PolicyState:
    """The state of a policy that takes every step to last `factor` times as long as it does."""
    if factor == 1:
        return state
    table = np.array([state])
    for name in ("by_tokens_s", "experts_s", "drafting_s", "launch_floor_s"):
        table[name] *= factor
    for term in ("prefill_pair_s", "decode_context_s"):
        table["window"][term] *= factor
    for kind, term in itertools.product(("decode_only", "mixed"), AttentionTerms._fields):
        table[kind][term] *= factor
    return cast(PolicyState, table[0])


@compiled
def _by_tokens_s(table_s: Floats, tokens: int) -> float:
    if tokens <= TABLE_TOKENS:
        return float(table_s[tokens])
    return float(table_s[TABLE_TOKENS]) * tokens / TABLE_TOKENS


@compiled
def attention_pairs(context_tokens: int, new_tokens: int) -> float:
    """How many pairs of tokens attention visits, for new tokens that follow a context."""
    return new_tokens * (context_tokens + new_tokens / 2)


@compiled
def chunk_pairs(state: PolicyState, context_tokens: int, new_tokens: int) -> float:
    """The `pairs` of one request's chunk: those that attention visits, and with MLA the cost of its context."""
    return attention_pairs(context_tokens, new_tokens) + state.reread_pairs * context_tokens


@compiled
def step_s(state: PolicyState, decodes: int, decode_context: int, prefill_tokens: int, pairs: float) -> float:
    """The time of one pass over a batch. Any other attention ranks are taken to have these decodes, and no prefill."""
    tokens, own_s = decodes * state.decode_tokens, rank_s(state, decodes, decode_context, prefill_tokens, pairs)
    return together_s(state, own_s, tokens + prefill_tokens, tokens * state.ranks + prefill_tokens)


@compiled
def rank_s(state: PolicyState, decodes: int, decode_context: int, prefill_tokens: int, pairs: float) -> float:
    """What an attention rank does by itself. Windows count as if all contexts were equal, which errs long."""
    attention, window = state.mixed if prefill_tokens else state.decode_only, state.window
    seconds = (
        _by_tokens_s(state.by_tokens_s, decodes * state.decode_tokens + prefill_tokens)
        + attention.base_s
        + attention.decode_sequence_s * decodes
        + attention.decode_context_s * decode_context
        + attention.prefill_token_s * prefill_tokens
        + attention.prefill_pair_s * pairs
    )
    if state.decode_tokens > 1:
        seconds += state.drafting_s[decodes]
    if window.tokens:
        seconds += window.decode_context_s * min(decode_context, decodes * window.tokens)
        seconds += window.prefill_pair_s * min(pairs, prefill_tokens * window.tokens)
    return seconds


@compiled
def together_s(state: PolicyState, slowest_rank_s: float, most_tokens: int, all_tokens: int) -> float:
    """Ranks meet at every layer of experts. Without a CUDA graph, the GPUs also wait for the host's launches."""
    seconds = slowest_rank_s + _by_tokens_s(state.experts_s, all_tokens) if state.ranks > 1 else slowest_rank_s
    return max(seconds, state.launch_floor_s) if most_tokens > state.graph_tokens else seconds


@compiled
def prefill_room(state: PolicyState, chunk_size: int, decodes: int) -> int:
    """The tokens that these decodes, with any drafts, leave of a step."""
    return max(1, chunk_size - decodes * state.decode_tokens)


@compiled
def prefill_s(state: PolicyState, tokens: int, reused_tokens: int, decodes: int, decode_context: int) -> float:
    """The time to prefill the rest of a prompt, given every step's whole chunk beside these decodes."""
    return chunked_s(state, state.chunk_size, tokens, reused_tokens, decodes, decode_context)


@compiled
def chunked_s(
    state: PolicyState, chunk_size: int, tokens: int, reused_tokens: int, decodes: int, decode_context: int
) -> float:
    """The same, in steps of any size."""
    new_tokens = tokens - reused_tokens
    chunk = prefill_room(state, chunk_size, decodes)
    if state.window.tokens or state.reread_pairs or state.launch_floor_s:
        return _by_mean_chunk_s(state, chunk, tokens, reused_tokens, decodes, decode_context)
    whole_chunks, last_chunk = divmod(new_tokens, chunk)
    seconds = whole_chunks * step_s(state, decodes, decode_context, chunk, 0.0)
    if last_chunk:
        seconds += step_s(state, decodes, decode_context, last_chunk, 0.0)
    # The chunks' pairs add up to those of one pass, however the prompt is cut.
    return seconds + state.mixed.prefill_pair_s * attention_pairs(reused_tokens, new_tokens)


@inlined
def _by_mean_chunk_s(
    state: PolicyState, chunk: int, tokens: int, reused_tokens: int, decodes: int, decode_context: int
) -> float:
    """Where a step's time is not linear in its pairs: the whole chunks count as so many of their middle one."""
    whole_chunks, last_chunk = divmod(tokens - reused_tokens, chunk)
    pairs = chunk_pairs(state, reused_tokens + (whole_chunks - 1) * chunk // 2, chunk)
    seconds = whole_chunks * step_s(state, decodes, decode_context, chunk, pairs)
    if last_chunk:
        pairs = chunk_pairs(state, tokens - last_chunk, last_chunk)
        seconds += step_s(state, decodes, decode_context, last_chunk, pairs)
    return seconds


@compiled
def backlog_s(instance: Instance, state: PolicyState, tokens: int) -> float:
    """The time to prefill so many tokens of queued prompts. It leaves out attention's pairs, since they are many."""
    decodes, context = instance.decodes, instance.decode_context_tokens
    chunk = prefill_room(state, state.chunk_size, decodes)
    steps, rest = divmod(tokens, chunk)
    seconds = steps * step_s(state, decodes, context, chunk, 0.0)
    return seconds + (step_s(state, decodes, context, rest, 0.0) if rest else 0.0)


@compiled
def _most_decodes(state: PolicyState) -> int:
    """That a prefill is expected to run beside. Drafts could fill a whole step, so they count up to half of one."""
    if state.only_prefills:
        return 0
    most = state.max_batch_size - 1
    return min(most, state.chunk_size // (2 * state.decode_tokens)) if state.decode_tokens > 1 else most


@compiled
def zero_load_recompute_s(request: Request, state: PolicyState) -> float:
    """Regime 1: an empty instance, and no reuse."""
    return prefill_s(state, request.prefill_tokens, 0, 0, 0)


@compiled
def actual_load_recompute_s(request: Request, instance: Instance, state: PolicyState) -> float:
    """Regime 2: beside the instance's present decodes, and no reuse."""
    return actual_load_s(request, instance, state, 0)


@compiled
def actual_load_s(request: Request, instance: Instance, state: PolicyState, reused_tokens: int) -> float:
    """Regime 3: beside the instance's present decodes, with a prefix reused."""
    return prefill_s(state, request.prefill_tokens, reused_tokens, instance.decodes, instance.decode_context_tokens)


@compiled
def max_load_s(request: Request, instance: Instance, state: PolicyState, reused_tokens: int) -> float:
    """Regime 4: beside a full batch of decodes like the present ones, as far as HBM can hold them."""
    decodes = max(_most_decodes(state), min(instance.decodes, state.max_batch_size - 1))
    most = max(state.hbm_tokens, instance.decode_context_tokens)  # shared prefixes let contexts exceed HBM
    context = min(instance.decode_context_tokens * decodes // max(1, instance.decodes), most)
    return prefill_s(state, request.prefill_tokens, reused_tokens, decodes, context)


@compiled
def guarded_s(actual_s: float, max_s: float, guardband: float) -> float:
    """The effective latency L (Eq. 3)."""
    return (actual_s + max_s) / 2 * guardband


@compiled
def estimate_s(request: Request, instance: Instance, state: PolicyState, reused_tokens: int) -> float:
    """Eq. 3 for the tokens that are not reused. Queueing and transfers are spent from the budget instead."""
    actual_s = actual_load_s(request, instance, state, reused_tokens)
    return guarded_s(actual_s, max_load_s(request, instance, state, reused_tokens), state.guardband)


@compiled
def fill_alone_s(state: PolicyState, tokens: Integers, reused_tokens: Integers, seconds: Floats) -> None:
    """Each prompt's prefill time on an empty instance."""
    for index in range(len(tokens)):
        seconds[index] = prefill_s(state, tokens[index], reused_tokens[index], 0, 0)


@compiled
def fill_estimates_s(state: PolicyState, requests: Table[Request], instances: Table[Instance], seconds: Floats) -> None:
    """A row for each request, on the instance of the same index: the four regimes, then Eq. 3."""
    for index in range(len(requests)):
        request, instance = requests[index], instances[index]
        seconds[index, 0] = zero_load_recompute_s(request, state)
        seconds[index, 1] = actual_load_recompute_s(request, instance, state)
        seconds[index, 2] = actual_load_s(request, instance, state, request.computed_tokens)
        seconds[index, 3] = max_load_s(request, instance, state, request.computed_tokens)
        seconds[index, 4] = estimate_s(request, instance, state, request.computed_tokens)


@compiled
def default_guardband(state: PolicyState) -> float:
    """The least γ with which an estimate made beside half a batch still holds once the batch is full.

    A prefill pool has no decodes. There it is what the other attention ranks add, once they too have a chunk.
    """
    if state.only_prefills:
        chunk = min(state.chunk_size, REFERENCE_TOKENS)
        own_s = rank_s(state, 0, 0, chunk, attention_pairs(0, chunk))
        return together_s(state, own_s, chunk, chunk * state.ranks) / together_s(state, own_s, chunk, chunk)

    def beside(decodes: int) -> float:
        return prefill_s(state, REFERENCE_TOKENS, 0, decodes, min(decodes * REFERENCE_TOKENS, state.hbm_tokens))

    half_s, full_s = beside((_most_decodes(state) + 1) // 2), beside(_most_decodes(state))
    return max(1.0, full_s / guarded_s(half_s, full_s, 1.0))
