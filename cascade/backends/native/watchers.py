"""Looking at the engine between slices of a run."""

import math
from typing import Any, Protocol

import numpy as np
import polars as pl

from cascade.backends.cluster.state import PREFILL, RECEIVING, SENDING, Cluster, Event, Pools
from cascade.compiler import new_table
from cascade.errors import CascadeError
from cascade.kv.state import DRAM, HBM, NVME, REMOTE
from cascade.records import NOBODY, Floats

_LOG_ROWS = 1_000_000
_MOST_EVENTS = 20_000_000
_SAMPLES = 120
_BUSY = ("prefill_pool", "dram_link", "nvme_link", "remote_link", "sending", "receiving")


class Watcher(Protocol):
    def prepare(self, pools: Pools) -> Pools:
        """Start afresh: a run that is short of sessions begins again with more."""

    def look(self, pools: Pools, events: int) -> int:
        """Called after a slice of so many events. Returns the most that the next slice may have."""


class EventLog:
    """Of one request and those beside it on its instance; or else of every request, in a window of time."""

    def __init__(self, *, followed: int = NOBODY, from_s: float = 0.0, until_s: float = math.inf) -> None:
        self._settings = followed, from_s, until_s
        self._parts: list[pl.DataFrame] = []

    @property
    def table(self) -> pl.DataFrame:
        return pl.concat(self._parts)

    def prepare(self, pools: Pools) -> Pools:
        self._parts.clear()
        recorder, events = pools.decode.recorder, new_table(Event, _LOG_ROWS)
        recorder.followed, recorder.from_s, recorder.until_s = self._settings
        return Pools(*(pool._replace(events=events) for pool in pools))

    def look(self, pools: Pools, events: int) -> int:
        cluster = pools.decode
        written, cluster.recorder.events = cluster.recorder.events, 0
        if written > _LOG_ROWS or written + sum(map(len, self._parts)) > _MOST_EVENTS:
            raise CascadeError("There are too many events to keep. Choose a shorter window, or a shorter duration_s.")
        rows = np.asarray(cluster.events)[:written]
        self._parts.append(pl.DataFrame({name: rows[name].copy() for name in rows.dtype.names or ()}))
        # One event of the engine can write a row for every prefill in a batch.
        return max(1, min(_LOG_ROWS // 20, events * _LOG_ROWS // (4 * written + 1)))


class Sampler:
    """Queues, pools and links, about 120 times in the window of arrivals, and ever more sparsely after it."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s

    @property
    def table(self) -> pl.DataFrame:
        """Counts and shares at each moment; and for `_BUSY`, the share of the time since the sample before."""
        table = pl.DataFrame(self._rows, infer_schema_length=None)
        table = table.with_columns((pl.col(_BUSY).diff() / pl.col("time_s").diff()).fill_null(0))
        return table.with_columns(handoff_link=pl.max_horizontal("sending", "receiving")).drop("sending", "receiving")

    def prepare(self, pools: Pools) -> Pools:
        self._rows = [_sample(pools, 0.0)]
        self._looked_s = 0.0
        return pools

    def look(self, pools: Pools, events: int) -> int:
        cluster, sampled_s = pools.decode, self._rows[-1]["time_s"]
        now_s = float(cluster.clock.now_s)
        interval_s = max(self._window_s, now_s) / _SAMPLES
        if now_s > sampled_s and (now_s >= sampled_s + interval_s / 2 or cluster.clock.ended == len(cluster.requests)):
            self._rows.append(_sample(pools, now_s))
        # Each slice takes the GIL, so aim at one for each sample.
        passed_s, self._looked_s = now_s - self._looked_s, now_s
        return max(1, int(events * min(2, interval_s / passed_s if passed_s else 2)))


def _sample(pools: Pools, now_s: float) -> dict[str, float]:
    prefill, decode = pools
    has_two, ranks = prefill.role == PREFILL, len(prefill.instances)
    nodes = math.ceil(ranks / prefill.kv.settings.instances_per_node)
    links, handoffs, workers = map(np.asarray, (prefill.kv.links, decode.handoff_links, prefill.workers))
    tiers_s, handoffs_s = (_spent_s(each["busy_s"], each["free_at_s"], now_s) for each in (links, handoffs))
    return {
        "time_s": now_s,
        "waiting": _waiting(decode) + (_waiting(prefill) if has_two else 0),
        "hbm": _held_share(decode),
        "hbm_cached": _filled_share(prefill, HBM, ranks),
        "dram": _filled_share(prefill, DRAM, nodes),
        "nvme": _filled_share(prefill, NVME, nodes),
        "decode_pool": _decoding_share(decode),
        "prefill_pool": _spent_s(workers["busy_s"], workers["ends_s"], now_s) / ranks if has_two else 0.0,
        "dram_link": tiers_s[DRAM] / ranks,
        "nvme_link": tiers_s[NVME] / nodes,
        "remote_link": tiers_s[REMOTE] / nodes,
        "sending": handoffs_s[SENDING] / ranks,
        "receiving": handoffs_s[RECEIVING] / len(decode.instances),
    }


def _spent_s(busy_s: Floats, ends_s: Floats, now_s: float) -> Any:
    """A transfer or a step is booked whole when it is queued, so take off what still lies ahead."""
    return (busy_s - np.maximum(0, ends_s - now_s)).sum(axis=-1)


def _waiting(pool: Cluster) -> int:
    instances = np.asarray(pool.instances)
    return int((instances["unfinished_requests"] - instances["decodes"] - instances["prefills"]).sum())


def _decoding_share(pool: Cluster) -> float:
    """Of its batch slots or of its HBM, whichever is fuller. What pulls hold is left out: that is the links' doing."""
    instances = np.asarray(pool.instances)
    contexts = instances["decode_context_tokens"].mean() / pool.scheduler.state.hbm_tokens
    return float(max(instances["decodes"].mean() / pool.timing.max_batch_size, min(contexts, _held_share(pool))))


def _filled_share(pool: Cluster, tier: int, owners: int) -> float:
    """Idle prefixes count too. NaN for a tier that is off."""
    caches = np.asarray(pool.kv.caches)[tier, :owners]
    blocks = sum(caches[f"{kind}_blocks"].sum() for kind in ("pinned", "held", "evictable"))
    return float(blocks / capacity) if (capacity := caches["capacity_blocks"].sum()) else math.nan


def _held_share(pool: Cluster) -> float:
    hbm = np.asarray(pool.kv.caches)[HBM]
    return float(hbm["pinned_blocks"].sum() / hbm["capacity_blocks"].sum())
