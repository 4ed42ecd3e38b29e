"""Every decision, as Prometheus metrics and as a row of the decision log."""

import threading
import time
from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from cascade.live.config import FALLBACKS, Config
from cascade.live.decisions import DecisionLog
from cascade.live.exposition import Exposition
from cascade.live.hook.tickets import Roster, Ticket
from cascade.records import RESUMING, TIER_2, UNPLACED

_PUBLISH_EVERY_S = 0.5
_BUDGETS_S = (-10, -1, 0, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_RATIOS = (0.25, 0.5, 0.67, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 4)


class Observer:
    """The engine's thread only counts; a thread of its own does the writing."""

    def __init__(self, config: Config, roster: Roster, engine_index: int, settings: Mapping[str, int]) -> None:
        self._roster = roster
        self._log = DecisionLog(config.decision_log, engine_index) if config.decision_log else None
        registry, engine = CollectorRegistry(), str(engine_index)
        self._exposition = Exposition(registry, engine_index)
        self._closed = threading.Event()

        def counters(name: str, text: str, label: str, values: tuple[str, ...]) -> dict[str, Counter]:
            family = Counter(f"cascade:{name}", text, ["engine", label], registry=registry)
            return {value: family.labels(engine, value) for value in values}

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(
                f"cascade:{name}", text, ["engine", *labels], registry=registry, multiprocess_mode="mostrecent"
            )

        def by_class(name: str, text: str, buckets: tuple[float, ...]) -> dict[str, Histogram]:
            family = Histogram(f"cascade:{name}", text, ["engine", "class"], registry=registry, buckets=buckets)
            return {class_name: family.labels(engine, class_name) for class_name in config.slo}

        classes = tuple(config.slo)
        info = gauge("info", "The policy, and vLLM's settings as the hook sees them.", "policy", *settings)
        info.labels(engine, config.policy, *settings.values()).set(1)
        sizes = gauge("tier_requests", "Requests waiting or prefilling.", "tier")
        self._sizes = sizes.labels(engine, "1"), sizes.labels(engine, "2")
        self._budgets = by_class("budget_seconds", "The latency budget on arrival.", _BUDGETS_S)
        self._errors = by_class("estimate_ratio", "Measured prefill time over its estimate.", _RATIOS)
        self._answers = counters("first_tokens", "Requests that got a first token.", "class", classes)
        self._late = counters("late_first_tokens", "Those of them that missed their target.", "class", classes)
        self._demotions = counters("demotions", "Moves to Tier-2, on arrival too.", "class", classes)
        self._promotions = counters("promotions", "Moves back to Tier-1.", "class", classes)
        self._fallbacks = counters("fallbacks", "Requests whose class or target was not as asked.", "reason", FALLBACKS)
        self._preemptions = counters("preemptions", "Evictions from HBM.", "phase", ("prefill", "decode"))
        self._restored = counters("restored_tokens", "Tokens loaded from LMCache.", "tier", ("dram", "nvme"))
        self._recomputed = counters("recomputed_tokens", "Tokens computed again.", "reason", ("budget", "preemption"))

    def start(self) -> None:
        self._thread = threading.Thread(target=self._publish, name="cascade", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def capped(self, ticket: Ticket) -> None:
        self._record("restore", ticket)

    def arrived(self, ticket: Ticket) -> None:
        self._budgets[ticket.class_name].observe(ticket.budget_s)
        if ticket.fallback:
            self._fallbacks[ticket.fallback].inc()
        if ticket.tier == TIER_2:
            self._demotions[ticket.class_name].inc()
        self._record("arrive", ticket)

    def moved(self, ticket: Ticket) -> None:
        is_demotion = ticket.tier == TIER_2
        (self._demotions if is_demotion else self._promotions)[ticket.class_name].inc()
        self._record("demote" if is_demotion else "promote", ticket)

    def admitted(self, ticket: Ticket) -> None:
        if ticket.dram_tokens or ticket.nvme_tokens:
            self._restored["dram"].inc(ticket.dram_tokens)
            self._restored["nvme"].inc(ticket.nvme_tokens)
        if ticket.recomputed_tokens:
            self._recomputed["preemption" if ticket.preemptions else "budget"].inc(ticket.recomputed_tokens)
        self._record("admit", ticket)

    def preempted(self, ticket: Ticket) -> None:
        self._preemptions["decode" if ticket.tier == RESUMING else "prefill"].inc()
        self._record("preempt", ticket)

    def answered(self, ticket: Ticket) -> None:
        self._answers[ticket.class_name].inc()
        if self._roster.now_s > ticket.deadline_s:
            self._late[ticket.class_name].inc()
        if not ticket.preemptions:  # else the estimate is of only the last part
            self._errors[ticket.class_name].observe(ticket.prefill_s / ticket.estimate_s)
        self._record("first_token", ticket)

    def aborted(self, ticket: Ticket) -> None:
        self._record("abort", ticket)

    def _record(self, event: str, ticket: Ticket) -> None:
        if self._log:
            tier = None if ticket.tier == UNPLACED else ticket.tier
            waited_s = self._roster.now_s - ticket.arrival_s
            self._log.add(ticket, time.time(), event, tier, waited_s, self._roster.budget_left_s(ticket))

    def _publish(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closed.is_set()
            for gauge, size in zip(self._sizes, self._roster.tier_sizes(), strict=True):
                gauge.set(size)
            self._exposition.publish()
            if self._log:
                self._log.flush()
            self._closed.wait(_PUBLISH_EVERY_S)
