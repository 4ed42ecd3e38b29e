"""A trace in a few small tables: its lengths, its groups, its rate over time, and its hit rate by cache size."""

from typing import NamedTuple

import numpy as np
import polars as pl

from cascade.compiler import compiled
from cascade.traces.prefix_tree import NO_RUN, Integers
from cascade.traces.trace import Trace

PERCENTILES = (50, 95, 99)

_NOBODY = -1
_SMALLEST_POWER = 10


class _Stack(NamedTuple):
    """A token belongs to the last request that used it. Each request so keeps a tail of its prompt."""

    parent: Integers  # by run
    start_tokens: Integers
    end_tokens: Integers
    last_user: Integers
    prompt_run: Integers  # by request
    input_tokens: Integers
    kept_tokens: Integers
    kept_sums: Integers  # a Fenwick tree over those, from the last request back


def length_percentiles(tokens: Integers, ranks: tuple[float, ...] = PERCENTILES) -> list[int]:
    return [int(length) for length in np.percentile(tokens, ranks, method="inverted_cdf")]


def busiest(index: Integers, names: tuple[str, ...], most: int) -> dict[str, int]:
    """The classes or tenants with the most requests: each one's name, and its number in the index."""
    counts = np.bincount(index)
    return {names[number]: int(number) for number in np.argsort(-counts, kind="stable")[:most] if counts[number]}


def rate_over_time(trace: Trace, spells: int) -> pl.DataFrame:
    """`start_s`, `end_s` and `qps`, in equal spells. Empty if no time passes."""
    edges_s = np.linspace(0, trace.duration_s, min(spells, len(trace)) + 1 if trace.duration_s else 1)
    firsts = np.searchsorted(trace.arrival_s, edges_s[:-1])
    qps = np.diff(firsts, append=len(trace)) / np.diff(edges_s)
    return pl.DataFrame({"start_s": edges_s[:-1], "end_s": edges_s[1:], "qps": qps})


def hit_rate_by_cache_size(trace: Trace, sizes_an_octave: int = 1) -> pl.DataFrame:
    """`cache_tokens` and `hit_rate`, up to a size that gives the ideal hit rate. Empty without hashes."""
    if trace.block_size is None:
        return pl.DataFrame(schema={"cache_tokens": pl.Int64, "hit_rate": pl.Float64})
    tree, total_tokens = trace.prefixes, int(trace.input_tokens.sum())
    powers = np.arange(_SMALLEST_POWER, max(_SMALLEST_POWER, total_tokens.bit_length()) + 1, 1 / sizes_an_octave)
    sizes, hits = np.rint(2.0**powers).astype(np.int64), np.zeros(len(powers), np.int64)
    columns = (
        *(tree.parent, tree.tokens_through(tree.parent), tree.end_tokens, np.full(len(tree.parent), _NOBODY)),
        *(tree.prompt_run, trace.input_tokens, np.zeros(len(trace)), np.zeros(len(trace) + 1)),
    )
    count_hits(_Stack(*(np.array(column, np.int64) for column in columns)), sizes, hits)
    enough = int(hits.argmax()) + 1
    return pl.DataFrame({"cache_tokens": sizes[:enough], "hit_rate": hits[:enough] / total_tokens})


@compiled
def count_hits(stack: _Stack, sizes: Integers, hits: Integers) -> None:
    for request in range(len(stack.prompt_run)):
        run = stack.prompt_run[request]
        while run != NO_RUN:
            user = stack.last_user[run]
            if user != _NOBODY:
                # Ahead of the run stand all later requests' tokens, and what its last user keeps of those before it.
                kept_from = stack.input_tokens[user] - stack.kept_tokens[user]
                ahead = _kept_after(stack, user) + stack.start_tokens[run] - kept_from
                for at in range(len(sizes)):
                    hits[at] += min(max(sizes[at] - ahead, 0), stack.end_tokens[run] - stack.start_tokens[run])
            run = stack.parent[run]
        _move_to_top(stack, request)


@compiled
def _move_to_top(stack: _Stack, request: int) -> None:
    run = stack.prompt_run[request]
    while run != NO_RUN:
        if stack.last_user[run] != _NOBODY:
            _keep(stack, stack.last_user[run], stack.start_tokens[run] - stack.end_tokens[run])
        stack.last_user[run] = request
        run = stack.parent[run]
    _keep(stack, request, stack.input_tokens[request])


@compiled
def _keep(stack: _Stack, request: int, more_tokens: int) -> None:
    stack.kept_tokens[request] += more_tokens
    position = len(stack.kept_tokens) - request
    while position < len(stack.kept_sums):
        stack.kept_sums[position] += more_tokens
        position += position & -position


@compiled
def _kept_after(stack: _Stack, request: int) -> int:
    tokens, position = 0, len(stack.kept_tokens) - request - 1
    while position > 0:
        tokens += stack.kept_sums[position]
        position -= position & -position
    return tokens
