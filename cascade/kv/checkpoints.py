"""Where a prefix in HBM can be taken up, in a model with windowed or recurrent layers.

Such a layer needs its state as it was at the prefix's end. vLLM keeps that at the end of every prompt, and wherever a
request has once found KV but no state. So the first request to branch off within an earlier prompt misses.
"""

import numpy as np
from numpy.typing import NDArray

from cascade.compiler import compiled
from cascade.traces.prefix_tree import NO_RUN, Integers, PrefixTree

_HAS_KV, _HAS_STATE = range(2)


def resumable_tokens(tree: PrefixTree) -> Integers:
    """For each request, after all those before it in the trace."""
    last_run = np.where(tree.answer_run == NO_RUN, tree.prompt_run, tree.answer_run)
    resumable_run, flags = np.array(tree.prompt_run), np.zeros((2, len(tree.parent)), np.bool_)
    find_resumable_runs(np.array(tree.parent), last_run, resumable_run, flags)
    return tree.tokens_through(resumable_run)


@compiled
def find_resumable_runs(parent: Integers, last_run: Integers, runs: Integers, flags: NDArray[np.bool_]) -> None:
    """Move each of `runs` from its prompt's end up to the nearest that has a state."""
    for request in range(len(runs)):
        prompt_run = run = runs[request]
        while run != NO_RUN and not flags[_HAS_KV, run]:
            run = parent[run]
        junction = run
        while run != NO_RUN and not flags[_HAS_STATE, run]:
            run = parent[run]
        runs[request] = run
        for end in (junction, prompt_run):
            if end != NO_RUN:
                flags[_HAS_STATE, end] = True
        run = last_run[request]
        while run != junction and run != NO_RUN:
            flags[_HAS_KV, run], run = True, parent[run]
