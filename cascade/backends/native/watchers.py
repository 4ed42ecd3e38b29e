"""Looking at the engine between slices of a run."""

import math
from typing import Protocol

import numpy as np
import polars as pl

from cascade.backends.cluster.state import Cluster, Event
from cascade.compiler import new_table
from cascade.errors import CascadeError
from cascade.kv.state import DRAM, HBM, NVME, REMOTE
from cascade.records import NOBODY

_LOG_ROWS = 1_000_000
_MOST_EVENTS = 20_000_000
_SAMPLES = 120


class Watcher(Protocol):
    def prepare(self, cluster: Cluster) -> Cluster:
        """Start afresh: a run that is short of sessions begins again with more."""

    def look(self, cluster: Cluster, events: int) -> int:
        """Called after a slice of so many events. Returns the most that the next slice may have."""


class EventLog:
    """Of one request and those beside it on its instance; or else of every request, in a window of time."""

    def __init__(self, *, followed: int = NOBODY, from_s: float = 0.0, until_s: float = math.inf) -> None:
        self._settings = followed, from_s, until_s
        self._parts: list[pl.DataFrame] = []

    @property
    def table(self) -> pl.DataFrame:
        return pl.concat(self._parts)

    def prepare(self, cluster: Cluster) -> Cluster:
        self._parts.clear()
        cluster.recorder.followed, cluster.recorder.from_s, cluster.recorder.until_s = self._settings
        return cluster._replace(events=new_table(Event, _LOG_ROWS))

    def look(self, cluster: Cluster, events: int) -> int:
        written, cluster.recorder.events = cluster.recorder.events, 0
        if written > _LOG_ROWS or written + sum(map(len, self._parts)) > _MOST_EVENTS:
            raise CascadeError("There are too many events to keep. Choose a shorter window, or a shorter duration_s.")
        rows = np.asarray(cluster.events)[:written]
        self._parts.append(pl.DataFrame({name: rows[name].copy() for name in rows.dtype.names or ()}))
        # One event of the engine can write a row for every prefill in a batch.
        return max(1, min(_LOG_ROWS // 20, events * _LOG_ROWS // (4 * written + 1)))


class Sampler:
    """Queue, HBM and link use, about 120 times in the window of arrivals, and ever more sparsely after it."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s

    @property
    def table(self) -> pl.DataFrame:
        links = ["dram_link", "nvme_link", "remote_link"]
        table = pl.DataFrame(self._rows, ["time_s", "waiting", "hbm", *links], orient="row")
        return table.with_columns((pl.col(links).diff() / pl.col("time_s").diff()).fill_null(0))

    def prepare(self, cluster: Cluster) -> Cluster:
        self._rows = [(0.0, 0, 0.0, 0.0, 0.0, 0.0)]
        self._looked_s = 0.0
        return cluster

    def look(self, cluster: Cluster, events: int) -> int:
        now_s = float(cluster.clock.now_s)
        interval_s = max(self._window_s, now_s) / _SAMPLES
        if now_s > self._rows[-1][0] and (
            now_s >= self._rows[-1][0] + interval_s / 2 or cluster.clock.ended == len(cluster.requests)
        ):
            self._rows.append(_sample(cluster, now_s))
        # Each slice takes the GIL, so aim at one for each sample.
        passed_s, self._looked_s = now_s - self._looked_s, now_s
        return max(1, int(events * min(2, interval_s / passed_s if passed_s else 2)))


def _sample(cluster: Cluster, now_s: float) -> tuple[float, int, float, float, float, float]:
    """Requests not admitted, the share of HBM that the others hold, and the links' mean busy times so far."""
    instances, hbm, links = (
        np.asarray(cluster.instances),
        np.asarray(cluster.kv.caches)[HBM],
        np.asarray(cluster.kv.links),
    )
    waiting = int((instances["unfinished_requests"] - instances["decodes"] - instances["prefills"]).sum())
    # A transfer is booked whole when it is queued, so take off what still lies ahead.
    busy_s = (links["busy_s"] - np.maximum(0, links["free_at_s"] - now_s)).sum(axis=1)
    nodes = math.ceil(len(instances) / cluster.kv.settings.instances_per_node)
    held = float(hbm["pinned_blocks"].sum() / hbm["capacity_blocks"].sum())
    return now_s, waiting, held, busy_s[DRAM] / len(instances), busy_s[NVME] / nodes, busy_s[REMOTE] / nodes
