"""Seeded synthetic traces for the paper's four classes and six mixtures, with conversations and system prompts."""

import bisect
from dataclasses import replace
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.random import Generator

from cascade import catalog
from cascade.traces.mixing import class_counts, merge
from cascade.traces.prefix_tree import NO_RUN, Integers, PrefixTree
from cascade.traces.sessions import NO_TURN, Floats, next_turns
from cascade.traces.trace import Trace

BLOCK_SIZE = 16

_TABLE_II_PERCENTILES = (50, 95, 99)
_DRIFT_CYCLES = np.array([1, 3, 7])  # in the window
_DRIFT_WEIGHTS = np.array([1.0, 0.6, 0.4])

# Assumed: no published statistic fixes these.
_MEDIAN_MESSAGE_TOKENS = 40
_SYSTEM_PROMPTS_A_BAND = 50
_BANDS_AN_OCTAVE = 2


@lru_cache(maxsize=4)  # a search goes round three seeds again and again
def stand_in(name: str, seed: int) -> Trace:
    """The synthetic trace for one of the paper's classes or mixtures."""
    classes = [_synthesize(class_name, count, seed) for class_name, count in class_counts(name).items()]
    trace = replace(merge(classes, [0.0] * len(classes)), name=name, recipe={"trace": name, "seed": seed})
    for column in (trace.arrival_s, trace.input_tokens, trace.output_tokens, trace.class_index):
        column.flags.writeable = False  # every caller gets this same trace
    return trace


def _synthesize(class_name: str, count: int, seed: int) -> Trace:
    paper = catalog.shipped("paper")
    reported, shape = paper["classes"][class_name], catalog.shipped("stand_ins")[class_name]
    window_s = paper["duration_s"]
    streams = np.random.default_rng([seed, list(paper["classes"]).index(class_name)]).spawn(5)
    length_rng, think_rng, turn_rng, arrival_rng, prefix_rng = streams

    def lengths(side: str) -> Integers:
        percentiles = {**shape[side], **dict(zip(_TABLE_II_PERCENTILES, reported[side], strict=True))}
        return np.maximum(1, np.rint(stratified_sample(percentiles, count, length_rng))).astype(np.int64)

    input_tokens, output_tokens = lengths("input"), lengths("output")
    think_s = np.zeros(count)
    if shape["follow_up_share"]:
        think_s = np.minimum(stratified_sample(shape["think_time_s"], count, think_rng), window_s / 2)

    # Some follow-ups fall past the window's end and return as first turns, so start with more.
    follow_ups = round(count * shape["follow_up_share"] / (1 - think_s.mean() / window_s))
    previous = _string_together(input_tokens, output_tokens, follow_ups, turn_rng)
    start_s = window_s * _drifting_starts(count, shape["peak_to_mean_rate"], shape["drift_phases"], arrival_rng)
    arrival_s, previous = _schedule_turns(previous, start_s, think_s, window_s)
    tree = _share_prefixes(previous, input_tokens, output_tokens, shape["ideal_hit_rate"], prefix_rng)
    return Trace(
        name=class_name,
        format="synthetic stand-in",
        arrival_s=arrival_s,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        class_index=np.zeros(count, np.int64),
        class_names=(class_name,),
        prefixes=tree,
        block_size=BLOCK_SIZE,
        seed=seed,
    )


def stratified_sample(percentiles: dict[float, float], count: int, rng: Generator) -> Floats:
    """Draw from the distribution that is log-normal between the given percentiles.

    One draw falls in each of `count` equal slices, so that even the tail percentiles hold for any seed.
    """
    normal = NormalDist()
    ranks, values = np.array(sorted(percentiles.items())).T
    scores = np.array([normal.inv_cdf(rank / 100) for rank in ranks])
    logs = np.log(values)
    slopes = np.diff(logs) / np.diff(scores)
    grid = np.linspace(-3.5, 3.5, 1401)
    piece = np.clip(np.searchsorted(scores, grid) - 1, 0, len(slopes) - 1)
    grid_logs = logs[piece] + slopes[piece] * (grid - scores[piece])
    draws = (rng.permutation(count) + rng.random(count)) / count
    samples: Floats = np.exp(np.interp(draws, [normal.cdf(score) for score in grid], grid_logs))
    return samples


def _drifting_starts(count: int, peak_to_mean: float, phases: list[float], rng: Generator) -> Floats:
    """Locally Poisson moments in [0, 1), under a slow drift that is the same for every seed."""
    grid = np.linspace(0, 1, 1441)
    wave = np.sin(2 * np.pi * (np.outer(grid, _DRIFT_CYCLES) + phases)) @ _DRIFT_WEIGHTS
    rate = 1 + (peak_to_mean - 1) * wave / wave.max()
    arrived = np.concatenate([[0], np.cumsum(rate[:-1])])
    starts: Floats = np.interp(rng.random(count), arrived / arrived[-1], grid)
    return starts


def _schedule_turns(previous: Integers, start_s: Floats, think_s: Floats, window_s: float) -> tuple[Floats, Integers]:
    """Time each follow-up after its previous turn.

    A conversation that outlasts the window goes on at its start, as one already in progress would.
    """
    arrival_s, previous = start_s.copy(), previous.copy()
    following, turns = next_turns(previous, np.arange(len(previous))), np.flatnonzero(previous == NO_TURN)
    while len(turns := following[turns][following[turns] != NO_TURN]):  # all the second turns, then the third
        arrival_s[turns] = arrival_s[previous[turns]] + think_s[turns]
        late = turns[arrival_s[turns] >= window_s]
        arrival_s[late] -= window_s
        previous[late] = NO_TURN
    return arrival_s, previous


def _string_together(input_tokens: Integers, output_tokens: Integers, follow_ups: int, rng: Generator) -> Integers:
    """The turn that each request follows. Chaining existing requests leaves their lengths exactly as drawn.

    A turn is followed by the shortest free request that can hold its prompt, its output and a new message.
    """
    count = len(input_tokens)
    previous = np.full(count, NO_TURN)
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
    return previous


def _share_prefixes(
    previous: Integers, input_tokens: Integers, output_tokens: Integers, ideal_hit_rate: float, rng: Generator
) -> PrefixTree:
    """The tree in which system prompts supply the reuse that conversations leave to reach the hit rate."""
    count = len(input_tokens)
    prompt_end = input_tokens // BLOCK_SIZE * BLOCK_SIZE
    answer_end = (input_tokens + output_tokens - 1) // BLOCK_SIZE * BLOCK_SIZE
    is_first = previous == NO_TURN
    followed = previous[~is_first]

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


def _system_prompts(input_tokens: Integers, repeated_tokens: float, rng: Generator) -> tuple[Integers, Integers]:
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
