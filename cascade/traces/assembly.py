"""From batches of rows to one table of checked values, and from that to a Trace."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from cascade.traces import limits, sessions
from cascade.traces.cells import Cells, holds_dates, packed_ids, parse_microseconds, parse_numbers, parse_tokens
from cascade.traces.formats.table import EPOCH_RANGE_S, PER_SECOND, Layout, arrival_unit, how_to_choose, span_unit
from cascade.traces.hashes import Hashed, fold_hashes, fold_named_prefixes, settle_blocks
from cascade.traces.limits import TraceError
from cascade.traces.prefix_tree import ID_BYTES, Integers, PrefixTree
from cascade.traces.sessions import NO_TURN, Floats
from cascade.traces.trace import DEFAULT_CLASS, Trace, in_arrival_order

_TOKENS = ("input", "output", "block_size", "prefix_tokens")
_SPANS = ("ttft_slo", "tpot_slo", "delay")
_NAMES = ("class", "tenant")


class Reading(NamedTuple):
    """What the user says of a file, where it cannot tell that itself."""

    block_size: int | None
    time_unit: str | None
    columns: dict[str, str]


class Batch(NamedTuple):
    """Some rows, as the file has them."""

    layout: Layout
    lines: pl.Series
    columns: dict[str, list[pl.Series]]  # by role, with one for each name that it goes by
    delimiter: str | None = None  # of a table
    is_json: bool = False


class Rows(NamedTuple):
    layout: Layout
    table: pl.DataFrame  # `line`, and the roles. Spans are in seconds; arrivals are as written, or microseconds.
    block_ids: list[bytes]  # by row, if the file has any
    has_dates: bool
    is_json: bool

    def missing(self, role: str, line: int) -> TraceError:
        return _missing(self.layout.columns[role].names[0], self.is_json, line)


def assemble(batches: Iterable[Batch], reading: Reading, place: str, file_name: str = "") -> Trace:
    """`place` is the word for what `line` counts."""
    notes: list[str] = []
    rows = _gather(batches, notes)
    _note_columns(rows, notes)
    table = _with_arrivals(rows, _with_conversations(rows.table), reading, notes)
    cautions = [f"{name} is not read, so no request shares a prefix." for name in rows.layout.unread[:1]]
    is_kept = (table["input"] > 0) & (table["output"] > 0)
    if not is_kept.any():
        raise TraceError("holds no request with both input and output tokens.")
    if skipped := len(table) - int(is_kept.sum()):
        cautions.append(
            f"skipped {skipped:,} of {len(table):,} requests that have no input or no output tokens, "
            f"the first on {place} {table['line'].filter(~is_kept)[0]}."
        )
        table = table.filter(is_kept)
        rows.block_ids[:] = itertools.compress(rows.block_ids, is_kept.to_numpy())
    _check_duration(table, place)

    class_index, class_names = _numbered(table, "class", rows.layout.format.class_of_file(file_name) or DEFAULT_CLASS)
    if len(class_names) > limits.MAX_CLASSES:
        raise TraceError(
            f"has {len(class_names):,} classes, and the limit is {limits.MAX_CLASSES:,}. "
            "If they are tenants, say so with trace_columns, as in --trace-columns tenant=class."
        )
    if len({name.casefold() for name in class_names}) < len(class_names):
        cautions.append("some classes differ only in their letter case, and are kept apart.")
    tenant_index, tenant_names = _numbered(table, "tenant", DEFAULT_CLASS) if "tenant" in table else (None, ())
    prefixes, block_size = _prefixes(rows, table, reading, notes)
    trace = Trace(
        name="",
        format=rows.layout.format.name,
        arrival_s=table["arrival"].to_numpy(),
        input_tokens=_integers(table["input"]),
        output_tokens=_integers(table["output"]),
        class_index=class_index,
        class_names=class_names,
        prefixes=prefixes,
        block_size=block_size,
        skipped=skipped,
        notes=tuple(dict.fromkeys(notes)),
        cautions=tuple(cautions),
        tenant_index=tenant_index,
        tenant_names=tenant_names,
        conversation=_integers(table["conversation"]) if "conversation" in table else None,
        ttft_slo_s=_floats(table, "ttft_slo"),
        tpot_slo_s=_floats(table, "tpot_slo"),
        gaps_s=None if "arrival" in rows.table else table["gap"].to_numpy(),
    )
    return in_arrival_order(trace)


def _gather(batches: Iterable[Batch], notes: list[str]) -> Rows:
    tables: list[pl.DataFrame] = []
    block_ids: list[bytes] = []
    has_dates, last, count, id_bytes = None, None, 0, 0
    for batch in batches:
        if batch.lines.is_empty():
            continue
        cells = {role: _one_column(role, columns, batch.lines) for role, columns in batch.columns.items()}
        _check_is_one_format(batch, last, cells)
        if has_dates is None and "arrival" in cells and cells["arrival"].values.count():
            has_dates = holds_dates(cells["arrival"].values)
        if hashes := cells.pop("hash_ids", None):
            block_ids += [b""] * (count - len(block_ids)) + hashes.values.fill_null(b"").to_list()
            if (id_bytes := id_bytes + int(hashes.values.bin.size().sum())) > limits.MAX_BLOCK_IDS * ID_BYTES:
                raise TraceError(f"has more than {limits.MAX_BLOCK_IDS:,} block ids, which is the limit. Split it.")
        typed = {role: _typed(role, column, batch, bool(has_dates), notes) for role, column in cells.items()}
        tables.append(pl.DataFrame({"line": batch.lines.cast(pl.Int32), **typed}))
        last, count = batch, count + len(batch.lines)
    if last is None:
        raise TraceError("holds no request.")
    table = pl.concat(tables, how="diagonal", rechunk=False)
    return Rows(last.layout, table, block_ids if id_bytes else [], bool(has_dates), last.is_json)


def _one_column(role: str, columns: list[pl.Series], lines: pl.Series) -> Cells:
    """Several columns may have one role, so long as no row gives it two values."""
    first, *others = (_tidied(role, values, lines) for values in columns)
    for other in others:
        if other.dtype != first.dtype or (first != other).any():
            line = lines[(first != other).arg_true()[0] if other.dtype == first.dtype else 0]
            if first.name == other.name:
                raise TraceError(f"two columns are named {first.name}, and they differ. Remove one.", line)
            problem = f"{first.name} and {other.name} differ, and either could be the {role}."
            raise TraceError(f"{problem} {how_to_choose(role, first.name)}", line)
        first = first.zip_with(first.is_not_null(), other)
    return Cells(first, lines)


def _tidied(role: str, values: pl.Series, lines: pl.Series) -> pl.Series:
    if role == "hash_ids" and values.dtype != pl.Binary:
        return packed_ids(values.to_list(), values.name, lines)
    if role == "hash_ids" and (values.bin.size() % ID_BYTES != 0).any():
        raise TraceError(f"{values.name} must be a list of 64-bit integers.", lines[0])
    if values.dtype.is_nested() or values.dtype == pl.Object or (values.dtype == pl.Binary and role != "hash_ids"):
        raise TraceError(f"has {values.name} as a column of {values.dtype}, which cannot be the {role}.")
    return values.str.strip_chars().replace("", None) if values.dtype == pl.String else values


def _check_is_one_format(batch: Batch, earlier: Batch | None, cells: dict[str, Cells]) -> None:
    batch.layout.format.check_rows(cells, (earlier or batch).layout.format)
    before, now = (each and each.layout.columns.get("arrival") for each in (earlier, batch))
    if before and now and before.unit != now.unit:
        raise TraceError(f"arrivals change from {before.names[0]} to {now.names[0]} near here.", batch.lines[0])


def _typed(role: str, cells: Cells, batch: Batch, has_dates: bool, notes: list[str]) -> pl.Series:
    if role in ("input", "output") and cells.values.has_nulls():
        raise _missing(cells.name, batch.is_json, cells.lines.filter(cells.values.is_null())[0])
    if role in _TOKENS:
        return parse_tokens(cells, batch.delimiter, notes)
    if role == "arrival":
        return parse_microseconds(cells, notes) if has_dates else parse_numbers(cells, batch.delimiter, notes)
    if role in _SPANS:
        return _seconds(role, cells, batch, notes)
    texts = (cells.values.dt.to_string() if cells.values.dtype.is_temporal() else cells.values).cast(pl.String)
    if role in _NAMES:  # of which those that look the same are the same
        return texts.str.normalize("NFC").str.replace_all("\u00a0", " ", literal=True)
    # pandas turns a column of integers into floats as soon as one is missing.
    return texts.str.replace(r"^(-?\d+)[.,]0+$", "${1}")


def _seconds(role: str, cells: Cells, batch: Batch, notes: list[str]) -> pl.Series:
    if cells.values.dtype == pl.Duration:
        seconds = parse_microseconds(cells, notes) / PER_SECOND["us"]
    else:
        unit = span_unit(role, batch.layout.columns[role])
        seconds = parse_numbers(cells, batch.delimiter, notes) / PER_SECOND[unit]
    is_too_small, least = (seconds < 0, "at least 0") if role == "delay" else (seconds <= 0, "above 0")
    is_faulty = is_too_small | (seconds > limits.MAX_DURATION_S)
    cells.refuse(is_faulty, lambda value: f"must be {least} and under 30 years, not {value}.")
    return seconds


def _missing(name: str, is_json: bool, line: int) -> TraceError:
    problem = f"the key {name!r} is missing" if is_json else f"{name} is empty"
    return TraceError(f"{problem}, and every request needs it.", line)


def _note_columns(rows: Rows, notes: list[str]) -> None:
    columns = rows.layout.columns
    notes += [f"took {column.names[0]} for the {role}" for role, column in columns.items() if column.is_guess]
    if targets := [columns[role].names[0] for role in ("ttft_slo", "tpot_slo") if role in columns]:
        notes.append(f"found each request's own target in {' and '.join(targets)}; a class's is their median")


def _with_conversations(table: pl.DataFrame) -> pl.DataFrame:
    """`conversation` numbers the requests that belong together. One that names none is alone in its own."""
    if "previous_turn_id" in table and "turn_id" in table:
        return table.with_columns(conversation=sessions.roots(_named_previous_turns(table)))
    if "session" not in table:
        return table
    alone = -pl.int_range(1, pl.len() + 1)
    return table.with_columns(conversation=pl.col("session").rank("dense").cast(pl.Int64).fill_null(alone))


def _with_arrivals(rows: Rows, table: pl.DataFrame, reading: Reading, notes: list[str]) -> pl.DataFrame:
    """`arrival` in seconds. Without any, they are all 0, and `gap` keeps the delays until a rate is given."""
    if "arrival" not in table:
        notes.append("found no arrivals, so a rate draws them as a Poisson process")
        return table.with_columns(arrival=0.0, gap=_gaps_s(rows, table, notes))
    arrival_s = _stated_arrivals_s(rows, reading, notes)
    if table["arrival"].has_nulls():
        gaps_s = _gaps_s(rows, table, notes)
        if (is_missing := np.isnan(arrival_s) & np.isnan(gaps_s)).any():
            raise rows.missing("arrival", table["line"][int(is_missing.argmax())])
        arrival_s = sessions.with_delayed_turns(arrival_s, gaps_s, _integers(table["conversation"]))
    return table.with_columns(arrival=arrival_s)


def _stated_arrivals_s(rows: Rows, reading: Reading, notes: list[str]) -> Floats:
    column, times = rows.layout.columns["arrival"], rows.table["arrival"]
    if not times.count():
        raise rows.missing("arrival", rows.table["line"][0])
    least, most = rows.table.select(pl.min("arrival"), most=pl.max("arrival")).row(0)
    noted = len(notes)
    unit = "us" if rows.has_dates else arrival_unit(column, least, most, reading.time_unit, notes)
    is_settled = rows.has_dates or reading.time_unit or column.unit or len(notes) > noted
    note = rows.layout.format.note_on_time_unit(column.names[0], rows.is_json and bool(rows.block_ids))
    if note and column.usual_unit and not is_settled:
        notes.append(note)
    with np.errstate(over="ignore", invalid="ignore"):  # _check_duration speaks of that
        seconds: Floats = times.to_numpy() - least
        seconds /= PER_SECOND[unit]
        # To the digits that the file can have meant, so that every way to write a time gives the same float.
        return np.round(seconds, 6 if abs(least) / PER_SECOND[unit] > EPOCH_RANGE_S[0] else 9, out=seconds)


def _gaps_s(rows: Rows, table: pl.DataFrame, notes: list[str]) -> Floats:
    if "conversation" not in table:
        return np.full(len(table), np.nan)
    stated_s = table["delay"].to_numpy() if "delay" in table else np.full(len(table), np.nan)
    delay_s = np.nan_to_num(stated_s, nan=rows.layout.format.usual_delay_s)
    previous = sessions.previous_turns(_integers(table["conversation"]), np.arange(len(table)))
    gaps_s = sessions.gaps_after(previous, delay_s, _integers(table["input"]), _integers(table["output"]))
    is_untimed = table["arrival"].is_null().to_numpy() if "arrival" in table else True
    if delayed := np.count_nonzero(is_untimed & ~np.isnan(gaps_s)):
        notes.append(
            f"timed later turns by their delays ({delayed:,} of them), assuming that the turn before is served at "
            f"{sessions.PREFILL_TOKENS_PER_S:,} prompt tokens and {sessions.DECODE_TOKENS_PER_S} output tokens a second"
        )
    return gaps_s


def _check_duration(table: pl.DataFrame, place: str) -> None:
    first, last = (table.row(row or 0, named=True) for row in (table["arrival"].arg_min(), table["arrival"].arg_max()))
    if not last["arrival"] - first["arrival"] <= limits.MAX_DURATION_S:
        raise TraceError(
            f"spans over 30 years, from {place} {first['line']} to {place} {last['line']}. "
            "Check those arrivals, and their unit."
        )


def _prefixes(rows: Rows, table: pl.DataFrame, reading: Reading, notes: list[str]) -> tuple[PrefixTree, int | None]:
    if "prefix_id" in table and "prefix_tokens" in table:
        size, tokens = reading.block_size or 1, table["prefix_tokens"].fill_null(0)
        if len(longer := table.filter(tokens > table["input"])):
            raise TraceError("the prefix is longer than the whole input, which must include it.", longer["line"][0])
        names = _integers(table["prefix_id"].rank("dense").fill_null(0))
        return fold_named_prefixes(names, np.where(names > 0, _integers(tokens) // size * size, 0)), size
    if not any(rows.block_ids):
        return PrefixTree.without_runs(len(table)), None
    hashed = Hashed(rows.block_ids, *(_integers(table[name]) for name in ("input", "output", "line")))
    stated = reading.block_size or _recorded_block_size(table) or rows.layout.format.block_size
    blocks = settle_blocks(hashed, stated, rows.layout.format.hashes_may_cover_output, notes)
    return fold_hashes(hashed, blocks, _next_turns(table)), blocks.size


def _recorded_block_size(table: pl.DataFrame) -> int | None:
    if "block_size" not in table or (recorded := table.select("line", "block_size").drop_nulls()).is_empty():
        return None
    size: int = recorded["block_size"][0]
    if len(others := recorded.filter(pl.col("block_size") != size)):
        raise TraceError(f"the block size changes from {size} to {others['block_size'][0]}.", others["line"][0])
    return size


def _next_turns(table: pl.DataFrame) -> Integers:
    order = np.argsort(table["arrival"].to_numpy(), kind="stable")
    if "previous_turn_id" in table and "turn_id" in table:
        previous = _named_previous_turns(table)
    elif "conversation" in table:
        previous = sessions.previous_turns(_integers(table["conversation"]), order)
    else:
        previous = np.full(len(table), NO_TURN)
    return sessions.next_turns(previous, order)


def _named_previous_turns(table: pl.DataFrame) -> Integers:
    turns = table.select("turn_id").with_row_index().drop_nulls().unique("turn_id", keep="first")
    named = table.select(turn_id=pl.col("previous_turn_id").replace("-1", None))
    found = named.join(turns, "turn_id", how="left", maintain_order="left")["index"]
    return _integers(found.cast(pl.Int64).fill_null(NO_TURN))


def _numbered(table: pl.DataFrame, role: str, default: str) -> tuple[Integers, tuple[str, ...]]:
    if role not in table:
        return np.zeros(len(table), np.int64), (default,)
    texts = table[role].fill_null(default)
    names = texts.unique().sort()
    return _integers(texts.cast(pl.Enum(names)).to_physical()), tuple(names)


def _integers(values: pl.Series) -> Integers:
    return values.to_numpy().astype(np.int64)


def _floats(table: pl.DataFrame, role: str) -> Floats | None:
    return table[role].to_numpy() if role in table and table[role].count() else None
