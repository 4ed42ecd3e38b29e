"""A watcher that sees where a session's KV lies between its turns."""

import math
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cascade.backends.cluster.state import Cluster, Pools
from cascade.kv.state import TIERS
from cascade.traces.prefix_tree import NO_RUN, Integers

PLACES = ("hbm_tokens", "dram_tokens", "nvme_tokens", "gone_tokens")

_LOOK_EVERY_S = 0.5
_MOST_LOOKS_A_GAP = 50
_EVENTS_A_SLICE = 100_000


class Gap(NamedTuple):
    """From the end of an agent's reply to its next turn."""

    turn: int
    request: int  # that turn, by the engine's index
    start_s: float
    end_s: float


class _Prefix(NamedTuple):
    """What a turn could reuse of its session's earlier work, as places in the KV manager's table of copies."""

    copies: Integers  # a row for each tier
    start_blocks: Integers  # by column: where that copy's run begins
    blocks: int


class Residency:
    """Pauses the engine in each gap, the last time just before the turn is sent. It changes nothing in the run."""

    def __init__(self, gaps: list[Gap], replies: list[tuple[float, int]]) -> None:
        """`replies` has the end and the engine's index of each turn that was served."""
        self._gaps, self._replies = sorted(gaps, key=lambda gap: gap.start_s), sorted(replies, reverse=True)

    @property
    def table(self) -> pl.DataFrame:
        """Stretches of time, each with what was seen at its end. A token counts in the fastest tier that has it."""
        schema = {"turn": pl.Int64, "start_s": pl.Float64, "end_s": pl.Float64, **dict.fromkeys(PLACES, pl.Int64)}
        seen = pl.DataFrame(self._rows, pl.Schema(schema), orient="row").sort("turn", "start_s")
        return (
            seen.group_by(pl.struct("turn", *PLACES).rle_id().alias("stretch"), maintain_order=True)
            .agg(pl.first("turn", "start_s"), pl.last("end_s", *PLACES))
            .drop("stretch")
        )

    def prepare(self, pools: Pools) -> Pools:
        cluster = pools.prefill
        self._rows: list[tuple[Any, ...]] = []
        self._looks = sorted((look for gap in self._gaps for look in _looks_in(gap)), reverse=True)
        self._last_runs = self._last_reusable_runs(cluster)
        self._prefixes: dict[Gap, _Prefix] = {}
        self._pause(cluster)
        return pools

    def look(self, pools: Pools, events: int) -> int:
        cluster = pools.prefill
        if self._looks and cluster.recorder.pause_s == math.inf:
            end_s, start_s, gap = self._looks.pop()
            prefix = self._prefixes.pop(gap, None) or _prefix(cluster, self._last_runs[gap], gap.request)
            if end_s < gap.end_s:
                self._prefixes[gap] = prefix
            self._rows.append((gap.turn, start_s, end_s, *_tokens_by_place(cluster, prefix)))
            self._pause(cluster)
        return _EVENTS_A_SLICE

    def _pause(self, cluster: Cluster) -> None:
        cluster.recorder.pause_s = self._looks[-1][0] if self._looks else math.inf

    def _last_reusable_runs(self, cluster: Cluster) -> dict[Gap, int]:
        """Where each turn's prompt leaves all that its session had computed when the gap began."""
        parent, claims = np.asarray(cluster.kv.runs)["parent"], np.asarray(cluster.kv.claims)
        computed, replies, last_runs = {NO_RUN}, list(self._replies), {}
        for gap in self._gaps:
            while replies and replies[-1][0] <= gap.start_s:
                run = claims["answer_run"][replies.pop()[1]]
                while run not in computed:
                    computed.add(run)
                    run = parent[run]
            run = claims["shared_run"][gap.request]
            while run not in computed:
                run = parent[run]
            last_runs[gap] = int(run)
        return last_runs


def _looks_in(gap: Gap) -> list[tuple[float, float, Gap]]:
    """When to look, and since when that look stands for."""
    count = min(_MOST_LOOKS_A_GAP, max(1, math.ceil((gap.end_s - gap.start_s) / _LOOK_EVERY_S)))
    times_s = np.linspace(gap.start_s, gap.end_s, count + 1).tolist()
    return [(times_s[at + 1], times_s[at], gap) for at in range(count)]


def _prefix(cluster: Cluster, last_run: int, request: int) -> _Prefix:
    all_runs, path = np.asarray(cluster.kv.runs), []
    parent = all_runs["parent"]
    while last_run != NO_RUN:
        path.append(last_run)
        last_run = parent[last_run]
    runs = all_runs[path]
    holders = runs["holders"]
    holder = np.arange(holders.sum()) - np.repeat(np.cumsum(holders) - holders, holders)
    runs = np.repeat(runs, holders)
    copies = runs["first_copy"] + np.arange(TIERS)[:, None] * runs["holders"] + holder
    # A prompt's last token is always computed.
    most = (cluster.requests[request].input_tokens - 1) // cluster.kv.settings.block_size
    return _Prefix(copies, runs["start"], min(most, runs["end"].max(initial=0)))


def _tokens_by_place(cluster: Cluster, prefix: _Prefix) -> list[int]:
    held = np.asarray(cluster.kv.copies)["blocks"][prefix.copies]
    reach = np.where(held > 0, prefix.start_blocks + held, 0).max(axis=1, initial=0)
    edges = np.minimum(np.maximum.accumulate([0, *reach, prefix.blocks]), prefix.blocks)
    tokens: list[int] = (np.diff(edges) * cluster.kv.settings.block_size).tolist()
    return tokens
