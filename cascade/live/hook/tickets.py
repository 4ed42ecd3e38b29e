"""What the hook knows of a request, and the line in which requests wait for their first token."""

from bisect import bisect_left, insort
from typing import NamedTuple

from vllm.v1.request import Request as VllmRequest

from cascade.live.config import Choice, ClassFacts
from cascade.records import TIER_2, UNPLACED, Request

_START_OF_TIER_2 = ((TIER_2,),)


class Rank(NamedTuple):
    """Lowest first, as in the simulator's queues."""

    tier: int
    group: float
    key: float
    serial: int


class Ticket(Request):
    """The record that a policy sees, as plain attributes, and the hook's own notes."""

    rank: Rank

    def __init__(
        self, request: VllmRequest, serial: int, arrival_s: float, choice: Choice, of_class: ClassFacts
    ) -> None:
        self.request, self.request_id, self.serial = request, request.request_id, serial
        self.class_name, self.ttft_target_s, self.fallback = choice
        self.arrival_s, self.deadline_s = arrival_s, arrival_s + choice.ttft_s
        self.input_tokens = self.prefill_tokens = request.num_tokens
        self.index, self.tier = serial % 2**31, UNPLACED
        self.budget_s = self.estimate_s = self.admitted_s = self.memory = 0.0
        self.class_index = self.tenant_index = of_class.number
        self.tpot_target_s = of_class.tpot_s
        self.computed_tokens = self.chunk_tokens = self.generated_tokens = self.preemptions = 0
        self.is_admitted = self.has_ended = False

        self.reviewed_in = 0  # the last step that asked for its tier
        self.is_protected = False  # it has had a turn on Tier-2's share
        self.was_in_tier2 = False
        self.reached_tokens = 0  # the furthest that it came before a preemption

        # The last restore decision: the prefixes known to be in DRAM and in either tier, and the cap.
        self.in_dram_tokens = self.cached_tokens = self.limit_tokens = 0
        # The last admission: where the reused prefix came from, and the rest of what had been computed before.
        self.hbm_tokens = self.dram_tokens = self.nvme_tokens = self.recomputed_tokens = 0

        self.restoring_since_s: float | None = None
        self.preempted_at_s: float | None = None
        self.first_token_s = self.restore_s = self.preempt_s = self.prefill_s = 0.0


class Line:
    """The waiting tickets of all tiers, in order of rank. A ticket's rank may not change while it is here."""

    def __init__(self) -> None:
        self._entries: list[tuple[Rank, Ticket]] = []
        self._members: set[Ticket] = set()

    def join(self, ticket: Ticket) -> None:
        self._members.add(ticket)
        insort(self._entries, (ticket.rank, ticket))

    def leave(self, ticket: Ticket) -> None:
        if ticket in self._members:
            self._members.remove(ticket)
            del self._entries[bisect_left(self._entries, (ticket.rank,))]

    @property
    def first(self) -> Ticket | None:
        return self._entries[0][1] if self._entries else None

    @property
    def oldest_in_tier2(self) -> Ticket | None:
        position = bisect_left(self._entries, _START_OF_TIER_2)
        return self._entries[position][1] if position < len(self._entries) else None

    @property
    def sizes(self) -> tuple[int, int]:
        """Ahead of Tier-2, and in it. Safe to read from another thread."""
        entries = self._entries.copy()
        ahead = bisect_left(entries, _START_OF_TIER_2)
        return ahead, len(entries) - ahead
