"""From one file or DataFrame to batches of columns, whatever holds the rows: JSON, delimited text or Parquet."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
import polars as pl

from cascade.progress import Progress
from cascade.traces import json_text, records, text
from cascade.traces.cells import from_objects
from cascade.traces.formats import recognise
from cascade.traces.formats.cascade_parquet import parquet_faults, rewound
from cascade.traces.formats.table import Layout
from cascade.traces.gathering import Batch
from cascade.traces.limits import ColumnsNotFoundError, TraceError, check_row_count
from cascade.traces.records import by_role, record_batches
from cascade.traces.text import BATCH_ROWS, Piece

_PARQUET_MAGIC = b"PAR1"
_JSON = re.compile(r"\s*(\{|\[\s*[{\]])")
_FENCED_JSON = re.compile(r"```\w*\s*[{\[]")
_JSON_LINES = re.compile(r"\s*\{ *\S.*\}[ \t]*$", re.MULTILINE)


def is_parquet(file: BinaryIO) -> bool:
    return rewound(file).read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC


def file_batches(file: BinaryIO, name: str, mapped: Mapping[str, str], report: Progress) -> Iterator[Batch]:
    """`name` is for errors, and `report` gets the bytes of the file that have been read."""
    if is_parquet(file):
        with parquet_faults():
            yield from _from_polars(pl.scan_parquet(rewound(file)), mapped)
        return
    pieces = text.text_pieces(rewound(file), name, report)
    first = json_text.without_comments(next((piece for piece in pieces if not piece.text.isspace()), Piece(1, "")))
    if first.text.startswith("version https://git-lfs"):
        raise TraceError(
            "is a Git LFS pointer, not the data. Run `git lfs pull` in its repository, or download the raw file."
        )
    if _FENCED_JSON.match(first.text):
        raise TraceError("not JSON, unlike the lines below it. Remove the code fence.", first.first_line)
    if _JSON.match(first.text):
        yield from _from_json(json_text.with_long_lines(itertools.chain([first], pieces)), name, mapped)
    else:
        yield from _from_table(first, pieces, mapped)


def frame_batches(frame: Any, mapped: Mapping[str, str]) -> Iterator[Batch]:
    return (_from_polars if isinstance(frame, pl.DataFrame | pl.LazyFrame) else _from_pandas)(frame, mapped)


def _from_json(pieces: Iterator[Piece], name: str, mapped: Mapping[str, str]) -> Iterator[Batch]:
    first = next(pieces)
    pieces = itertools.chain([first], pieces)
    if _JSON_LINES.match(first.text):
        yield from record_batches(map(json_text.parse_lines, pieces), mapped, "line")
        return
    documents = json_text.parse_documents(pieces)
    values = (value for document in documents for value in (document if isinstance(document, list) else [document]))
    try:
        yield from record_batches(records.numbered(values), mapped, "request")
    except TraceError as error:
        raise error if error.line is None else error.in_file(name, "request") from None


def _from_table(first: Piece, rest: Iterator[Piece], mapped: Mapping[str, str]) -> Iterator[Batch]:
    if "{" in first.text and records.USAGE_AS_TEXT.search(first.text) and not _has_json_lines(first):
        return _from_table_of_objects(first, rest, mapped)
    try:
        header, parts = text.read_table(itertools.chain([first], rest), lambda names: recognise(names, mapped))
    except ColumnsNotFoundError:
        if _has_json_lines(first):
            line = first.first_line + first.text.count("\n", 0, len(first.text) - len(first.text.lstrip()))
            raise TraceError("not JSON, unlike the lines below it. Remove it, or start it with #.", line) from None
        raise
    unused = {*header.names} - {name for column in header.meaning.columns.values() for name in column.names}
    return (_table_batch(text.with_headers_emptied(rows, header.names, unused), header) for rows in parts)


def _has_json_lines(first: Piece) -> bool:
    return any(re.match(r'\{"\w', line) for line in first.text.split("\n", text.TITLE_LINES)[: text.TITLE_LINES])


def _table_batch(rows: text.TableRows, header: text.Header[Layout]) -> Batch:
    def fetch(role: str, name: str) -> Iterator[pl.Series]:
        return (rows.column(at) for at, other in enumerate(header.names) if other == name)

    return Batch(header.meaning, rows.lines, by_role(header.meaning, fetch), header.delimiter)


def _from_table_of_objects(first: Piece, rest: Iterator[Piece], mapped: Mapping[str, str]) -> Iterator[Batch]:
    """Some of its cells hold JSON, so its header need not name any tokens."""
    widest = text.widest_row(first.text[: first.text.index("{")])

    def check_is_header(names: list[str]) -> None:
        if names != widest:
            raise ColumnsNotFoundError("has no header above its rows. Add one that names the columns.")

    def as_records(rows: text.TableRows) -> records.Group:
        rows = text.with_headers_emptied(rows, widest)
        named = (dict(zip(widest, cells or (), strict=False)) for cells in rows.cells.to_list())
        return list(zip(rows.lines, named, strict=True))

    header, parts = text.read_table(itertools.chain([first], rest), check_is_header)
    return record_batches(map(as_records, parts), mapped, "line", header.delimiter)


def _from_polars(frame: Any, mapped: Mapping[str, str]) -> Iterator[Batch]:
    """Only the columns that have a role are read, unless the rows must be opened one by one."""
    table: pl.LazyFrame = frame.lazy()
    schema = table.collect_schema()
    check_row_count(table.select(pl.len()).collect().item())
    maps = [name for name, dtype in schema.items() if _is_map(dtype)]
    texts = [name for name, dtype in schema.items() if dtype == pl.String]
    sample = (table if any(map(_holds_objects, schema.dtypes())) else table.select(texts)).head(records.SAMPLED_ROWS)
    if maps or records.need_opening(sample.collect().iter_rows(named=True)):
        rows = (row | {name: _as_dict(row[name]) for name in maps} for row in table.collect().iter_rows(named=True))
        return record_batches(records.numbered(rows), mapped, "row")
    by_name: dict[str, pl.Expr] = {}
    for position, (name, dtype) in enumerate(schema.items()):
        by_name |= _leaves(name, dtype, pl.nth(position))
    layout = recognise(by_name, mapped)
    read = table.select(**{name: by_name[name] for column in layout.columns.values() for name in column.names})
    frame = read.collect()
    return _frame_batches(layout, by_role(layout, lambda role, name: [frame[name]]))


def _holds_objects(dtype: Any) -> bool:
    return isinstance(dtype, pl.List) and isinstance(dtype.inner, pl.Struct)


def _is_map(dtype: Any) -> bool:
    return _holds_objects(dtype) and [field.name for field in dtype.inner.fields] == ["key", "value"]


def _as_dict(pairs: list[dict[str, Any]] | None) -> dict[str, Any]:
    return {str(pair["key"]): pair["value"] for pair in pairs or () if pair}


def _leaves(name: str, dtype: Any, column: pl.Expr) -> dict[str, pl.Expr]:
    leaves: dict[str, pl.Expr] = {}
    for at, field in enumerate(dtype.fields if isinstance(dtype, pl.Struct) else []):
        leaves |= _leaves(f"{name}.{field.name}", field.dtype, column.struct[at])
    return leaves or {name: column}


def _from_pandas(frame: Any, mapped: Mapping[str, str]) -> Iterator[Batch]:
    """Column by column, which needs no pyarrow."""
    if frame.index.name is not None or frame.index.dtype.kind == "M":
        frame = frame.reset_index(names=frame.index.name or "time", allow_duplicates=True)
    rows = pl.int_range(1, len(frame) + 1, eager=True)
    check_row_count(len(rows))
    sample = list(_as_records(frame.head(records.SAMPLED_ROWS)))
    if records.need_opening(sample) or any(dict in map(type, record.values()) for record in sample):
        return record_batches(records.numbered(_as_records(frame)), mapped, "row")
    layout = recognise(map(str, frame.columns), mapped)

    def converted(role: str, name: str, column: Any) -> pl.Series:
        if column.dtype.kind in "Mm":
            return pl.Series(column.to_numpy(f"{column.dtype.kind}8[us]"))
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
            return pl.Series(column.to_numpy())
        return from_objects(role, name, column.astype(object).where(column.notna(), None).tolist(), rows)

    def fetch(role: str, name: str) -> Iterator[pl.Series]:
        return (converted(role, name, column) for label, column in frame.items() if str(label) == name)

    return _frame_batches(layout, by_role(layout, fetch))


def _as_records(frame: Any) -> Iterator[text.Record]:
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    return (dict(zip(map(str, frame.columns), row, strict=True)) for row in rows)


def _frame_batches(layout: Layout, columns: dict[str, list[pl.Series]]) -> Iterator[Batch]:
    count = len(columns["input"][0])
    for start in range(0, count, BATCH_ROWS):
        rows = pl.int_range(start + 1, min(count, start + BATCH_ROWS) + 1, eager=True)
        parts = {role: [_simple(values.slice(start, BATCH_ROWS)) for values in columns[role]] for role in columns}
        is_filled = pl.select(pl.any_horizontal(values.is_not_null() for part in parts.values() for values in part))
        filled = is_filled.to_series()
        kept = {role: [each.filter(filled) for each in parts[role]] for role in parts}
        yield Batch(layout, rows.filter(filled), kept, place="row")


def _simple(values: pl.Series) -> pl.Series:
    if values.dtype.is_float():
        return values.fill_nan(None)  # which is how pandas leaves a cell empty
    return values.cast(pl.String) if values.dtype in (pl.Categorical, pl.Enum, pl.Boolean, pl.Null) else values
