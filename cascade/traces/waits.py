"""The requests that a file says each one waits for, and what is left of them when some are skipped.

The table's `awaits` lists them by their `number`, which stays with a row however the table is sorted or cut.
"""

import graphlib
from collections import defaultdict

import numpy as np
import polars as pl

from cascade.traces import sessions
from cascade.traces.gathering import floats, integers
from cascade.traces.limits import TraceError
from cascade.traces.prefix_tree import Integers
from cascade.traces.sessions import NO_TURN


def with_awaits(table: pl.DataFrame) -> pl.DataFrame:
    """A parent that is not in the file was cut off. A name in `wait_for` that is not there is a fault."""
    role = next((role for role in ("wait_for", "previous_turn_id") if role in table), None)
    if role is None or ("turn_id" not in table and role != "wait_for"):
        return table
    if "turn_id" not in table:
        raise TraceError(
            "names requests to wait for, but no ids. Name their column, as in --trace-columns turn_id=NAME."
        )
    table = table.with_columns(number=pl.int_range(pl.len()))
    turns = table.select(name="turn_id", earlier="number").drop_nulls().unique("name", keep="first")
    named = table.select("line", later="number", name=role)
    named = named.explode("name", empty_as_null=True) if role == "wait_for" else named.filter(pl.col("name") != "-1")
    pairs = named.drop_nulls().join(turns, "name", how="left", maintain_order="left")
    if role != "wait_for":
        pairs = pairs.filter(pl.col("earlier") != pl.col("later"))  # some files mark a first turn so
    elif len(unknown := pairs.filter(pl.col("earlier").is_null())):
        raise TraceError(
            "wait_for names a request that is not in the file. Add it, or remove the name.", unknown["line"][0]
        )
    waits = pairs.select("earlier", "later").unique(maintain_order=True).to_numpy().reshape(-1, 2)
    if (waits[:, 0] >= waits[:, 1]).any():  # as part of every circle must
        in_order(waits, table["line"])
    return _with_edges(table, waits)


def _with_edges(table: pl.DataFrame, waits: Integers) -> pl.DataFrame:
    """`waits` is by position."""
    numbers = integers(table["number"])[waits]
    lists = pl.DataFrame({"awaits": numbers[:, 0], "number": numbers[:, 1]}).group_by("number").agg("awaits")
    return table.drop("awaits", strict=False).join(lists, "number", how="left", maintain_order="left")


def edges(table: pl.DataFrame) -> Integers:
    """By position: rows of a request, and one that waits for it."""
    numbers = integers(table["number"])
    position = np.empty(numbers.max() + 1, np.int64)
    position[numbers] = np.arange(len(table))
    pairs = table.select("awaits", "number").drop_nulls().explode("awaits", empty_as_null=False)
    return position[np.column_stack([integers(pairs["awaits"]), integers(pairs["number"])])]


def first_awaited(table: pl.DataFrame) -> Integers:
    earlier, later = edges(table)[::-1].T
    first = np.full(len(table), NO_TURN)
    first[later] = earlier
    return first


def in_order(waits: Integers, lines: pl.Series) -> dict[int, list[int]]:
    """What each request waits for, if anything. None comes before one that it waits for."""
    awaited = defaultdict(list)
    for earlier, later in waits.tolist():
        awaited[later].append(earlier)
    try:
        order = list(graphlib.TopologicalSorter(awaited).static_order())
    except graphlib.CycleError as error:
        problem = "this request waits for itself, directly or through others. Correct the ids that it waits for."
        raise TraceError(problem, lines[min(error.args[1])]) from None
    return {request: awaited[request] for request in order if request in awaited}


def without_skipped(table: pl.DataFrame) -> pl.DataFrame:
    """A turn takes over what a skipped one waited for. The time which that one took joins its stated delay."""
    is_kept = table["kept"].to_numpy()
    if is_kept.all():
        return table
    if "awaits" not in table and "delay" not in table:
        return table.filter("kept")
    waits = edges(table) if "awaits" in table else _chains(table)
    is_intact = is_kept[waits].all(axis=1)
    delay_s, latency_s = floats(table, "delay").copy(), np.nan_to_num(floats(table, "latency"))
    left: dict[int, set[int]] = {}
    for request, earlier in in_order(waits[~is_intact], table["line"]).items():
        passed = [each for each in earlier if not is_kept[each] and left.get(each)]
        left[request] = {each for each in earlier if is_kept[each]}.union(*(left[each] for each in passed))
        delay_s[request] += np.max(delay_s[passed] + latency_s[passed], initial=0)
    table = table.with_columns(delay=pl.Series(delay_s, nan_to_null=True))
    if "awaits" in table:
        bridges = [(each, request) for request in left if is_kept[request] for each in sorted(left[request])]
        table = _with_edges(table, np.concatenate([waits[is_intact], np.array(bridges, np.int64).reshape(-1, 2)]))
    return table.filter("kept")


def _chains(table: pl.DataFrame) -> Integers:
    previous = sessions.previous_turns(integers(table["thread"]), np.argsort(floats(table, "arrival"), kind="stable"))
    later = np.flatnonzero(previous != NO_TURN)
    return np.column_stack([previous[later], later])
