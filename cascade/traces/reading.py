"""From one file or DataFrame to a Trace. Whatever holds the rows, they are handed on as batches of columns."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import polars as pl

from cascade import cache
from cascade.progress import progress_bar
from cascade.traces import text
from cascade.traces.assembly import Batch, Reading, assemble
from cascade.traces.cells import from_objects
from cascade.traces.formats import FORMATS, recognise
from cascade.traces.formats.cascade_parquet import is_stored, parquet_faults, read_stored, rewound, write_stored
from cascade.traces.formats.table import Layout, Table
from cascade.traces.limits import ColumnsNotFoundError, TraceError, check_row_count
from cascade.traces.text import BATCH_ROWS, Piece, Record
from cascade.traces.trace import Trace

FRAME_NAME = "DataFrame"

_PARQUET_MAGIC = b"PAR1"
_JSON = re.compile(r"\s*(\{|\[\s*[{\]])")
_JSON_LINES = re.compile(r"\s*\{ *\S")
_DOCUMENT_KEYS = "|".join(re.escape(key) for each in FORMATS for key in each.document_keys)
_NOT_A_REQUEST = re.compile(rf'\s*\{{(.*"({_DOCUMENT_KEYS})"|\s*"[^"]*"\s*:\s*\[\s*\{{)')
_SNIFFED_CHARACTERS = 100_000


def read_dataframe(frame: Any, reading: Reading) -> Trace:
    read = _from_polars if isinstance(frame, pl.DataFrame | pl.LazyFrame) else _from_pandas
    try:
        return replace(assemble(read(frame, reading.columns), reading, "row"), name=FRAME_NAME)
    except TraceError as error:
        raise error.in_file(FRAME_NAME, "row") from None


def read_file(name: str, reading: Reading) -> Trace:
    """A large file is read once, and then comes from the cache until its content or `reading` changes."""
    try:
        with text.rereadable(name) as file:
            sha256, size = cache.checksum(file), file.seek(0, os.SEEK_END)
            if _is_parquet(file) and is_stored(file):
                return Trace(name, **read_stored(file, name), file_sha256=sha256)
            store, key = cache.TraceCache(), size >= cache.LARGE_FILE_BYTES and _cache_key(name, sha256, reading)
            if key and (fields := store.read(key, lambda entry: read_stored(entry, name))):
                return Trace(name, **fields, file_sha256=sha256)
            trace = replace(_parse(file, name, size, reading), name=name, file_sha256=sha256)
            if key and cache.checksum(file) == sha256:  # a log may have grown meanwhile
                store.write(key, functools.partial(write_stored, vars(trace)))
                store.trim(store.limit_bytes)
            return trace
    except TraceError as error:
        raise error.in_file(name) from None


def _cache_key(name: str, sha256: str, reading: Reading) -> str:
    return cache.key_of(sha256, reading, [each.class_of_file(Path(name).name) for each in FORMATS], _readers_version())


@functools.cache
def _readers_version() -> str:
    return cache.key_of(*(source.read_bytes() for source in sorted(Path(__file__).parent.rglob("*.py"))))


def _is_parquet(file: BinaryIO) -> bool:
    return rewound(file).read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC


def _parse(file: BinaryIO, name: str, size: int, reading: Reading) -> Trace:
    with progress_bar("reading", size, "bytes", shown=True) as report:
        if _is_parquet(file):
            with parquet_faults():
                place, batches = "row", _from_polars(pl.scan_parquet(rewound(file)), reading.columns)
        else:
            place, batches = _from_text(text.text_pieces(rewound(file), name, report), reading.columns)
        try:
            return assemble(batches, reading, place, Path(name).name)
        except TraceError as error:
            raise error.in_file(name, place) from None


def _from_text(pieces: Iterator[Piece], mapped: Mapping[str, str]) -> tuple[str, Iterator[Batch]]:
    """With the word for what a batch's `lines` count."""
    first = text.without_comments(next((piece for piece in pieces if not piece.text.isspace()), Piece(1, "")))
    if first.text.startswith("version https://git-lfs"):
        raise TraceError(
            "is a Git LFS pointer, not the data. Run `git lfs pull` in its repository, or download the raw file."
        )
    pieces = itertools.chain([first], pieces)
    if _JSON_LINES.match(first.text) and not _NOT_A_REQUEST.match(first.text[:_SNIFFED_CHARACTERS]):
        return "line", _from_records(map(text.parse_json_lines, pieces), mapped)
    if _JSON.match(first.text):
        return "request", _from_records(_requests_in(text.parse_json_document(pieces)), mapped)
    try:
        header, parts = text.read_table(pieces, lambda names: recognise(names, mapped))
    except ColumnsNotFoundError:
        lines = first.text.split("\n", text.TITLE_LINES)[: text.TITLE_LINES]
        if any(content.startswith('{"') for content in lines):
            line = next(line for line, content in enumerate(lines, start=1) if content.strip())
            raise TraceError("not JSON, unlike the lines below it. Remove it, or start it with #.", line) from None
        raise
    return "line", (_table_batch(rows, header) for rows in parts)


def _by_role(layout: Layout, fetch: Callable[[str, str], Iterable[pl.Series]]) -> dict[str, list[pl.Series]]:
    """`fetch` takes a role and a name, and gives every column of that name."""
    return {
        role: [values.alias(name) for name in column.names for values in fetch(role, name)]
        for role, column in layout.columns.items()
    }


def _table_batch(rows: text.TableRows, header: text.Header[Layout]) -> Batch:
    def fetch(role: str, name: str) -> Iterator[pl.Series]:
        return (rows.column(at) for at, other in enumerate(header.names) if other == name)

    return Batch(header.meaning, rows.lines, _by_role(header.meaning, fetch), header.delimiter)


def _requests_in(document: Any) -> Iterator[list[tuple[int, Record]]]:
    """In groups, and each after its number."""
    if isinstance(document, dict):
        owner = next((each for each in FORMATS if document.keys() & each.document_keys), Table())
        document = owner.requests_in(document)
    for number, record in enumerate(document, start=1):
        if not isinstance(record, dict):
            raise TraceError(f"expected a JSON object, found {record!r:.40}.", number)
    for start in range(0, len(document), BATCH_ROWS):
        yield list(enumerate(document[start : start + BATCH_ROWS], start=start + 1))


def _from_records(groups: Iterable[list[tuple[int, Record]]], mapped: Mapping[str, str]) -> Iterator[Batch]:
    names: dict[str, Any] = {}  # so far: an optional key may first appear anywhere
    for group in filter(None, groups):
        records = [_flattened(record) for _, record in group]
        names |= dict.fromkeys(itertools.chain.from_iterable(records))
        yield _json_batch(records, pl.Series([line for line, _ in group]), names, mapped)


def _json_batch(records: list[Record], lines: pl.Series, names: Iterable[str], mapped: Mapping[str, str]) -> Batch:
    def fetch(role: str, name: str) -> list[pl.Series]:
        return [from_objects(role, name, [record.get(name) for record in records], lines)]

    layout = recognise((name for name in names if name.isprintable() or name.isascii()), mapped, is_json=True)
    return Batch(layout, lines, _by_role(layout, fetch), is_json=True)


def _flattened(record: Record) -> Record:
    """A nested key goes by its path, as in `usage.prompt_tokens`."""
    if dict not in map(type, record.values()):
        return record
    flat: Record = {}
    for name, value in record.items():
        inner = _flattened(value) if isinstance(value, dict) else None
        flat |= {name: value} if inner is None else {f"{name}.{key}": item for key, item in inner.items()}
    return flat


def _from_polars(frame: Any, mapped: Mapping[str, str]) -> Iterator[Batch]:
    """Only the columns that have a role are read."""
    table: pl.LazyFrame = frame.lazy()
    by_name: dict[str, pl.Expr] = {}
    for position, (name, dtype) in enumerate(table.collect_schema().items()):
        column, fields = pl.nth(position), dtype.fields if isinstance(dtype, pl.Struct) else []
        by_name |= {f"{name}.{field.name}": column.struct[at] for at, field in enumerate(fields)} or {name: column}
    layout = recognise(by_name, mapped)
    check_row_count(table.select(pl.len()).collect().item())
    read = table.select(**{name: by_name[name] for column in layout.columns.values() for name in column.names})
    frame = read.collect()
    return _frame_batches(layout, _by_role(layout, lambda role, name: [frame[name]]))


def _from_pandas(frame: Any, mapped: Mapping[str, str]) -> Iterator[Batch]:
    """Column by column, which needs no pyarrow."""
    if frame.index.name is not None or frame.index.dtype.kind == "M":
        frame = frame.reset_index(names=frame.index.name or "time", allow_duplicates=True)
    layout = recognise(map(str, frame.columns), mapped)
    rows = pl.int_range(1, len(frame) + 1, eager=True)
    check_row_count(len(rows))

    def converted(role: str, name: str, column: Any) -> pl.Series:
        if column.dtype.kind in "Mm":
            return pl.Series(column.to_numpy(f"{column.dtype.kind}8[us]"))
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
            return pl.Series(column.to_numpy())
        return from_objects(role, name, column.astype(object).where(column.notna(), None).tolist(), rows)

    def fetch(role: str, name: str) -> Iterator[pl.Series]:
        return (converted(role, name, column) for label, column in frame.items() if str(label) == name)

    return _frame_batches(layout, _by_role(layout, fetch))


def _frame_batches(layout: Layout, columns: dict[str, list[pl.Series]]) -> Iterator[Batch]:
    count = len(columns["input"][0])
    for start in range(0, count, BATCH_ROWS):
        rows = pl.int_range(start + 1, min(count, start + BATCH_ROWS) + 1, eager=True)
        parts = {role: [_simple(values.slice(start, BATCH_ROWS)) for values in columns[role]] for role in columns}
        is_filled = pl.select(pl.any_horizontal(values.is_not_null() for part in parts.values() for values in part))
        filled = is_filled.to_series()
        yield Batch(
            layout, rows.filter(filled), {role: [each.filter(filled) for each in parts[role]] for role in parts}
        )


def _simple(values: pl.Series) -> pl.Series:
    if values.dtype.is_float():
        return values.fill_nan(None)  # which is how pandas leaves a cell empty
    return values.cast(pl.String) if values.dtype in (pl.Categorical, pl.Enum, pl.Boolean, pl.Null) else values
