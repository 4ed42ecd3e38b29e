"""The seeded synthetic trace of coding agents' sessions. `agentic_fit` measures the statistics that it draws from."""

import itertools
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from cascade import catalog
from cascade.traces.prefix_tree import NO_RUN, Integers, PrefixTree
from cascade.traces.synthetic import stratified_sample
from cascade.traces.trace import Trace, in_arrival_order, random_stream

BLOCK_SIZE = 64
OPENING_TOKENS = 32_768  # a shorter context grows faster, as the agent first reads its files

# Assumed, since the recorded sessions do not say when they began: about one a minute, for a working day.
SESSIONS = 480
STARTS_WITHIN_S = 8 * 3600

_DRAWS_AT_ONCE, _RARE_DRAWS_AT_ONCE = 4096, 256

Statistics = Mapping[str, Any]


@lru_cache(maxsize=4)  # a search goes round three seeds again and again
def agentic(seed: int) -> Trace:
    trace = synthesize(catalog.shipped(catalog.AGENTIC), seed)
    for column in vars(trace).values():
        if isinstance(column, np.ndarray):
            column.flags.writeable = False  # every caller gets this same trace
    return trace


def synthesize(statistics: Statistics, seed: int) -> Trace:
    rng = random_stream(seed, catalog.AGENTIC)
    writer = _Writer(statistics, rng)
    shapes = [shape for kind in statistics["sessions"] for shape in _shapes(kind, statistics, rng)]
    starts_s = np.sort(rng.uniform(0, STARTS_WITHIN_S, len(shapes)))
    for session, (at, start_s) in enumerate(zip(rng.permutation(len(shapes)), starts_s.tolist(), strict=True)):
        writer.write_session(session, shapes[at], start_s)
    columns: dict[str, Any] = dict(zip(_Turn._fields, map(np.array, zip(*writer.turns, strict=True)), strict=True))
    trace = Trace(
        name=catalog.AGENTIC,
        format="synthetic sessions",
        class_index=np.zeros(len(writer.turns), np.int64),
        class_names=(catalog.AGENTIC,),
        prefixes=PrefixTree(
            np.array(writer.runs.parent), np.array(writer.runs.end_tokens), columns.pop("run"), writer.answer_runs()
        ),
        block_size=BLOCK_SIZE,
        seed=seed,
        recipe={"trace": catalog.AGENTIC, "seed": seed},
        **columns,
    )
    return in_arrival_order(trace)


class _Habits(NamedTuple):
    """Endless draws for the turns of one kind of agent."""

    new_tokens: Iterator[float]
    output_tokens: Iterator[float]
    think_s: Iterator[float]

    @classmethod
    def of(cls, kind: Statistics, rng: Generator) -> "_Habits":
        return cls(*(_endless(kind[name], rng) for name in cls._fields))


class _Shape(NamedTuple):
    turns: int
    first_prompt_tokens: int
    compacted_at_tokens: float
    habits: _Habits


class _Turn(NamedTuple):
    conversation: int
    agent: int
    arrival_s: float
    think_s: float
    latency_s: float
    input_tokens: int
    output_tokens: int
    run: int


def _drawn(percentiles: dict[float, float], count: int, rng: Generator) -> list[float]:
    """Never beyond the outermost percentiles: a few sessions say nothing of what lies there."""
    values = percentiles.values()
    draws: list[float] = np.clip(stratified_sample(percentiles, count, rng), min(values), max(values)).tolist()
    return draws


def _endless(percentiles: dict[float, float], rng: Generator, at_once: int = _DRAWS_AT_ONCE) -> Iterator[float]:
    while True:
        yield from _drawn(percentiles, at_once, rng)


def _shapes(kind: Statistics, statistics: Statistics, rng: Generator) -> Iterator[_Shape]:
    count, habits = round(SESSIONS * kind["share"]), _Habits.of(kind, rng)
    limits = _drawn(statistics["compactions"]["at_tokens"], count, rng) if "compactions" in statistics else []
    firsts, turns = (_drawn(kind[name], count, rng) for name in ("first_prompt_tokens", "turns"))
    for length, first, limit in itertools.zip_longest(turns, firsts, limits, fillvalue=np.inf):
        # A session that opens beyond the usual limit has a model with a longer context.
        yield _Shape(round(length), round(first), limit if first < limit else np.inf, habits)


class _Runs:
    """A prefix tree that grows. A context is a list of its runs, from the root down."""

    def __init__(self) -> None:
        self.parent: list[int] = []
        self.end_tokens: list[int] = []

    def extend(self, context: list[int], tokens: int) -> int:
        """Fill the context up to this length with new text, and return the run that ends its last whole block."""
        last, end = context[-1] if context else NO_RUN, tokens // BLOCK_SIZE * BLOCK_SIZE
        if end > (self.end_tokens[last] if context else 0):
            context.append(len(self.parent))
            self.parent.append(last)
            self.end_tokens.append(end)
        return context[-1] if context else NO_RUN

    def cut(self, context: list[int], tokens: int) -> None:
        """Keep only this much of the context, which may split a run."""
        dropped = NO_RUN
        while context and self.end_tokens[context[-1]] > tokens:
            dropped = context.pop()
        if dropped != NO_RUN:
            self.parent[dropped] = self.extend(context, tokens)


class _Writer:
    """Writes sessions turn by turn."""

    def __init__(self, statistics: Statistics, rng: Generator) -> None:
        self.turns: list[_Turn] = []
        self.runs = _Runs()
        self._answers: dict[int, int] = {}  # by turn
        self._statistics = statistics
        self._chances = itertools.chain.from_iterable(rng.random(_DRAWS_AT_ONCE).tolist() for _ in itertools.count())
        self._events = {
            (event, name): _endless(percentiles, rng, _RARE_DRAWS_AT_ONCE)
            for event in ("openings", "branches", "rewrites", "compactions", "subagents")
            for name, percentiles in statistics.get(event, {}).items()
            if name != "share"
        }
        self._subagent_habits = _Habits.of(statistics["subagents"], rng) if "subagents" in statistics else None

    def answer_runs(self) -> Integers:
        runs = np.full(len(self.turns), NO_RUN)
        runs[list(self._answers)] = list(self._answers.values())
        return runs

    def write_session(self, session: int, shape: _Shape, start_s: float, agent: int = 0) -> float:
        """Returns when its last reply ends."""
        context: list[int] = []
        latency, subagents = self._statistics["latency"], itertools.count(1)
        prompt, now_s, think_s = shape.first_prompt_tokens, start_s, np.nan
        for remaining in reversed(range(shape.turns)):
            output = round(next(shape.habits.output_tokens))
            latency_s = latency["fixed_s"] + latency["per_output_token_s"] * output
            run, turn = self.runs.extend(context, prompt), len(self.turns)
            self.turns.append(_Turn(session, agent, now_s, think_s, latency_s, prompt, output, run))
            now_s += latency_s
            is_opening = agent == 0 and prompt < OPENING_TOKENS and "openings" in self._statistics
            new_tokens = self._draw("openings", "new_tokens") if is_opening else next(shape.habits.new_tokens)
            grown = prompt + output + round(new_tokens)
            if not remaining or grown > self._statistics["longest_prompt_tokens"]:
                break
            prompt, think_s = self._follow_up(turn, context, grown, shape)
            if agent == 0 and self._subagent_habits and self._happens("subagents"):
                turns, first = (round(self._draw("subagents", name)) for name in ("turns", "first_prompt_tokens"))
                subagent = _Shape(turns, first, np.inf, self._subagent_habits)
                now_s = self.write_session(session, subagent, now_s, next(subagents))
            now_s += think_s
        return now_s

    def _follow_up(self, turn: int, context: list[int], grown: int, shape: _Shape) -> tuple[int, float]:
        """Leaves in the context what the next prompt repeats. Returns that prompt's length, and the wait before it."""
        prompt, output = self.turns[turn].input_tokens, self.turns[turn].output_tokens
        if prompt >= shape.compacted_at_tokens:
            summary = round(self._draw("compactions", "to_tokens"))
            self.runs.cut(context, min(summary, round(self._draw("compactions", "kept_tokens"))))
            return summary, self._draw("compactions", "think_s")
        if self._happens("rewrites"):
            self.runs.cut(context, min(prompt // 2, round(self._draw("rewrites", "kept_tokens"))))
            return grown, self._draw("rewrites", "think_s")
        if self._happens("branches"):
            self.runs.cut(context, max(0, prompt - round(self._draw("branches", "dropped_tokens"))))
        else:
            self._answers[turn] = self.runs.extend(context, prompt + output - 1)  # the last token gets no KV
        return grown, next(shape.habits.think_s)

    def _happens(self, event: str) -> bool:
        return event in self._statistics and bool(next(self._chances) < self._statistics[event]["share"])

    def _draw(self, event: str, name: str) -> float:
        return next(self._events[event, name])
