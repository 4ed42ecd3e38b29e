"""A deployment's step times, as the tables and linear terms that the engine sees."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

TABLE_TOKENS = 16_384


class AttentionTerms(NamedTuple):
    """Attention time over all layers, for one kind of step."""

    base_s: float
    prefill_token_s: float
    prefill_pair_s: float  # for each pair of a query and a token of its context
    decode_sequence_s: float
    decode_context_s: float  # for each token of the decodes' contexts


class WindowTerms(NamedTuple):
    """The time of the layers in which a query attends to at most so many tokens."""

    tokens: int = 0
    prefill_pair_s: float = 0.0
    decode_context_s: float = 0.0


@dataclass(frozen=True, eq=False)
class StepTimes:
    by_tokens_s: Floats  # all but attention, for 0 to TABLE_TOKENS tokens in the batch
    decode_only: AttentionTerms
    mixed: AttentionTerms
    window: WindowTerms = field(default_factory=WindowTerms)
    reread_pairs: float = 0.0  # what a chunk pays for each token of its context, in pairs: MLA expands them all again
    ranks: int = 1  # of attention, which step together
    # With several ranks, what they share, by the tokens of them all. With one, it is in `by_tokens_s`.
    experts_s: Floats = field(default_factory=lambda: np.zeros(TABLE_TOKENS + 1))
    launches: int = 0  # of kernels, in a step
    launch_floor_s: float = 0.0  # the least that a step takes without a CUDA graph
    graph_tokens: int = 0  # the largest step that has one
    decode_tokens: int = 1  # that a decode has in a step: one, and its drafts
    drafting_s: Floats = field(default_factory=lambda: np.zeros(TABLE_TOKENS + 1))  # by the number of decodes

    def plus_per_sequence(self, seconds: float) -> "StepTimes":
        decode_only, mixed = (
            terms._replace(decode_sequence_s=terms.decode_sequence_s + seconds)
            for terms in (self.decode_only, self.mixed)
        )
        return replace(self, decode_only=decode_only, mixed=mixed)


def along(at: ArrayLike, knots: list[int], times: ArrayLike) -> Floats:
    """Linear between the knots, level before the first, and proportional past the last."""
    points = np.asarray(at, np.float64)
    interpolated: Floats = np.interp(points, knots, np.asarray(times)) * np.maximum(1, points / knots[-1])
    return interpolated


def never_falling(times: Floats) -> Floats:
    """Level out measurement noise, favouring neither side: more tokens never take less time."""
    levelled: Floats = (np.maximum.accumulate(times) + np.minimum.accumulate(times[::-1])[::-1]) / 2
    return levelled
