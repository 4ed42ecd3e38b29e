"""Prefixes for requests that have no hashes, but of which it is known how many tokens each one reused."""

import bisect
from collections import defaultdict, deque

import numpy as np

from cascade.traces import limits
from cascade.traces.prefix_tree import NO_RUN, Integers, PrefixTree
from cascade.traces.sessions import NO_TURN

# Providers count cached tokens in steps of up to 128, so a request that continues another falls this far short of it.
_SLACK_TOKENS = 256
_BIN_TOKENS = 16
_LOOK_BACK = 32  # requests, in a session or in a bin
_NO_FIT = 2 * limits.MAX_TOKENS


class _ByLength:
    """Recent requests, by a length of theirs."""

    def __init__(self, lengths: list[int]) -> None:
        self._lengths = lengths
        self._bins: dict[int, deque[int]] = {}
        self._numbers: list[int] = []  # of the bins, in order

    def add(self, request: int) -> None:
        number = self._lengths[request] // _BIN_TOKENS
        if number not in self._bins:
            self._bins[number] = deque(maxlen=_LOOK_BACK)
            bisect.insort(self._numbers, number)
        self._bins[number].append(request)

    def best_fit(self, tokens: int) -> tuple[int, int]:
        """The shortest with so many tokens, or the latest of equals; after the tokens by which it is longer."""
        lengths = self._lengths
        for at in range(bisect.bisect_left(self._numbers, tokens // _BIN_TOKENS), len(self._numbers)):
            if fits := [each for each in reversed(self._bins[self._numbers[at]]) if lengths[each] >= tokens]:
                best = min(fits, key=lengths.__getitem__)
                return lengths[best] - tokens, best
        return _NO_FIT, NO_TURN

    def remove(self, request: int) -> None:
        number = self._lengths[request] // _BIN_TOKENS
        self._bins[number].remove(request)
        if not self._bins[number]:
            del self._bins[number], self._numbers[bisect.bisect_left(self._numbers, number)]


def likely_sources(cached: Integers, thread: Integers, input_tokens: Integers, output_tokens: Integers) -> Integers:
    """For requests in the order of arrival: the earlier one whose prompt, or prompt and reply, each one starts with.

    That is a turn of its own session if one is long enough. Else it is the request that its count fits best.
    """
    prompts, wholes = input_tokens.tolist(), (input_tokens + output_tokens).tolist()
    by_prompt, by_whole, longest = _ByLength(prompts), _ByLength(wholes), NO_TURN
    turns: dict[int, list[int]] = defaultdict(list)

    def in_session(recent: list[int], tokens: int) -> int:
        enough = [each for each in reversed(recent) if wholes[each] >= tokens]
        continued = (each for each in enough if prompts[each] - _SLACK_TOKENS < tokens)
        return next(continued, enough[0] if enough else NO_TURN)

    def anywhere(tokens: int) -> int:
        (prompt_spare, prompt), (whole_spare, whole) = by_prompt.best_fit(tokens), by_whole.best_fit(tokens)
        if min(prompt_spare, whole_spare) >= _SLACK_TOKENS:
            return next((each for each in (prompt, whole) if each != NO_TURN), longest)
        index, continued = (by_prompt, prompt) if prompt_spare <= whole_spare else (by_whole, whole)
        index.remove(continued)  # so that no two conversations merge in it
        return continued

    sources = []
    for request, (tokens, own) in enumerate(zip(cached.tolist(), thread.tolist(), strict=True)):
        source = in_session(turns[own][-_LOOK_BACK:], tokens) if tokens else NO_TURN
        sources.append(anywhere(tokens) if tokens and source == NO_TURN else source)
        turns[own].append(request)
        by_prompt.add(request)
        by_whole.add(request)
        if longest == NO_TURN or wholes[request] > wholes[longest]:
            longest = request
    return np.array(sources, np.int64)


def grown(
    base: PrefixTree, source: Integers, shared: Integers, known_tokens: Integers, output_tokens: Integers
) -> PrefixTree:
    """The tree in which each request starts with `shared` tokens of its source, as far as the source has them.

    Sources come before their users. A request without one goes on from its place in `base`. `known_tokens` is the
    length of each prompt, or 0 for a request that stays as it is in `base`.
    """
    most = known_tokens[source] + output_tokens[source] - 1  # the last token gets no KV
    shared = np.where(source == NO_TURN, 0, np.minimum(np.minimum(shared, most), known_tokens))
    requests, borrows, span = np.arange(len(source)), shared > 0, 4 * limits.MAX_TOKENS
    own_from = np.where(borrows, shared, base.tokens_through(base.prompt_run))
    owner = _owners(np.where(borrows, source, NO_TURN), shared)
    # A run ends wherever some request leaves its owner's tokens, and at the end of every prompt.
    borrowed, ends = owner * span + np.maximum(shared, own_from[owner]), requests * span + known_tokens
    is_in_base = borrows & (shared <= own_from[owner])
    keys = np.unique(np.concatenate([borrowed[borrows & ~is_in_base], ends[known_tokens > own_from]]))
    first, run_owner = len(base.parent), keys // span
    start_run = np.where(borrows, first + np.searchsorted(keys, borrowed), base.prompt_run)
    start_run = np.where(is_in_base, base.prompt_run[owner], start_run)
    is_first = np.diff(run_owner, prepend=NO_TURN) != 0
    parent = np.where(is_first, start_run[run_owner], first + np.arange(len(keys)) - 1)
    prompt_run = np.where(known_tokens > own_from, first + np.searchsorted(keys, ends), start_run)
    answer_run = np.where(known_tokens > 0, NO_RUN, base.answer_run)
    in_reply = np.flatnonzero(keys % span > known_tokens[run_owner])
    np.maximum.at(answer_run, run_owner[in_reply], first + in_reply)
    return PrefixTree(np.append(base.parent, parent), np.append(base.end_tokens, keys % span), prompt_run, answer_run)


def _owners(source: Integers, shared: Integers) -> Integers:
    """The request that first had the last token which each one shares."""
    owners, tokens = source.tolist(), shared.tolist()
    for request, owner in enumerate(owners):
        while owner != NO_TURN and tokens[owner] >= tokens[request]:
            owner = owners[owner]
        owners[request] = owner
    return np.array(owners, np.int64)
