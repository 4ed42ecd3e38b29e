"""A workload in memory."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np

from cascade.errors import CascadeError
from cascade.storage import PathLike, drafted
from cascade.traces import limits, sessions
from cascade.traces.prefix_tree import Integers, PrefixTree
from cascade.traces.sessions import Floats
from cascade.traces.turns import link_turns

DEFAULT_CLASS = "default"

# The fields with a value for each request, besides its arrival. Those after the third may be None.
BY_REQUEST = (
    *("input_tokens", "output_tokens", "class_index"),
    *("tenant_index", "conversation", "ttft_slo_s", "tpot_slo_s", "gaps_s"),
    *("think_s", "latency_s", "agent", "cached_tokens", "extra"),
)
EXTRA_COLUMNS = 4


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """A workload: requests in arrival order, the first at time 0. `cascade.load_trace` makes one.

    - `arrival_s`, `input_tokens`, `output_tokens`: NumPy arrays with a value for each request.
    - `class_index`, `tenant_index`: each request's position in `class_names` and in `tenant_names`.
    - `block_size`: how many tokens one block hash covers, or None if the trace has no hashes.
    - `skipped`: how many of the file's rows were left out because their calls failed, or had no input or no output.
    - `notes`, `cautions`: what the reader inferred about the file, and what it warns of.

    A trace never changes: `window`, `sample` and `at_rate` return a new one.
    """

    name: str  # a built-in trace's name, or the file's path
    format: str
    arrival_s: Floats
    input_tokens: Integers
    output_tokens: Integers
    class_index: Integers
    class_names: tuple[str, ...]
    prefixes: PrefixTree
    block_size: int | None
    skipped: int = 0
    notes: tuple[str, ...] = ()
    file_sha256: str | None = None
    seed: int | None = None  # of a synthetic trace
    cautions: tuple[str, ...] = ()
    tenant_index: Integers | None = None
    tenant_names: tuple[str, ...] = ()
    conversation: Integers | None = None  # equal for the turns of one; None if the file names none
    ttft_slo_s: Floats | None = None  # the requests' own targets; NaN for one that has none
    tpot_slo_s: Floats | None = None
    gaps_s: Floats | None = None  # only without arrivals: from the previous turn's, or NaN
    recipe: Mapping[str, Any] | None = None  # the fields of a scenario that load it again, if any can
    think_s: Floats | None = None  # the stated think or tool time before a turn, from the last reply's end; or NaN
    latency_s: Floats | None = None  # how long the logged server took, to the reply's end; or NaN
    agent: Integers | None = None  # within its session: 0 for the main agent, and another number for each subagent
    waits: Integers | None = None  # where the file names them: rows of a request, and one that waits for its reply
    cached_tokens: Floats | None = None  # of the prompt, as the log counted them; or NaN
    extra: Floats | None = None  # for hooks: a row of EXTRA_COLUMNS numbers for each request

    def __len__(self) -> int:
        return len(self.arrival_s)

    def __repr__(self) -> str:
        return f"Trace({self.name!r}, {self.format}, {len(self):,} requests over {self.duration_s:,.0f} s)"

    @property
    def stand_in(self) -> bool:
        """Whether the requests are synthetic."""
        return self.seed is not None

    @property
    def has_arrivals(self) -> bool:
        """Whether the file gave arrival times. If not, all requests are at time 0 until `at_rate` spreads them."""
        return self.gaps_s is None

    @property
    def duration_s(self) -> float:
        """The time from the first arrival to the last."""
        return float(self.arrival_s[-1])

    @property
    def ideal_hit_rate(self) -> float | None:
        """The hit rate of an unlimited cache of prompts, as a share of the input tokens. None without hashes.

        Where the prefixes were built from a log's own cache counts, it includes the replies that the log reused.
        """
        if self.block_size is None:
            return None
        is_built = self.cached_tokens is not None and self.block_size == 1
        return self.prefixes.repeated_tokens(of_answers=is_built) / int(self.input_tokens.sum())

    @property
    def logged_hit_rate(self) -> float | None:
        """The share of the input tokens that the log itself counts as cached. None if it has no such counts."""
        if self.cached_tokens is None:
            return None
        return float(np.nansum(self.cached_tokens)) / int(self.input_tokens.sum())

    @property
    def checksum(self) -> str:
        """The SHA-256 of the file, or else of the requests."""
        return self.file_sha256 or self._requests_sha256

    @cached_property
    def _requests_sha256(self) -> str:
        digest = hashlib.sha256()
        columns = (self.arrival_s, self.input_tokens, self.output_tokens, self.class_index)
        for column in (*columns, *vars(self.prefixes).values()):
            digest.update(column.tobytes())
        for name in (*BY_REQUEST[3:], "waits"):
            if (column := getattr(self, name)) is not None:
                digest.update(name.encode() + column.tobytes())
        if self.recipe is None:  # which would otherwise tell apart traces that differ only in their names
            digest.update(repr((self.class_names, self.tenant_names)).encode())
        return digest.hexdigest()

    @property
    def summary(self) -> dict[str, Any]:
        """The totals, as `cascade trace inspect --json` prints them. `stand_in` is true for a synthetic trace."""
        return {
            "format": self.format,
            "stand_in": self.stand_in,
            "requests": len(self),
            "skipped": self.skipped,
            "duration_s": self.duration_s,
            "input_tokens": int(self.input_tokens.sum()),
            "output_tokens": int(self.output_tokens.sum()),
            "block_size": self.block_size,
            "ideal_hit_rate": self.ideal_hit_rate,
            "logged_hit_rate": self.logged_hit_rate,
            "sessions": 0 if self.conversation is None else len(np.unique(self.conversation)),
            "subagents": _count_subagents(self),
        }

    def window(self, start_s: float = 0, duration_s: float | None = None) -> Self:
        """The requests that arrive from `start_s` on, for `duration_s` or to the end."""
        end_s = math.inf if duration_s is None else start_s + duration_s
        label = f"from {start_s:g} s" + ("" if duration_s is None else f" to {end_s:g} s")
        return _derived(between(self, start_s, end_s), label)

    def sample(self, share: float, *, seed: int = 0) -> Self:
        """A random share of the requests, from 0 to 1. Conversations stay whole, so they still reuse prefixes."""
        if not 0 < share <= 1:
            raise CascadeError(f"A sample's share must be above 0 and at most 1, not {share}.")
        return _derived(sampled(self, share, seed), f"{100 * share:g}% sample")

    def at_rate(self, qps: float, *, seed: int = 0) -> Self:
        """The trace sped up or slowed down to `qps` requests a second. One without arrivals gets Poisson arrivals."""
        if not 0 < qps < math.inf or len(self) / qps > limits.MAX_DURATION_S:
            raise CascadeError(f"qps must be above 0, and high enough to send the requests within 30 years, not {qps}.")
        if self.has_arrivals:
            paced = retimed(self, self.arrival_s / load_factor(self, qps))
        else:
            paced = with_poisson_arrivals(self, qps, seed)
        return _derived(paced, f"at {qps:g} a second")

    def save(self, path: PathLike) -> None:
        """Save the trace in Cascade's own format: a Parquet file that `load_trace` reads with no options."""
        from cascade.traces.formats.cascade_parquet import write_stored  # here, since it imports polars

        with drafted(path) as file:
            write_stored({**vars(self), "cautions": ()}, file)


AnyTrace = TypeVar("AnyTrace", bound=Trace)


def _derived(trace: AnyTrace, label: str) -> AnyTrace:
    """No longer what its file holds, so that neither a cache nor a saved scenario may take it for that."""
    return replace(in_arrival_order(trace), name=f"{trace.name}, {label}", file_sha256=None, recipe=None)


def _count_subagents(trace: Trace) -> int:
    if trace.agent is None or trace.conversation is None:
        return 0
    return len(np.unique(np.column_stack([trace.conversation, trace.agent])[trace.agent > 0], axis=0))


def select(trace: AnyTrace, requests: Integers) -> AnyTrace:
    columns = {name: column[requests] for name in BY_REQUEST if (column := getattr(trace, name)) is not None}
    arrival_s = trace.arrival_s[requests] - trace.arrival_s[requests[0]]
    if trace.waits is not None:
        position = np.full(len(trace), sessions.NO_TURN)
        position[requests] = np.arange(len(requests))
        waits = position[trace.waits]
        columns["waits"] = waits[(waits != sessions.NO_TURN).all(axis=1)]
    return replace(trace, arrival_s=arrival_s, prefixes=trace.prefixes.select(requests), **columns)


def retimed(trace: AnyTrace, arrival_s: Floats) -> AnyTrace:
    """With other arrivals. Its think times are written down first, since the new times would no longer show them."""
    if trace.conversation is None or np.array_equal(arrival_s, trace.arrival_s):
        return replace(trace, arrival_s=arrival_s)
    turns = link_turns(trace)
    note = f"kept the think times from before the rate changed, of which {turns.assumed:,} rest on an assumed latency"
    notes = (*trace.notes, note) if turns.assumed else trace.notes
    return replace(trace, arrival_s=arrival_s, waits=turns.waits, think_s=turns.think_s, notes=notes)


def in_arrival_order(trace: AnyTrace) -> AnyTrace:
    if trace.arrival_s[0] != 0 or (trace.arrival_s[1:] < trace.arrival_s[:-1]).any():
        trace = select(trace, np.argsort(trace.arrival_s, kind="stable"))
    return replace(trace, prefixes=trace.prefixes.in_order_of_use())


def between(trace: AnyTrace, start_s: float, end_s: float) -> AnyTrace:
    first, after_last = np.searchsorted(trace.arrival_s, [start_s, end_s])
    if first >= after_last:
        raise CascadeError(
            f"No request of {trace.name} arrives from {start_s:g} s to {end_s:g} s. It lasts {trace.duration_s:g} s."
        )
    return select(trace, np.arange(first, after_last))


def conversations(trace: Trace) -> Integers:
    return sessions.conversations_by_prefix(trace.prefixes) if trace.conversation is None else trace.conversation


def sampled(trace: AnyTrace, share: float, seed: int) -> AnyTrace:
    count = max(1, round(share * len(trace)))
    return select(trace, sessions.draw_conversations(conversations(trace), count, random_stream(seed, "sample")))


def load_factor(trace: Trace, qps: float) -> float:
    if trace.duration_s == 0:
        raise CascadeError("All the trace's requests arrive at once, so qps cannot scale it. Leave qps unset.")
    return qps * trace.duration_s / len(trace)


def with_poisson_arrivals(trace: AnyTrace, qps: float, seed: int) -> AnyTrace:
    """For a trace without arrivals. Delayed turns keep their delays, and the others spread over len / qps seconds."""
    assert trace.gaps_s is not None
    is_own = np.isnan(trace.gaps_s)
    starts = np.cumsum(random_stream(seed, "arrivals").exponential(size=np.count_nonzero(is_own)))
    arrival_s = np.full(len(trace), np.nan)
    arrival_s[is_own] = np.interp(starts, starts[[0, -1]], [0, len(trace) / qps])
    if trace.conversation is not None:
        arrival_s = sessions.with_delayed_turns(arrival_s, trace.gaps_s, trace.conversation)
    return in_arrival_order(replace(trace, arrival_s=arrival_s, gaps_s=None))


def random_stream(seed: int, purpose: str) -> np.random.Generator:
    if seed < 0:
        raise CascadeError(f"The seed must be at least 0, not {seed}.")
    return np.random.default_rng([seed, *purpose.encode()])


def with_lengths_scaled(trace: Trace, factor: float) -> Trace:
    """Shared prefixes shrink in step. No prompt or output falls below one token."""

    def scaled(tokens: Integers) -> Integers:
        return (tokens * factor).astype(np.int64)

    return replace(
        trace,
        input_tokens=np.maximum(1, scaled(trace.input_tokens)),
        output_tokens=np.maximum(1, scaled(trace.output_tokens)),
        prefixes=replace(trace.prefixes, end_tokens=scaled(trace.prefixes.end_tokens)),
        cached_tokens=None if trace.cached_tokens is None else np.floor(trace.cached_tokens * factor),
    )
