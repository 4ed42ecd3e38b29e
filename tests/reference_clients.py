"""The reference simulator's clients: who sends what when, who gives up, and what each of them saw.

With `arrivals: sessions`, a row's `session` names its session, `waits_for` has the chat ids of the replies that it
waits for, and `think_s` is its pause after the last of them. Otherwise every row is a session of one turn.
"""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from reference_records import Call, Job, make_calls

PARTS = ("queue", "restore", "preempt", "prefill", "transfer")


@dataclass(eq=False)
class Session:
    logged_s: float
    turns: list = field(default_factory=list)
    is_lost: bool = False
    has_client: bool = False
    pause_until_s: float = 0.0


@dataclass(eq=False)
class Turn:
    call: Call
    session: Session
    waits_for: list
    think_s: float  # if it waits for none, from its session's start
    tries: list = field(default_factory=list)
    due_s: float | None = None
    ended_s: float | None = None
    is_lost: bool = False

    @property
    def is_in_flight(self):
        return bool(self.tries) and self.ended_s is None


class Clients:
    def __init__(self, servers, rows):
        self.servers, self.scenario, self.seen = servers, servers.scenario, servers.seen
        self.plays_sessions = self.scenario.arrivals == "sessions"
        self.sends, self.timeouts, self.returns = {}, {}, {}  # when each is due: by turn, by turn and by session
        self.trace_rows, self.turns, self.unstarted = rows, [], []
        self.draw_sessions()
        if self.scenario.concurrency:
            for client in range(self.scenario.concurrency):
                self.start_next_session(client * ((self.scenario.ramp_s or 0) / self.scenario.concurrency))
        else:
            while self.start_next_session():
                pass

    def draw_sessions(self):
        """Another copy of the trace, whose first session starts one mean gap after the last of the copy before."""
        rows, copy = self.trace_rows, len(self.turns) // len(self.trace_rows)
        longest_s = math.inf if self.scenario.max_gap_s is None else self.scenario.max_gap_s
        sessions, by_id = {}, {}
        for row, call in zip(rows, make_calls(rows, self.servers.size, copy), strict=True):
            logged_s = row["timestamp"] - rows[0]["timestamp"]
            session = sessions.setdefault(row["session"] if self.plays_sessions else call, Session(logged_s))
            waits_for = [by_id[chat_id] for chat_id in row["waits_for"]] if self.plays_sessions else []
            think_s = min(row["think_s"] if waits_for else logged_s - session.logged_s, longest_s)
            by_id[row["chat_id"]] = turn = Turn(call, session, waits_for, think_s)
            session.turns.append(turn)
            self.turns.append(turn)
        self.unstarted = list(sessions.values())
        if copy:
            period_s = self.unstarted[-1].logged_s * len(sessions) / (len(sessions) - 1)
            for session in self.unstarted:
                session.logged_s += copy * period_s

    def events(self):
        timeouts = [(at, 1, turn.call.index, self.give_up, turn) for turn, at in self.timeouts.items()]
        returns = [(at, 2, each.turns[0].call.index, self.come_back, each) for each, at in self.returns.items()]
        return timeouts + returns + [(at, 3, turn.call.index, self.send, turn) for turn, at in self.sends.items()]

    def start_next_session(self, delay_s=0):
        """Returns whether there was one."""
        if not self.unstarted and self.scenario.run_s:
            self.draw_sessions()
        if not self.unstarted:
            return False
        session = self.unstarted.pop(0)
        session.has_client = self.scenario.concurrency is not None
        start_s = self.servers.now if session.has_client else session.logged_s / (self.scenario.load or 1)
        for turn in session.turns:
            if not turn.waits_for:
                self.plan(turn, start_s + (turn.think_s + delay_s))
        return start_s <= (self.scenario.run_s or math.inf)

    def come_back(self, session):
        del self.returns[session]
        self.start_next_session()

    def plan(self, turn, due_s):
        if due_s > (self.scenario.run_s or math.inf):
            self.seen["cut in mid-session"] += bool(turn.waits_for)
        else:
            turn.due_s = self.sends[turn] = due_s

    def send(self, turn):
        del self.sends[turn]
        if turn.session.is_lost and not turn.tries:
            self.seen["unsent"] += 1
            self.end(turn, is_lost=True)
            return
        turn.tries.append(job := Job(**vars(turn.call), arrival_s=self.servers.now))
        self.servers.arrive(job)
        self.seen["drawn again"] += job.index >= len(self.trace_rows)
        if job.phase == "rejected":
            if job.shed or self.plays_sessions:
                turn.session.pause_until_s = max(turn.session.pause_until_s, job.deadline_s)
            self.end(turn, is_lost=True)
        elif self.scenario.timeout_s:
            self.timeouts[turn] = job.arrival_s + self.scenario.timeout_s
            self.seen["retried elsewhere"] += job.machine is not turn.tries[0].machine

    def give_up(self, turn):
        del self.timeouts[turn]
        if turn.tries[-1].token_times:
            return
        self.servers.abort(turn.tries[-1])
        if (retries := len(turn.tries) - 1) < self.scenario.retries:
            self.sends[turn] = self.servers.now + min(0.5 * 2**retries, 8)
        else:
            self.seen["out of retries"] += retries > 0
            self.end(turn, is_lost=True)

    def answered(self, job):
        turn = self.turns[job.index]
        is_too_late = job.token_times[0] - turn.due_s > max(60, 3 * self.scenario.slo[job.class_name].ttft_s)
        self.seen["lost by lateness"] += is_too_late
        self.seen["served on a retry"] += len(turn.tries) > 1
        self.end(turn, is_lost=is_too_late or job.phase == "rejected")

    def end(self, turn, is_lost):
        session, now = turn.session, self.servers.now
        turn.ended_s, turn.is_lost = now, is_lost
        session.is_lost |= is_lost
        followers = [later for later in session.turns if turn in later.waits_for]
        self.seen["fork"] += len(followers) > 1
        for later in followers:
            if all(earlier.ended_s is not None for earlier in later.waits_for):
                self.seen["join"] += len(later.waits_for) > 1
                self.plan(later, now + later.think_s)
        in_flight = any(other.is_in_flight for other in session.turns)
        self.seen["lost with turns in flight"] += is_lost and in_flight
        is_over = not in_flight if session.is_lost else all(other.ended_s is not None for other in session.turns)
        if is_over and session.has_client:
            session.has_client, self.returns[session] = False, max(now, session.pause_until_s)
            self.seen["client left a lost session"] += any(other.ended_s is None for other in session.turns)

    def rows(self):
        """In the columns of `Result.requests`, by index."""
        return {
            turn.call.index: as_row(turn) | self.servers.more_columns(turn.tries)
            for turn in self.turns
            if turn.due_s is not None
        }


def as_row(turn):
    job = turn.tries[-1] if turn.tries else Job(**vars(turn.call), arrival_s=turn.due_s, phase="unsent")
    times, parts = job.token_times, job.parts + Counter(queue=job.arrival_s - turn.due_s)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    return {
        "arrival_s": turn.due_s,
        "end_s": turn.ended_s,
        "instance": job.machine.index // job.machine.ranks if times else None,
        "budget_s": job.budget_s if times else None,
        "ttft_s": times[0] - turn.due_s if times else None,
        "tpot_s": sum(gaps) / len(gaps) if gaps else None,
        "max_token_gap_s": max(gaps, default=None),
        **{f"{part}_s": parts[part] if times else None for part in PARTS},
        **dict(zip(("hbm_tokens", "dram_tokens", "nvme_tokens"), job.hits if times else (0, 0, 0), strict=True)),
        "generated_tokens": len(times),
        "was_in_tier2": any(each.was_in_tier2 for each in turn.tries),
        "all_preemptions": job.preemptions,
        "failure": {"finished": None, "aborted": "timeout"}.get(job.phase, job.phase),
        "shed": job.shed,
        "wasted_tokens": sum(max(0, each.furthest - sum(each.hits)) for each in turn.tries if not each.token_times),
        "lost": turn.is_lost,
        "retries": max(0, len(turn.tries) - 1),
    }
