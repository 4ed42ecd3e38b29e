"""Conversations: which requests belong together, which follows which, and when a delayed turn arrives."""

import math

import numpy as np
from numpy.typing import NDArray

from cascade.traces.prefix_tree import NO_RUN, Integers, PrefixTree

Floats = NDArray[np.float64]

NO_TURN = -1

# Assumed. Open-loop arrivals wait for nothing, so a delay counts from when a turn would end at these speeds.
PREFILL_TOKENS_PER_S = 10_000
DECODE_TOKENS_PER_S = 40


def previous_turns(conversation: Integers, order: Integers) -> Integers:
    """For each request, the one before it in its conversation, when the requests are taken in this order."""
    grouped = order[np.argsort(conversation[order], kind="stable")]
    follows = conversation[grouped[1:]] == conversation[grouped[:-1]]
    previous = np.full(len(conversation), NO_TURN)
    previous[grouped[1:][follows]] = grouped[:-1][follows]
    return previous


def next_turns(previous: Integers, order: Integers) -> Integers:
    """Of several that follow one turn, the first in this order."""
    follow_ups = order[previous[order] != NO_TURN]
    followed, first = np.unique(previous[follow_ups], return_index=True)
    following = np.full(len(previous), NO_TURN)
    following[followed] = follow_ups[first]
    return following


def roots(parent: Integers) -> Integers:
    """Where each chain of parents ends. A chain that runs in a circle ends somewhere on it."""
    root = np.where(parent < 0, np.arange(len(parent)), parent)
    for _ in range(len(parent).bit_length()):
        root = root[root]
    return root


def assumed_latency_s(input_tokens: Integers, output_tokens: Integers) -> Floats:
    return input_tokens / PREFILL_TOKENS_PER_S + output_tokens / DECODE_TOKENS_PER_S


def with_delayed_turns(arrival_s: Floats, gaps_s: Floats, conversation: Integers) -> Floats:
    """Fill in each arrival that is NaN. A conversation's turns must be in order, and its first must have one."""
    order = np.argsort(conversation, kind="stable")
    is_given = ~np.isnan(arrival_s[order])
    last_given = np.maximum.accumulate(np.where(is_given, np.arange(len(order)), 0))
    waited_s = np.cumsum(np.where(is_given, 0, gaps_s[order]))
    filled_s = np.empty(len(order))
    filled_s[order] = arrival_s[order][last_given] + (waited_s - waited_s[last_given])
    return filled_s


def conversations_by_prefix(tree: PrefixTree) -> Integers:
    """For a trace that names none: requests belong together if they share a prefix that few others have.

    A prefix of more than √n requests counts as a system prompt, which a sample keeps in use anyway.
    """
    count = len(tree.prompt_run)
    is_rare = np.append(tree.visits(tree.prompt_run) <= max(2, math.isqrt(count)), False)  # the spare is NO_RUN's
    topmost = np.append(roots(np.where(is_rare[tree.parent], tree.parent, NO_RUN)), NO_RUN)
    return np.where(is_rare[tree.prompt_run], count + topmost[tree.prompt_run], np.arange(count))


def draw_conversations(conversation: Integers, count: int, rng: np.random.Generator) -> Integers:
    """This many requests, in their own order: whole conversations at random, and the first turns of one more."""
    distinct, number = np.unique(conversation, return_inverse=True)
    return np.sort(np.argsort(rng.permutation(len(distinct))[number], kind="stable")[:count])
