"""What the router and the replicas share: the policy, the KV manager, and the clients."""

from collections.abc import Callable
from typing import Any

import numpy as np
from vidur.events import RequestArrivalEvent

from cascade.backends.experiment import Experiment
from cascade.backends.native.state import new_cluster
from cascade.backends.vidur.entities import Job
from cascade.progress import Progress


class Cluster:
    post: Callable[[Any], None]  # puts an event in Vidur's queue

    def __init__(self, experiment: Experiment, report: Progress) -> None:
        # The native engine's empty tables, so that both backends start from the same records and report the same.
        self.tables = tables = new_cluster(experiment)
        self.state, self.kv, self.ranks, self.instances = tables.state, tables.kv, tables.ranks, tables.instances
        self.hooks, self.blocking_restore = experiment.hooks, experiment.scenario.blocking_restore
        self.jobs: list[Job] = []  # as they are sent
        self._clients, self._report, self._ended = experiment.scenario.concurrency, report, 0

    def first_jobs(self) -> list[Job]:
        count = len(self.tables.requests)
        return [self._next_job() for _ in range(min(count, self._clients or count))]

    def end(self, job: Job, phase: int, now_s: float) -> None:
        """A closed-loop client then sends its next request."""
        job.ledger.phase, job.ledger.last_token_s, job.ledger.max_token_gap_s = phase, now_s, job.max_token_gap_s
        job.ledger.first_token_s = job.prefill_completed_at if job.scheduled else np.nan
        self._ended += 1
        if len(self.jobs) < len(self.tables.requests):
            record = self.tables.requests[len(self.jobs)]
            record.arrival_s, record.deadline_s = now_s, record.deadline_s + now_s
            self.post(RequestArrivalEvent(now_s, self._next_job()))

    def report(self) -> None:
        self._report(self._ended)

    def _next_job(self) -> Job:
        tables, index = self.tables, len(self.jobs)
        self.jobs.append(Job(tables.requests[index], tables.ledgers[index], tables.kv.claims[index]))
        return self.jobs[-1]
