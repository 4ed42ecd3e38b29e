"""Which turns of a session wait for which, and for how long: as the file states it, or as its times show."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cascade.traces.prefix_tree import Integers
from cascade.traces.sessions import NO_TURN, Floats, assumed_latency_s, previous_turns, with_delayed_turns

_CLOCK_TICK_S = 1.0  # many logs round their times to this, so that one turn seems to overlap the next

Flags = NDArray[np.bool_]


class Logged(Protocol):
    """The fields of a Trace that tell of its turns. It is not imported, since it links its own before it is retimed."""

    @property
    def arrival_s(self) -> Floats: ...
    @property
    def input_tokens(self) -> Integers: ...
    @property
    def output_tokens(self) -> Integers: ...
    @property
    def conversation(self) -> Integers | None: ...
    @property
    def agent(self) -> Integers | None: ...
    @property
    def waits(self) -> Integers | None: ...
    @property
    def gaps_s(self) -> Floats | None: ...
    @property
    def think_s(self) -> Floats | None: ...
    @property
    def latency_s(self) -> Floats | None: ...


class Turns(NamedTuple):
    waits: Integers  # rows of a request, and one that waits for its reply
    think_s: Floats  # by request: from the last of the replies that it waits for; 0 if it waits for none
    logged_s: Floats  # by request: when it was sent in the log. Without start times, every session starts at 0
    assumed: int  # how many of the think times rest on an assumed latency


def link_turns(trace: Logged) -> Turns:
    count, sent_s = len(trace.arrival_s), _logged_times_s(trace)
    stated_s, latency_s = (
        np.full(count, np.nan) if each is None else each for each in (trace.think_s, trace.latency_s)
    )
    if trace.waits is not None:
        waits, is_stated = trace.waits, ~np.isnan(stated_s)
    elif trace.conversation is None:
        waits, is_stated = np.empty((0, 2), np.int64), np.zeros(count, bool)
    else:
        agent = np.zeros(count, np.int64) if trace.agent is None else trace.agent
        waits, is_stated = _waits_by_time(trace.conversation, agent, sent_s, latency_s, ~np.isnan(stated_s))

    earlier, later = waits.T
    is_unknown = np.isnan(latency_s)
    ended_s = sent_s + np.where(is_unknown, assumed_latency_s(trace.input_tokens, trace.output_tokens), latency_s)
    last_reply_s = np.full(count, -np.inf)
    np.maximum.at(last_reply_s, later, ended_s[earlier])
    think_s = np.where(is_stated, stated_s, np.maximum(0, sent_s - last_reply_s))
    assumed = len(np.unique(later[is_unknown[earlier] & ~is_stated[later]]))
    return Turns(waits, np.where(last_reply_s > -np.inf, think_s, 0.0), sent_s, assumed)


def wait_counts(waits: Integers, requests: int) -> Integers:
    """How many replies each request waits for."""
    return np.bincount(waits[:, 1], minlength=requests)


def _logged_times_s(trace: Logged) -> Floats:
    if trace.gaps_s is None or trace.conversation is None:
        return trace.arrival_s
    return with_delayed_turns(np.where(np.isnan(trace.gaps_s), 0.0, np.nan), trace.gaps_s, trace.conversation)


def _waits_by_time(
    session: Integers, agent: Integers, sent_s: Floats, latency_s: Floats, has_think_time: Flags
) -> tuple[Integers, Flags]:
    """A request waits for the last reply that its agent had when it was sent, or failing that the main agent's.

    A reply that this leaves unused, such as a subagent's last, is awaited by the next request in the same way.
    Also returns where a stated think time applies: it runs from the agent's own last reply, through any other wait.
    """
    requests, is_main = np.arange(len(session)), agent == 0
    thread = np.unique(session, return_inverse=True)[1] * (agent.max() + 1) + agent
    ended_s = sent_s + np.nan_to_num(latency_s)
    previous = previous_turns(thread, requests)
    is_rounding = ended_s[previous] - sent_s < np.minimum(_CLOCK_TICK_S, latency_s[previous] / 2)
    follows = (previous != NO_TURN) & (has_think_time | is_rounding)
    ended_s[previous[follows]] = np.minimum(ended_s[previous], sent_s)[follows]

    own_before, own_after = _neighbours(thread, np.ones_like(is_main), sent_s, ended_s)
    main_before, main_after = (
        (own_before, own_after) if is_main.all() else _neighbours(session, is_main, sent_s, ended_s)
    )
    before = np.where(own_before == NO_TURN, main_before, own_before)
    # A parent that went on with other turns meanwhile was not waiting for its subagent.
    _, firsts, thread_number = np.unique(thread, return_index=True, return_inverse=True)
    was_idle = own_before[main_after] < firsts[thread_number]
    after = np.where((own_after == NO_TURN) & was_idle, main_after, own_after)
    after[own_before[own_before != NO_TURN]] = NO_TURN
    waits = np.concatenate([np.column_stack([before, requests]), np.column_stack([requests, after])])
    waits = waits[(waits != NO_TURN).all(axis=1)]
    is_plain = (own_before != NO_TURN) & (wait_counts(waits, len(session)) == 1)
    return waits, has_think_time & is_plain


def _neighbours(group: Integers, counts: Flags, sent_s: Floats, ended_s: Floats) -> tuple[Integers, Integers]:
    """Among its group's requests that count: the last that ended before each was sent, and the first sent after it."""
    # Event 2i sends request i, and event 2i + 1 ends it. The sort is stable, so ties stay in the order of the file.
    events = np.lexsort((np.column_stack([sent_s, ended_s]).ravel(), np.repeat(group, 2)))
    request, is_end = events // 2, events % 2 == 1

    def last_seen(request: Integers, is_seen: Flags) -> Integers:
        place = np.maximum.accumulate(np.where(is_seen & counts[request], np.arange(len(request)), NO_TURN))
        found = np.where((place != NO_TURN) & (group[request[place]] == group[request]), request[place], NO_TURN)
        by_request = np.empty(len(group), np.int64)
        by_request[request[~is_seen]] = found[~is_seen]
        return by_request

    return last_seen(request, is_end), last_seen(request[::-1], ~is_end[::-1])
