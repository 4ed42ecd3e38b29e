"""Which requests share which prefixes, as a tree of unbranched runs of tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

NO_RUN = -1
ID_BYTES = 8

_UNUSED = 2**62
_COMPARED_AT_ONCE = 128  # sequences, so that they stay in the processor's cache


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """A run stands for the tokens from its parent's end to its own, under one particular prefix.

    Every request's known tokens end exactly at the end of a run.
    """

    parent: Integers  # by run; NO_RUN at a root
    end_tokens: Integers  # by run
    prompt_run: Integers  # by request: the end of its prompt's whole, hashed blocks
    answer_run: Integers  # by request: the end of its output, where a later turn repeats that

    @classmethod
    def fold(cls, prompts: Sequence[bytes], answers: Sequence[bytes], block_size: int) -> Self:
        """Fold each request's packed block ids into runs. Equal ids match only under equal prefixes."""
        parent: list[int] = []
        depth: list[int] = []
        branch, reach = [NO_RUN], [0]  # the runs from the root to the previous sequence's end, and their depths

        # In sorted order, a sequence shares the most with the one just before it.
        sequences = [*prompts, *answers]
        order = sorted(compress(range(len(sequences)), sequences), key=sequences.__getitem__)
        ordered, last_runs = [sequences[at] for at in order], []
        for length, shared in _lengths_and_shared(ordered):
            while reach[-1] > shared:
                left_behind, _ = branch.pop(), reach.pop()
            if shared > reach[-1]:
                parent[left_behind] = len(parent)
            for blocks in (shared, length):
                if blocks > reach[-1]:
                    parent.append(branch[-1])
                    branch.append(len(depth))
                    depth.append(blocks)
                    reach.append(blocks)
            last_runs.append(branch[-1])

        runs = np.full(len(sequences), NO_RUN)
        runs[order] = last_runs
        end_tokens = np.array(depth, np.int64) * block_size
        return cls(np.array(parent, np.int64), end_tokens, runs[: len(prompts)], runs[len(prompts) :])

    @classmethod
    def without_runs(cls, requests: int) -> Self:
        """For requests that share nothing. It takes no memory, however many they are."""
        nowhere = np.broadcast_to(np.int64(NO_RUN), requests)
        return cls(np.empty(0, np.int64), np.empty(0, np.int64), nowhere, nowhere)

    @classmethod
    def side_by_side(cls, trees: Sequence[Self]) -> Self:
        """One tree for all the trees' requests, in which no two of them share a run."""
        offsets = np.cumsum([0, *(len(tree.parent) for tree in trees[:-1])])

        def joined(field: str) -> Integers:
            parts = zip((getattr(tree, field) for tree in trees), offsets, strict=True)
            return np.concatenate([np.where(runs == NO_RUN, NO_RUN, runs + offset) for runs, offset in parts])

        end_tokens = np.concatenate([tree.end_tokens for tree in trees])
        return cls(joined("parent"), end_tokens, joined("prompt_run"), joined("answer_run"))

    def select(self, requests: Integers) -> Self:
        if not len(self.parent):
            return self.without_runs(len(requests))
        return replace(self, prompt_run=self.prompt_run[requests], answer_run=self.answer_run[requests])

    def redrawn(self, group: Integers, requests: Integers, draw: Integers) -> Self:
        """These requests, which may repeat. Each `draw` has its own copy of the runs that only one `group` uses."""
        runs = len(self.parent)
        if not runs:
            return self.without_runs(len(requests))
        is_own = self._least_of_users(group) == -self._least_of_users(-group)
        is_own, parent = np.append(is_own, False), np.append(self.parent, NO_RUN)  # the spare last entry is NO_RUN's

        def named(original: Integers, by: Integers) -> Integers:
            return np.where(is_own[original], (1 + by) * runs + original, original)

        ends = [named(last_runs[requests], draw) for last_runs in (self.prompt_run, self.answer_run)]
        levels = [np.concatenate(ends)]
        while len(copies := np.unique(levels[-1][levels[-1] >= runs])):
            levels.append(named(parent[copies % runs], copies // runs - 1))
        names = np.unique(np.concatenate([np.arange(runs), *levels]).clip(0))

        def numbered(some: Integers) -> Integers:
            return np.where(some == NO_RUN, NO_RUN, np.searchsorted(names, some))

        parents = numbered(named(parent[names % runs], names // runs - 1))
        return type(self)(parents, self.end_tokens[names % runs], *map(numbered, ends))

    def reusable_tokens(self) -> Integers:
        """By request: how much of its prompt an earlier prompt or reply had."""
        requests = np.arange(len(self.prompt_run))
        first = self._least_of_users(requests)
        is_first_in_a_prompt = first == self._least_of_users(requests, of_answers=False)
        lengths = (self.end_tokens - self.tokens_through(self.parent)) * is_first_in_a_prompt
        fresh = np.bincount(first.clip(max=len(requests)), lengths, len(requests) + 1)[:-1]
        return self.tokens_through(self.prompt_run) - fresh.astype(np.int64)

    def in_order_of_use(self) -> Self:
        """Only the runs in use, renumbered so that those that requests of one moment use lie close in memory."""
        if not len(self.parent):
            return self
        requests = len(self.prompt_run)
        first_user = self._least_of_users(np.arange(requests))
        order = np.argsort(first_user, kind="stable")[: np.count_nonzero(first_user < requests)]
        number = np.full(len(self.parent) + 1, NO_RUN)
        number[order] = np.arange(len(order))
        renumbered = {name: number[getattr(self, name)] for name in ("prompt_run", "answer_run")}
        return replace(self, parent=number[self.parent[order]], end_tokens=self.end_tokens[order], **renumbered)

    def tokens_through(self, runs: Integers) -> Integers:
        """The length of the prefix that ends with each run; 0 for NO_RUN."""
        return np.append(self.end_tokens, 0)[runs]

    def visits(self, last_runs: Integers) -> Integers:
        """For each run, how many of the paths that end in `last_runs` pass through it."""
        return self._over_subtrees(np.add, np.bincount(last_runs[last_runs != NO_RUN], minlength=len(self.parent)))

    def repeated_tokens(self, *, of_answers: bool = False) -> int:
        """Prompt tokens, in whole blocks, that an earlier prompt had; or with `of_answers`, an earlier reply."""
        last_runs = (
            np.where(self.answer_run == NO_RUN, self.prompt_run, self.answer_run) if of_answers else self.prompt_run
        )
        repeats = np.maximum(self.visits(last_runs) - 1, 0)
        return int(repeats @ (self.end_tokens - self.tokens_through(self.parent)))

    def _least_of_users(self, by_request: Integers, *, of_answers: bool = True) -> Integers:
        """For each run, the least value of the requests that use it."""
        least = np.full(len(self.parent) + 1, _UNUSED)  # the spare last entry is NO_RUN's
        for last_runs in (self.prompt_run, self.answer_run)[: 1 + of_answers]:
            np.minimum.at(least, last_runs, by_request)
        return self._over_subtrees(np.minimum, least[:-1])

    def _over_subtrees(self, combine: np.ufunc, values: Integers) -> Integers:
        """Each run's value, combined with those of all the runs below it. Every round reaches twice as far."""
        ancestor = np.append(self.parent, NO_RUN)
        while len(below := np.flatnonzero(ancestor != NO_RUN)):
            combine.at(values, ancestor[below], values[below])
            ancestor = ancestor[ancestor]
        return values


def _lengths_and_shared(sequences: list[bytes]) -> Iterator[tuple[int, int]]:
    """Each one's blocks, and how many of its first it has in common with the one before it."""
    yield from ((len(first) // ID_BYTES, 0) for first in sequences[:1])
    for first in range(0, len(sequences) - 1, _COMPARED_AT_ONCE):
        some = sequences[first : first + _COMPARED_AT_ONCE + 1]
        lengths = np.fromiter(map(len, some), np.int64)
        sizes = np.minimum(lengths[:-1], lengths[1:])
        cuts = sizes.tolist()
        earlier, later = (
            np.frombuffer(b"".join([each[:cut] for each, cut in zip(side, cuts, strict=True)]), np.uint64)
            for side in (some[:-1], some[1:])
        )
        blocks = sizes // ID_BYTES
        starts = np.cumsum(blocks) - blocks
        differences = np.append(np.flatnonzero(earlier != later), len(earlier))
        shared = np.minimum(differences[np.searchsorted(differences, starts)] - starts, blocks)
        yield from zip((lengths[1:] // ID_BYTES).tolist(), shared.tolist(), strict=True)
