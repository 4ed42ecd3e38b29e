"""From a table of checked values to a Trace."""

from typing import NamedTuple

import numpy as np
import polars as pl

from cascade.traces import limits, prompts, selection, sessions, timing, waits
from cascade.traces.files import Places
from cascade.traces.formats.roles import EXTRAS
from cascade.traces.formats.table import Caution
from cascade.traces.gathering import Rows, floats, has_values, integers
from cascade.traces.limits import TraceError
from cascade.traces.prefix_tree import Integers
from cascade.traces.sessions import Floats
from cascade.traces.trace import DEFAULT_CLASS, Trace, in_arrival_order

_NEEDED = ("line", "arrival", "input", "output")


class Reading(NamedTuple):
    """What the user says of a file, where it cannot tell that itself."""

    block_size: int | None
    time_unit: str | None
    columns: dict[str, str]
    model: str | None = None
    prompts: str | None = None


class Dated(NamedTuple):
    trace: Trace
    start_s: float | None  # of its first request, since 1970, if the file tells


def assemble(kinds: list[Rows], reading: Reading, places: Places) -> list[Dated]:
    """A trace for each kind of file that has any of the chosen models' requests."""
    tables = [_settled(rows, places) for rows in kinds]
    chosen = selection.of_models(kinds, tables, reading.model)
    tables.clear()  # so that each can be freed as it is worked on
    return [_assembled(rows, chosen.pop(rows), reading, places) for rows in list(chosen)]


def _settled(rows: Rows, places: Places) -> pl.DataFrame:
    """With the meanings of the plain table, and with `served` for the calls that gave a reply."""
    table = rows.take_table()
    if len(places.labels) > 1:
        table = table.with_columns(file=places.files_at(table["line"])).sort("file", maintain_order=True)
    table = rows.layout.format.settle(table, rows.notes)
    table = table.select(role for role in table.columns if role in _NEEDED or table[role].count())
    return selection.with_served(rows, prompts.with_cached_parts(rows, table))


def _assembled(rows: Rows, table: pl.DataFrame, reading: Reading, places: Places) -> Dated:
    notes = rows.notes
    _note_columns(rows, table)
    cautions = [f"{name} is not read, so no request shares a prefix." for name in rows.layout.unread[:1]]
    skipped = selection.count_skipped(table, places, cautions)
    table, origin_s = timing.in_seconds(rows, table, reading.time_unit)
    table = _with_sessions(rows, table, is_dated=origin_s is not None)
    table = prompts.with_history(rows, table, reading.prompts)
    table = timing.with_arrivals(rows, table)
    table = timing.with_gaps(rows, waits.without_skipped(table))
    _check_duration(table, places)

    class_index, class_names = _classes(table, cautions)
    tenant_index, tenant_names = _numbered(table, "tenant") if "tenant" in rows.layout.columns else (None, ())
    prefixes, block_size = prompts.prefixes_of(rows, table, reading.block_size)
    has_extras = bool(rows.layout.columns.keys() & EXTRAS)
    trace = Trace(
        name="",
        format=rows.layout.format.name,
        arrival_s=table["arrival"].to_numpy(),
        input_tokens=integers(table["input"]),
        output_tokens=integers(table["output"]),
        class_index=class_index,
        class_names=class_names,
        prefixes=prefixes,
        block_size=block_size,
        skipped=skipped,
        notes=tuple(note for note in dict.fromkeys(notes) if not isinstance(note, Caution)),
        cautions=(*cautions, *(str(note) for note in notes if isinstance(note, Caution))),
        tenant_index=tenant_index,
        tenant_names=tenant_names,
        conversation=integers(table["conversation"]) if "conversation" in table else None,
        ttft_slo_s=_if_any(table, "ttft_slo"),
        tpot_slo_s=_if_any(table, "tpot_slo"),
        gaps_s=floats(table, "gap") if "gap" in table else None,
        think_s=_if_any(table, "delay"),
        latency_s=_if_any(table, "latency"),
        agent=integers(table["agent"]) if "agent" in table else None,
        waits=waits.edges(table) if "awaits" in table else None,
        cached_tokens=_if_any(table, "cached_tokens"),
        extra=np.column_stack([floats(table, role) for role in EXTRAS]) if has_extras else None,
    )
    return Dated(in_arrival_order(trace), None if origin_s is None else origin_s + float(trace.arrival_s.min()))


def _note_columns(rows: Rows, table: pl.DataFrame) -> None:
    columns = rows.layout.columns
    rows.notes += [f"took {column.names[0]} for the {role}" for role, column in columns.items() if column.is_guess]
    if targets := [columns[role].names[0] for role in ("ttft_slo", "tpot_slo") if role in columns and role in table]:
        rows.notes.append(f"found each request's own target in {' and '.join(targets)}; a class's is their median")


def _with_sessions(rows: Rows, table: pl.DataFrame, is_dated: bool) -> pl.DataFrame:
    """`conversation` numbers the requests that belong together; one that names none is alone in its own.

    `agent` numbers a session's subagents from 1, and `thread` is equal for the turns of one agent.
    """
    if "file" in table and not is_dated and rows.layout.format.has_start_times and timing.files_overlap(table):
        table = _with_ids_by_file(rows, table)
    table = waits.with_awaits(table)
    if "awaits" in table and ("session" not in table or "wait_for" not in table):
        table = table.with_columns(conversation=sessions.roots(waits.first_awaited(table)))
    elif "session" in table:
        alone = -pl.int_range(1, pl.len() + 1)
        table = table.with_columns(conversation=pl.col("session").rank("dense").cast(pl.Int64).fill_null(alone))
    else:
        return table.drop("delay", strict=False)
    if "subagent" not in table:
        return table.with_columns(thread="conversation")
    table = table.with_columns(agent=pl.col("subagent").rank("dense").over("conversation").fill_null(0))
    return table.with_columns(thread=pl.struct("conversation", "agent").rank("dense").cast(pl.Int64))


def _with_ids_by_file(rows: Rows, table: pl.DataFrame) -> pl.DataFrame:
    """Files that each count time from their own start also count their ids from it."""
    own = pl.col("file").cast(pl.String) + ":"
    names = [role for role in ("session", "turn_id", "previous_turn_id", "prefix_id") if role in table]
    if names or "hash_ids" in table:
        rows.notes.append("found that the files do not follow each other in time, so they share no session or prefix")
    if "wait_for" in table:
        pairs = zip(table["file"], table["wait_for"].to_list(), strict=True)
        scoped = [awaited and [f"{file}:{name}" for name in awaited] for file, awaited in pairs]
        table = table.with_columns(wait_for=pl.Series(scoped, dtype=pl.List(pl.String)))
    return table.with_columns(**{role: own + pl.col(role) for role in names}, id_scope="file")


def _check_duration(table: pl.DataFrame, places: Places) -> None:
    times = table.select("line", "arrival")
    first, last = (times.row(row or 0) for row in (times["arrival"].arg_min(), times["arrival"].arg_max()))
    longest_gap_s = np.nanmax(floats(table, "gap"), initial=0) if "gap" in table else 0
    if not max(last[1] - first[1], longest_gap_s) <= limits.MAX_DURATION_S:
        raise TraceError(
            f"spans over 30 years, from {places.describe(first[0])} to {places.describe(last[0])}. "
            "Check those arrivals, and their unit."
        )


def _classes(table: pl.DataFrame, cautions: list[str]) -> tuple[Integers, tuple[str, ...]]:
    index, names = _numbered(table, "class")
    if len(names) > limits.MAX_CLASSES:
        raise TraceError(
            f"has {len(names):,} classes, and the limit is {limits.MAX_CLASSES:,}. "
            "If they are tenants, say so with trace_columns, as in --trace-columns tenant=class."
        )
    if len({name.casefold() for name in names}) < len(names):
        cautions.append("some classes differ only in their letter case, and are kept apart.")
    return index, names


def _numbered(table: pl.DataFrame, role: str) -> tuple[Integers, tuple[str, ...]]:
    if role not in table:
        return np.zeros(len(table), np.int64), (DEFAULT_CLASS,)
    texts = table[role].fill_null(DEFAULT_CLASS)
    names = texts.unique().sort()
    return integers(texts.cast(pl.Enum(names)).to_physical()), tuple(names)


def _if_any(table: pl.DataFrame, role: str) -> Floats | None:
    return floats(table, role) if has_values(table, role) else None
