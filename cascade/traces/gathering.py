"""From batches of rows, as a file has them, to one table of checked values with a column for each role."""

from typing import NamedTuple

import numpy as np
import polars as pl

from cascade.traces import limits
from cascade.traces.cells import (
    Cells,
    holds_dates,
    lists_of_names,
    packed_ids,
    parse_microseconds,
    parse_numbers,
    parse_tokens,
)
from cascade.traces.formats import roles
from cascade.traces.formats.table import PER_SECOND, Layout, how_to_choose, span_unit
from cascade.traces.limits import TraceError
from cascade.traces.prefix_tree import ID_BYTES, Integers
from cascade.traces.sessions import Floats

_NAMES = ("class", "tenant")
_BLANKS = ["", "-", "null", "NULL", "None", "NaN", "nan", "N/A", "n/a", "NA", "\\N", "undefined"]
_FAILED = r"^[45]\d\d(?:\b|$)|error|fail|time_?d? ?_?out|cancel|abort|expired|reject|rate.?limit|throttl"
_NO = ["false", "f", "no", "0"]
_NO_ERROR = rf"^(?:{'|'.join(_NO)}|ok|none|success|200|\{{\}}|\[\]|-?\d*\.\d+)$"  # a fraction is a measurement's


class Batch(NamedTuple):
    """Some rows, as the file has them."""

    layout: Layout
    lines: pl.Series
    columns: dict[str, list[pl.Series]]  # by role, with one for each name that it goes by
    delimiter: str | None = None  # of a table
    is_json: bool = False
    place: str = "line"  # the word for what `lines` count

    def kind(self) -> tuple[object, ...]:
        """Equal for files whose rows can go into one table."""
        arrival, trace_format = self.layout.columns.get("arrival"), self.layout.format
        has_dates = any(holds_dates(_tidied("arrival", each, self.lines)) for each in self.columns.get("arrival", ()))
        return trace_format.family or trace_format.name, arrival and arrival.unit, bool(arrival), has_dates


class Rows:
    """The rows of files of one kind.

    The table has `line`, `failed` and the roles. Spans are in seconds; moments are as written, or in microseconds
    if they are dates. `hash_ids` holds each row's position in `block_ids`.
    """

    def __init__(self, first: Batch) -> None:
        self.layout, self.is_json = first.layout, first.is_json
        self.block_ids: list[bytes] = []
        self.has_dates: bool | None = None
        self.notes: list[str] = []
        self._tables: list[pl.DataFrame] = []
        self._id_bytes = 0
        self._last = first.layout

    def missing(self, role: str, line: int) -> TraceError:
        name = self.layout.columns[role].names[0]
        problem = f"the key {name!r} is missing" if self.is_json else f"{name} is empty"
        return TraceError(f"{problem}, and every request needs it.", line)

    def take_table(self) -> pl.DataFrame:
        tables, self._tables = self._tables, []
        return pl.concat(tables, how="diagonal", rechunk=False)

    def add(self, batch: Batch, file_name: str) -> None:
        columns, sums = batch.layout.columns, {}
        cells = {}
        for role, parts in batch.columns.items():
            if columns[role].merge == "sum":
                sums[role] = self._summed(role, parts, batch)
            elif role not in roles.OUTCOMES:
                cells[role] = _one_column(role, parts, batch)
        self._follow(batch, cells)
        typed = {"line": batch.lines.cast(pl.Int32), **sums}
        if (failed := _failures(batch)) is not None:
            typed["failed"] = failed
        if hashes := cells.pop("hash_ids", None):
            typed["hash_ids"] = self._kept_ids(hashes.values)
        is_unserved = cells["input"].values.is_null() & cells["output"].values.is_null()
        is_unserved = is_unserved if failed is None else is_unserved | failed
        if (
            self.has_dates is None
            and "arrival" in cells
            and (times := cells["arrival"].values.filter(~is_unserved)).count()
        ):
            self.has_dates = holds_dates(times)
        typed |= {role: self._tolerantly(role, column, batch, is_unserved) for role, column in cells.items()}
        table = pl.DataFrame(typed)
        if name := batch.layout.format.class_of_file(file_name):
            table = table.with_columns(pl.coalesce(pl.col("^class$"), pl.lit(name)).alias("class"))
        self._tables.append(table)

    def _follow(self, batch: Batch, cells: dict[str, Cells]) -> None:
        """A key that first appears far down may show the format to be a more special one."""
        now = batch.layout
        now.format.check_rows(cells, self._last.format)
        earlier, later = (each.columns.get("arrival") for each in (self._last, now))
        if earlier and later and earlier.unit != later.unit:
            raise TraceError(f"arrivals change from {earlier.names[0]} to {later.names[0]} near here.", batch.lines[0])
        trace_format = self.layout.format if isinstance(self.layout.format, type(now.format)) else now.format
        self.layout, self._last = Layout(trace_format, self.layout.columns | now.columns, now.unread), now

    def _kept_ids(self, packed: pl.Series) -> pl.Series:
        self._id_bytes += int(packed.bin.size().sum())
        if self._id_bytes > limits.MAX_BLOCK_IDS * ID_BYTES:
            raise TraceError(f"has more than {limits.MAX_BLOCK_IDS:,} block ids, which is the limit. Split it.")
        self.block_ids += packed.fill_null(b"").to_list()
        return pl.int_range(len(self.block_ids) - len(packed), len(self.block_ids), eager=True)

    def _summed(self, role: str, parts: list[pl.Series], batch: Batch) -> pl.Series:
        counts = (self._typed(role, Cells(_tidied(role, part, batch.lines), batch.lines), batch) for part in parts)
        table = pl.DataFrame({str(at): count.cast(pl.Int64) for at, count in enumerate(counts)})
        total = pl.sum_horizontal(pl.all()).clip(0, limits.MAX_TOKENS + 1).cast(pl.Int32)
        return table.select(pl.when(pl.any_horizontal(pl.all().is_not_null())).then(total)).to_series()

    def _tolerantly(self, role: str, cells: Cells, batch: Batch, is_unserved: pl.Series) -> pl.Series:
        """What a failed call logs may be anything. So may a column that only looks like a reply's time."""
        try:
            return self._typed(role, cells, batch)
        except TraceError:
            if is_unserved.any():
                served = pl.select(pl.when(~is_unserved).then(cells.values).alias(cells.name)).to_series()
                return self._tolerantly(role, cells._replace(values=served), batch, is_unserved.clear())
            if role not in ("end", "latency") or batch.layout.columns[role].is_chosen:
                raise
        self.notes.append(f"left out {cells.name} where it does not hold times")
        return pl.repeat(None, len(cells.values), dtype=pl.Float64, eager=True)

    def _typed(self, role: str, cells: Cells, batch: Batch) -> pl.Series:
        if role in roles.COUNTS:
            return parse_tokens(cells, batch.delimiter, self.notes)
        if role in roles.MOMENTS and self.has_dates:
            if cells.values.dtype.is_numeric():
                cells = cells._replace(values=cells.values.cast(pl.String))
            return parse_microseconds(cells, self.notes)
        if role in roles.EXTRAS and cells.values.dtype == pl.String:
            cells = cells._replace(
                values=cells.values.str.replace_many(["true", "false"], ["1", "0"], ascii_case_insensitive=True)
            )
        if role in (*roles.MOMENTS, *roles.EXTRAS):
            return parse_numbers(cells, batch.delimiter, self.notes)
        if role in roles.SPANS:
            return _seconds(role, cells, batch, self.notes)
        return cells.values if role == "wait_for" else _texts(role, cells.values)


def _one_column(role: str, columns: list[pl.Series], batch: Batch) -> Cells:
    """Several columns may have one role, so long as they are ranked, or no row gives it two values."""
    lines, is_ranked = batch.lines, batch.layout.columns[role].merge == "first"
    first, *others = (_tidied(role, values, lines) for values in columns)
    for other in others:
        if is_ranked and other.dtype != first.dtype:
            if not first.has_nulls():
                break
            first, other = (_texts(role, values) for values in (first, other))
        elif not is_ranked and (other.dtype != first.dtype or (first != other).any()):
            line = lines[(first != other).arg_true()[0] if other.dtype == first.dtype else 0]
            if first.name == other.name:
                raise TraceError(f"two columns are named {first.name}, and they differ. Remove one.", line)
            problem = f"{first.name} and {other.name} differ, and either could be the {role}."
            raise TraceError(f"{problem} {how_to_choose(role, first.name)}", line)
        first = first.zip_with(first.is_not_null(), other)
    return Cells(first, lines)


def _tidied(role: str, values: pl.Series, lines: pl.Series) -> pl.Series:
    if role == "wait_for":
        return lists_of_names(values.to_list(), values.name)
    if role == "hash_ids" and values.dtype != pl.Binary:
        return packed_ids(values.to_list(), values.name, lines)
    if role == "hash_ids" and (values.bin.size() % ID_BYTES != 0).any():
        raise TraceError(f"{values.name} must be a list of 64-bit integers.", lines[0])
    if values.dtype.is_nested() or values.dtype == pl.Object or (values.dtype == pl.Binary and role != "hash_ids"):
        if role in roles.RANKED:
            return pl.Series(values.name, [None] * len(values), pl.String)
        raise TraceError(f"has {values.name} as a column of {values.dtype}, which cannot be the {role}.")
    if values.dtype != pl.String:
        return values
    texts = values.str.strip_chars()
    is_blank = texts == "" if role in (*_NAMES, "arrival") else texts.is_in(_BLANKS)
    return texts.set(is_blank.fill_null(False), None) if is_blank.any() else texts


def _failures(batch: Batch) -> pl.Series | None:
    """Only whether each call failed is kept: an error's text may quote a message."""
    signs = []
    for role in roles.OUTCOMES:
        for values in batch.columns.get(role, ()):
            texts = _texts(role, _tidied(role, values, batch.lines)).str.to_lowercase()
            if role == "status":
                signs.append(texts.str.contains(_FAILED) | texts.is_in(batch.layout.format.failed_statuses))
            else:
                signs.append(texts.is_in(_NO) if role == "success" else ~texts.str.contains(_NO_ERROR))
    return pl.select(pl.any_horizontal(sign.fill_null(False) for sign in signs)).to_series() if signs else None


def _texts(role: str, values: pl.Series) -> pl.Series:
    texts = (values.dt.to_string() if values.dtype.is_temporal() else values).cast(pl.String)
    if role in _NAMES:  # of which those that look the same are the same
        return texts.str.normalize("NFC").str.replace_all("\u00a0", " ", literal=True)
    if values.dtype.is_integer():
        return texts
    # pandas turns a column of integers into floats as soon as one is missing.
    return texts.str.replace(r"^(-?\d+)[.,]0+$", "${1}")


def _seconds(role: str, cells: Cells, batch: Batch, notes: list[str]) -> pl.Series:
    if cells.values.dtype == pl.Duration:
        seconds = parse_microseconds(cells, notes) / PER_SECOND["us"]
    else:
        unit = span_unit(role, batch.layout.columns[role])
        seconds = parse_numbers(cells, batch.delimiter, notes) / PER_SECOND[unit]
    if role == "latency":  # which logs give as -1 where they do not know it
        seconds = seconds.set((seconds < 0).fill_null(False), None)
    is_too_small, least = (seconds <= 0, "above 0") if role.endswith("slo") else (seconds < 0, "at least 0")
    is_faulty = is_too_small | (seconds > limits.MAX_DURATION_S)
    cells.refuse(is_faulty, lambda value: f"must be {least} and under 30 years, not {value}.")
    return seconds


def integers(values: pl.Series) -> Integers:
    return values.to_numpy().astype(np.int64)


def floats(table: pl.DataFrame, role: str) -> Floats:
    """NaN where the role has no value, or no column."""
    return table[role].cast(pl.Float64).to_numpy() if role in table else np.full(len(table), np.nan)


def has_values(table: pl.DataFrame, role: str) -> bool:
    return role in table and table[role].count() > 0
