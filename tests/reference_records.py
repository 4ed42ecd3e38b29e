"""The reference simulator's requests and machines, and how it reads them from a trace's raw rows."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from reference_cache import Hbm, Link, Node

HASH_BLOCK = 16


@dataclass(eq=False)
class Call:
    """What a client asks for."""

    index: int
    input_tokens: int
    output_tokens: int
    hashed: list  # the blocks of its prompt that have hashes
    path: list  # those, and then blocks of its own for all else
    final_path: list  # as the next turn knows them, if there is one
    class_name: str
    tenant: str
    own_blocks: set  # of its path, those that no other call has


@dataclass(eq=False)
class Job(Call):
    """One try at a call, as the server knows it."""

    arrival_s: float
    phase: str = "arriving"
    machine: object = None
    tier: int | None = None
    admitted: bool = False
    admitted_s: float | None = None
    protected: bool = False
    has_sat_out: bool = False
    was_in_tier2: bool = False
    shed: bool = False
    is_handed_off: bool = False  # from the end of its prefill on a prefill pool to its first token
    handoff_s: float = 0.0  # as predicted
    sender: object = None
    transferred: int = 0
    computed: int = 0
    junction: int = 0
    furthest: int = 0
    preemptions: int = 0
    budget_s: float | None = None
    hits: tuple = (0, 0, 0)
    token_times: list = field(default_factory=list)
    parts: Counter = field(default_factory=Counter)

    @property
    def prefill_tokens(self):
        return self.input_tokens + len(self.token_times)

    @property
    def due_s(self):
        """When its prefill must end."""
        return self.deadline_s - self.handoff_s

    @property
    def context(self):
        return self.prefill_tokens - 1


@dataclass(eq=False)
class Machine:
    index: int
    node: Node
    hbm: Hbm
    link: Link
    ranks: int  # of its instance
    jobs: list = field(default_factory=list)
    decodes: list = field(default_factory=list)
    chunks: dict = field(default_factory=dict)
    awaiting_pull: list = field(default_factory=list)
    steps: int = 0
    is_stepping: bool = False
    due_s: float = math.inf
    ends_s: float = 0.0
    compute_from_s: float = 0.0
    credit: float = 0.0
    routed: int = 0

    @property
    def contexts(self):
        return [job.context for job in self.decodes]

    @property
    def batch(self):
        """The decodes' contexts, and each chunk's context and tokens. A pulled prompt's last token is a decode."""
        pulled = [job.computed for job in self.chunks if job.is_handed_off]
        return self.contexts + pulled, [
            (job.computed, new) for job, new in self.chunks.items() if not job.is_handed_off
        ]

    def having(self, *phases):
        return [job for job in self.jobs if job.phase in phases]

    def charge(self, now, until):
        """Charge the interval to what each request without a first token is doing."""
        for job in (job for job in self.jobs if not job.token_times):
            moving = "preempt" if job.preemptions else "restore"
            if job.is_handed_off:
                computing = min(until, max(now, self.compute_from_s)) if job in self.chunks else until
                job.parts["transfer"] += computing - now
                job.parts["prefill"] += until - computing
                job.parts["decode_wait"] += (until - now) * (job.phase in ("waiting", "joining"))
            elif job.phase in ("staging", "loading"):
                job.parts[moving] += until - now
            elif job.phase in ("waiting", "joining"):
                job.parts["preempt" if job.preemptions else "queue"] += until - now
            else:
                loaded = min(until, max(now, job.loaded_s))
                computing = min(until, max(loaded, self.compute_from_s)) if job in self.chunks else until
                redone = min(1, max(0, job.furthest - job.computed) / self.chunks.get(job, 1))
                job.parts[moving] += loaded - now
                job.parts["queue"] += computing - loaded
                job.parts["preempt"] += (until - computing) * redone
                job.parts["prefill"] += (until - computing) * (1 - redone)

    def backlog(self, leaving_out=()):
        """The tokens that it has yet to prefill."""
        counted = [job for job in self.jobs if job.phase != "decoding" and job not in leaving_out]
        return sum(job.prefill_tokens - job.computed for job in counted)


def run_ends(rows, size):
    """The blocks at which prompts part ways, or at which one or its reply ends: the only places for a state."""
    paths = list(zip(make_calls(rows, HASH_BLOCK, 0), make_calls(rows, size, 0), strict=True))
    following = defaultdict(set)
    for fine, _ in paths:
        for path in (fine.hashed, [block for block in fine.final_path if block[0] != "own"]):
            for block, after in zip(path, [*path[1:], None], strict=False):
                following[block] |= {after, "end"} if after is None else {after}
    return {
        call.hashed[(at + 1) * HASH_BLOCK // size - 1]
        for fine, call in paths
        for at, block in enumerate(fine.hashed)
        if len(following[block]) > 1 and (at + 1) * HASH_BLOCK >= size
    }


def make_calls(rows, size, copy):
    """No two copies of the rows share a block."""

    def hashed_blocks(row, tokens):
        ends = range(size, tokens // HASH_BLOCK * HASH_BLOCK + 1, size)
        return [(copy, end, *row["hash_ids"][: math.ceil(end / HASH_BLOCK)]) for end in ends]

    calls = []
    for index, row in enumerate(rows, copy * len(rows)):
        total = row["input_length"] + row["output_length"]
        hashed = hashed_blocks(row, row["input_length"])
        path = final_path = hashed + [("own", index, at) for at in range(len(hashed), total // size)]
        follow_up = next((other for other in rows if other["parent_chat_id"] == row["chat_id"]), None)
        if follow_up and total > HASH_BLOCK:
            final_path = hashed_blocks(follow_up, total - 1)
        lengths, names = (row["input_length"], row["output_length"]), (row["class"], row.get("tenant", row["class"]))
        calls.append(Call(index, *lengths, hashed, path, final_path, *names, set()))
    users = Counter(block for call in calls for block in {*call.path, *call.final_path})
    for call in calls:
        call.own_blocks = {block for block in call.path if users[block] == 1}
    return calls
