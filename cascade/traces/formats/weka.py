"""WEKA's recorded agent sessions: one JSON object for each, in which a subagent's requests are nested."""

import itertools
from collections.abc import Iterator
from typing import Any

import polars as pl

from cascade.traces.formats.table import Table, objects_in, with_roles
from cascade.traces.limits import TraceError
from cascade.traces.text import Record

_ROUNDING_S = 0.01
_CLOCK_TICK_S = 1.0
_CLOCKS = {"subagent": "their subagent's start", "session": "their session's start"}


class Weka(Table):
    name = "weka"
    own_names = {
        "arrival": "t",
        "input": "in",
        "output": "out",
        "latency": "apitime",
        "delay": "thinktime",
        "session": "wekasession",
        "turn": "wekarow",
        "kind": "wekaclock",
    }
    time_unit = "s"
    block_size = 64
    has_start_times = False
    mixes_models = comes_in_parts = True

    def matches(self, names: set[str], is_json: bool) -> bool:
        return "wekarow" in names

    def claims(self, record: Record) -> bool:
        requests = record.get("requests")
        first = requests[0] if isinstance(requests, list) and requests and isinstance(requests[0], dict) else {}
        is_session = bool(record.keys() & {"id", "models", "block_size", "hash_id_scope"})
        return is_session and "t" in first and ("in" in first or first.get("type") == "subagent")

    def requests_in(self, record: Record) -> list[Record]:
        found = list(_walk(record, (), None, itertools.count(1)))
        # Publishers differ in where nested times count from. One that comes before its marker's shows which.
        is_relative = any(_seconds(each) < markers_s[-1] - _ROUNDING_S for each, markers_s, _ in found if markers_s)
        shared = {
            **{key: value for key, value in record.items() if not isinstance(value, list | dict)},
            "hash_id_scope": record.get("hash_id_scope") or "local",
            "weka_session": "",
        }
        return [
            {
                **shared,
                **request,
                "t": _seconds(request) + (sum(markers_s) if is_relative else 0),
                "think_time": _at_least_zero(request.get("think_time")),
                "subagent": subagent,
                "weka_row": row,
                "weka_clock": ("subagent" if is_relative else "session") if markers_s else None,
            }
            for row, (request, markers_s, subagent) in enumerate(found)
        ]

    def settle(self, table: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
        """Every object is a session of its own, even if its id repeats."""
        clocks = with_roles(table, kind=pl.String)["kind"].drop_nulls().unique(maintain_order=True)
        notes += [f"inferred that subagents' times count from {_CLOCKS[clock]}" for clock in clocks if clock in _CLOCKS]
        table = table.with_columns(session=(pl.col("turn") == 0).cum_sum())
        if not {"delay", "arrival", "subagent"} <= {*table.columns}:
            return table
        # After a reply whose time was not recorded, `think_time` still counts from an earlier one.
        is_stale = pl.col("delay") > pl.col("arrival").diff().over("session", "subagent") + _CLOCK_TICK_S
        if stale := table.select(is_stale.sum()).item():
            notes.append(f"left out {stale:,} think times that are longer than the time since the turn before")
        return table.with_columns(delay=pl.when(is_stale).then(None).otherwise("delay"))


def _walk(
    parent: Record, markers_s: tuple[float, ...], subagent: int | None, numbers: Iterator[int]
) -> Iterator[tuple[Record, tuple[float, ...], int | None]]:
    """Each request, with the times of the markers that it is nested in, and its subagent's number."""
    for entry in objects_in(parent, "requests"):
        if entry.get("type") == "subagent":
            yield from _walk(entry, (*markers_s, _seconds(entry)), next(numbers), numbers)
        else:
            yield entry, markers_s, subagent


def _seconds(entry: Record) -> float:
    try:
        return float(entry["t"])
    except (KeyError, TypeError, ValueError, OverflowError):
        raise TraceError("every request and subagent of a session needs its time in seconds, as t.") from None


def _at_least_zero(seconds: Any) -> Any:
    return max(seconds, 0) if isinstance(seconds, int | float) else seconds
