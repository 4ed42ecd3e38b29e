"""The statistics of a trace's sessions, from which `agentic` makes synthetic ones.

python -m cascade.traces.agentic_fit TRACE > data/agentic.yaml
"""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from cascade.errors import CascadeError
from cascade.traces.agentic import OPENING_TOKENS
from cascade.traces.loading import load_trace
from cascade.traces.prefix_tree import NO_RUN, Integers, PrefixTree
from cascade.traces.sessions import NO_TURN, assumed_latency_s, previous_turns
from cascade.traces.trace import Trace
from cascade.traces.turns import Flags, link_turns

# By first prompt: sessions that start afresh, those that resume a context, and those with a long-context model.
_KIND_EDGES_TOKENS = (0, OPENING_TOKENS, 163_840, np.inf)
_COMPACTED_BELOW = 0.75  # of the previous prompt's length
_REWRITTEN_BELOW = 0.5  # of the previous prompt, as the part that the next one repeats

_OF_EVENTS = (10, 50, 90)
_OF_SESSIONS = (2, 10, 25, 50, 75, 90, 98)
_OF_TURNS = (1, 10, 25, 50, 75, 90, 99, 99.9)
_LEAST = 0.01  # draws are log-normal between the percentiles, which must therefore be above 0

_HEADER = """\
# The statistics behind the synthetic `agentic` trace. docs/agents.md explains them, and NOTICE credits their source.
# A mapping from numbers is from percentiles to values. Written by: python -m cascade.traces.agentic_fit TRACE
"""


def fit(trace: Trace) -> dict[str, Any]:
    """An event that the trace never shows, such as a compaction, is left out."""
    if trace.conversation is None or trace.block_size is None:
        raise CascadeError(f"{trace.name} must have sessions and prefix hashes to be fitted.")
    steps = _Steps(trace)
    inputs, is_main = trace.input_tokens, steps.is_main
    main_sessions = steps.is_first & is_main
    kinds = [
        is_main & (low <= steps.first_prompt_tokens) & (steps.first_prompt_tokens < high)
        for low, high in itertools.pairwise(_KIND_EDGES_TOKENS)
    ]
    statistics = {
        "longest_prompt_tokens": int(inputs.max()),
        "latency": _latency(trace),
        "sessions": [steps.habits(kind, main_sessions) for kind in kinds if (kind & steps.is_growth).any()],
    }
    if (is_compaction := steps.is_compaction & is_main).any():
        statistics["compactions"] = {
            "at_tokens": _percentiles(steps.context_limits_tokens(), (10, 25, 50, 75, 90)),
            "to_tokens": _percentiles(inputs[is_compaction], _OF_EVENTS),
            **steps.restarts(is_compaction),
        }
    if steps.is_opening.any():
        statistics["openings"] = {"new_tokens": _percentiles(steps.new_tokens[steps.is_opening], _OF_TURNS)}
    follow_ups = ~steps.is_first
    if steps.is_rewrite.any():
        statistics["rewrites"] = {"share": _share(steps.is_rewrite, follow_ups), **steps.restarts(steps.is_rewrite)}
    if steps.is_branch.any():
        dropped_tokens = (inputs[steps.previous] - steps.kept_tokens)[steps.is_branch]
        statistics["branches"] = {
            "share": _share(steps.is_branch, follow_ups),
            "dropped_tokens": _percentiles(dropped_tokens, _OF_SESSIONS),
        }
    if (steps.is_growth & ~is_main).any():
        statistics["subagents"] = steps.habits(~is_main, is_main & follow_ups, _OF_EVENTS)
    return statistics


class _Steps:
    """How each request's prompt follows from its agent's previous one."""

    def __init__(self, trace: Trace) -> None:
        assert trace.conversation is not None
        self._trace, self._think_s = trace, link_turns(trace).think_s
        agent = np.zeros(len(trace), np.int64) if trace.agent is None else trace.agent
        pairs = np.column_stack([trace.conversation, agent])
        _, firsts, thread, turns = np.unique(pairs, True, True, True, axis=0)
        self.previous = previous_turns(thread, np.arange(len(trace)))
        self.is_main, self.is_first = agent == 0, self.previous == NO_TURN
        self.first_prompt_tokens, self._turns = trace.input_tokens[firsts][thread], turns[thread]

        tree, before_tokens = trace.prefixes, trace.input_tokens[self.previous]
        self.kept_tokens = _shared_tokens(tree, tree.prompt_run, tree.prompt_run[self.previous], ~self.is_first)
        self.is_compaction = ~self.is_first & (trace.input_tokens < _COMPACTED_BELOW * before_tokens)
        goes_on = ~self.is_first & ~self.is_compaction
        self.is_rewrite = goes_on & (self.kept_tokens < _REWRITTEN_BELOW * before_tokens)
        self.is_growth = goes_on & ~self.is_rewrite
        self.is_branch = self.is_growth & (self.kept_tokens < tree.tokens_through(tree.prompt_run[self.previous]))
        self.is_opening = goes_on & self.is_main & (before_tokens < OPENING_TOKENS)
        self.new_tokens = np.maximum(1, trace.input_tokens - before_tokens - trace.output_tokens[self.previous])

    def habits(self, members: Flags, among: Flags, ranks: Sequence[float] = ()) -> dict[str, Any]:
        trace, firsts, grows = self._trace, members & self.is_first, members & self.is_growth
        is_later = grows & ~self.is_opening
        return {
            "share": _share(firsts, among),
            "turns": _percentiles(self._turns[firsts], ranks or _OF_SESSIONS),
            "first_prompt_tokens": _percentiles(trace.input_tokens[firsts], ranks or _OF_SESSIONS),
            "new_tokens": _percentiles(self.new_tokens[is_later if is_later.any() else grows], ranks or _OF_TURNS),
            "output_tokens": _percentiles(trace.output_tokens[members], ranks or _OF_TURNS),
            "think_s": _percentiles(self._think_s[grows], ranks or _OF_TURNS),
        }

    def context_limits_tokens(self) -> Integers:
        """The prompts before compactions. A session that outgrew the usual one, and ended, counts with its last."""
        inputs, is_last = self._trace.input_tokens, self.is_main.copy()
        is_last[self.previous[~self.is_first]] = False
        compacted = inputs[self.previous[self.is_compaction & self.is_main]]
        usual = np.median(compacted)
        return np.concatenate([compacted, inputs[is_last & (self.first_prompt_tokens < usual) & (inputs > usual)]])

    def restarts(self, members: Flags) -> dict[str, Any]:
        return {
            "kept_tokens": _percentiles(self.kept_tokens[members], _OF_EVENTS),
            "think_s": _percentiles(self._think_s[members], _OF_SESSIONS),
        }


def _shared_tokens(tree: PrefixTree, one: Integers, other: Integers, wanted: Flags) -> Integers:
    """The length of the prefix that two runs have in common, for each wanted pair."""
    one, other = np.where(wanted, one, NO_RUN), np.where(wanted, other, NO_RUN)
    while (apart := one != other).any():
        is_deeper = (tree.tokens_through(one) >= tree.tokens_through(other)) & (one != NO_RUN)
        one, other = (
            np.where(apart & moves, tree.parent[runs], runs) for runs, moves in ((one, is_deeper), (other, ~is_deeper))
        )
    return tree.tokens_through(one)


def _latency(trace: Trace) -> dict[str, float]:
    """A line through the logged latencies. They only place the turns in time, for a trace that is played open."""
    latency_s = trace.latency_s
    if latency_s is None or np.isnan(latency_s).all():
        latency_s = assumed_latency_s(trace.input_tokens, trace.output_tokens)
    is_known = ~np.isnan(latency_s)
    terms = np.column_stack([np.ones(len(trace)), trace.output_tokens])
    fixed_s, per_token_s = np.maximum(0, np.linalg.lstsq(terms[is_known], latency_s[is_known], rcond=None)[0])
    return {"fixed_s": _rounded(fixed_s), "per_output_token_s": _rounded(per_token_s)}


def _share(members: Flags, among: Flags) -> float:
    return _rounded(members.sum() / among.sum())


def _percentiles(values: NDArray[Any], ranks: Sequence[float]) -> dict[float, float]:
    return dict(zip(ranks, map(_rounded, np.maximum(_LEAST, np.percentile(values, ranks))), strict=True))


def _rounded(value: float) -> float:
    rounded = float(f"{value:.3g}")
    return int(rounded) if rounded.is_integer() else rounded


if __name__ == "__main__":
    fitted = fit(load_trace(sys.argv[1]))
    print(_HEADER + yaml.safe_dump(fitted, sort_keys=False, default_flow_style=None, width=120), end="")
