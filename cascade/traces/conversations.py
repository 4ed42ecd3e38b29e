"""How a stand-in's requests come to share prefixes: conversations and system prompts."""

import bisect
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cascade.traces.prefix_tree import NO_RUN, Integers, PrefixTree

BLOCK_SIZE = 16

# Assumed: no published statistic fixes these.
_MEDIAN_MESSAGE_TOKENS = 40
_SYSTEM_PROMPTS_A_BAND = 50
_BANDS_AN_OCTAVE = 2


@dataclass(frozen=True)
class Conversations:
    FIRST_TURN: ClassVar[int] = -1

    previous: Integers  # by request: the turn that it follows

    def rounds(self) -> list[Integers]:
        """All the first turns, then all the second turns, and so on."""
        follow_ups = np.flatnonzero(self.previous != self.FIRST_TURN)
        following = np.full(len(self.previous), self.FIRST_TURN)
        following[self.previous[follow_ups]] = follow_ups
        rounds = []
        turns = np.flatnonzero(self.previous == self.FIRST_TURN)
        while len(turns):
            rounds.append(turns)
            turns = following[turns][following[turns] != self.FIRST_TURN]
        return rounds


def string_together(
    input_tokens: Integers, output_tokens: Integers, follow_ups: int, rng: np.random.Generator
) -> Conversations:
    """Chain existing requests into conversations, which leaves their lengths exactly as drawn.

    A turn is followed by the shortest free request that can hold its prompt, its output and a new message.
    """
    count = len(input_tokens)
    previous = np.full(count, Conversations.FIRST_TURN)
    message_tokens = np.ceil(rng.lognormal(np.log(_MEDIAN_MESSAGE_TOKENS), 1.0, count)).astype(np.int64)
    needed_tokens = (input_tokens + output_tokens + message_tokens).tolist()
    by_length = np.argsort(input_tokens, kind="stable")
    free, free_tokens = by_length.tolist(), input_tokens[by_length].tolist()
    for turn in rng.permutation(count).tolist():
        if count - len(free) == follow_ups:
            break
        position = bisect.bisect_left(free_tokens, needed_tokens[turn])
        if position < len(free):
            del free_tokens[position]
            previous[free.pop(position)] = turn
    return Conversations(previous)


def share_prefixes(
    conversations: Conversations,
    input_tokens: Integers,
    output_tokens: Integers,
    ideal_hit_rate: float,
    rng: np.random.Generator,
) -> PrefixTree:
    """The tree in which system prompts supply the reuse that conversations leave to reach the hit rate."""
    count = len(input_tokens)
    prompt_end = input_tokens // BLOCK_SIZE * BLOCK_SIZE
    answer_end = (input_tokens + output_tokens - 1) // BLOCK_SIZE * BLOCK_SIZE
    is_first = conversations.previous == Conversations.FIRST_TURN
    followed = conversations.previous[~is_first]

    missing_tokens = ideal_hit_rate * input_tokens.sum() - prompt_end[followed].sum()
    system_prompt, system_end = _system_prompts(input_tokens[is_first], missing_tokens, rng)

    # Runs: one a prompt, then one a repeated answer, then the system prompts.
    answer_run = np.full(count, NO_RUN)
    answer_run[followed] = count + np.arange(len(followed))
    prompt_parent = np.empty(count, np.int64)
    prompt_parent[~is_first] = answer_run[followed]
    prompt_parent[is_first] = count + len(followed) + system_prompt
    return PrefixTree(
        parent=np.concatenate([prompt_parent, followed, np.full(len(system_end), NO_RUN)]),
        end_tokens=np.concatenate([prompt_end, answer_end[followed], system_end]),
        prompt_run=np.arange(count),
        answer_run=answer_run,
    )


def _system_prompts(
    input_tokens: Integers, repeated_tokens: float, rng: np.random.Generator
) -> tuple[Integers, Integers]:
    """Each first turn's system prompt, and each system prompt's length.

    Requests of about one length choose among that band's prompts by Zipf's law.
    """
    band = np.floor(np.log2(input_tokens) * _BANDS_AN_OCTAVE).astype(np.int64)
    popularity = 1 / np.arange(1, _SYSTEM_PROMPTS_A_BAND + 1)
    choice = rng.choice(_SYSTEM_PROMPTS_A_BAND, len(band), p=popularity / popularity.sum())
    used, system_prompt, users = np.unique(
        band * _SYSTEM_PROMPTS_A_BAND + choice, return_inverse=True, return_counts=True
    )
    shortest_tokens = 2 ** (used // _SYSTEM_PROMPTS_A_BAND / _BANDS_AN_OCTAVE)
    share = np.clip(repeated_tokens / (shortest_tokens @ (users - 1)), 0, 1)
    blocks = np.minimum(np.rint(share * shortest_tokens / BLOCK_SIZE), shortest_tokens // BLOCK_SIZE)
    return system_prompt, blocks.astype(np.int64) * BLOCK_SIZE
