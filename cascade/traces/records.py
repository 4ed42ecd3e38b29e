"""From JSON objects to batches of columns: however deep the requests lie, and even where they are written as text."""

import ast
import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import polars as pl

from cascade import storage
from cascade.traces.cells import from_objects, is_message_key
from cascade.traces.formats import FORMATS, recognise
from cascade.traces.formats.roles import TIMES, USUAL_NAMES, VAGUE_NAMES, plain_name, stem_and_unit
from cascade.traces.formats.table import Layout, Table
from cascade.traces.gathering import Batch
from cascade.traces.limits import ColumnsNotFoundError, TraceError
from cascade.traces.text import BATCH_ROWS, Record

Group = list[tuple[int, Record]]  # each after its line's number, or its own

SAMPLED_ROWS = 200
# A key of a usage record and its number, under any quoting.
USAGE_AS_TEXT = re.compile(r"""(?:[tT]okens|["']input)[\\"']+ ?: ?[\\"']*\d""")


def by_role(layout: Layout, fetch: Callable[[str, str], Iterable[pl.Series]]) -> dict[str, list[pl.Series]]:
    """`fetch` takes a role and a name, and gives every column of that name."""
    return {
        role: [values.alias(name) for name in column.names for values in fetch(role, name)]
        for role, column in layout.columns.items()
    }


def numbered(values: Iterable[Any]) -> Iterator[Group]:
    counted = enumerate(values, start=1)
    while group := list(itertools.islice(counted, BATCH_ROWS)):
        for number, record in group:
            if not isinstance(record, dict):
                raise TraceError(f"expected a JSON object, found {type(record).__name__}.", number)
        yield group


def need_opening(records: Iterable[Record]) -> bool:
    """Whether rows of a table hold more than their columns show."""
    return any(_owner([record]) or any(_is_written_object(*item) for item in record.items()) for record in records)


def record_batches(
    groups: Iterable[Group], mapped: Mapping[str, str], place: str, delimiter: str | None = None
) -> Iterator[Batch]:
    """`place` is the word for what the numbers count, and `delimiter` is that of a table whose rows these are."""
    groups = filter(None, groups)
    head = next(groups, [])
    head += next(groups, []) if len(head) == 1 else []
    groups, sample = itertools.chain([head], groups), [record for _, record in head[:SAMPLED_ROWS]]
    is_lone, owner = len(head) == 1, _owner(sample)
    if owner and owner.is_one_record and not is_lone:
        raise TraceError("another run starts here. Keep one run in each file.", head[1][0])
    if owner is None and (key := _holding_key(sample, mapped, is_lone)):
        inner, place = _taken_apart(groups, lambda record: _held(record, key), is_lone, place)
        return record_batches(inner, mapped, place)
    if owner:
        groups, place = _taken_apart(groups, owner.requests_in, is_lone, place)
    return _batches(groups, mapped, place, delimiter)


def _owner(records: list[Record]) -> Table | None:
    return next((each for record in records for each in FORMATS if each.claims(record)), None)


def _taken_apart(
    groups: Iterator[Group], rows_in: Callable[[Record], list[Any]], is_lone: bool, place: str
) -> tuple[Iterator[Group], str]:
    """The rows of a file's only object are numbered. Any others go by their object's number."""

    def rows_at(number: int, record: Record) -> Group:
        try:
            return [(number, row) for group in numbered(rows_in(record)) for _, row in group]
        except TraceError as error:
            raise TraceError(
                str(error), None if is_lone and str(error).startswith(("is ", "does ")) else number
            ) from None

    parts = ([row for number, record in group for row in rows_at(number, record)] for group in groups)
    if is_lone:
        return numbered(row for part in parts for _, row in part), "request"
    return parts, "object" if place == "request" else place


def _holding_key(sample: list[Record], mapped: Mapping[str, str], is_lone: bool) -> str | None:
    """The path of the list that holds the requests, where the objects are only pages or sessions of them."""

    def are_requests(records: list[Record]) -> bool:
        with contextlib.suppress(ColumnsNotFoundError):
            names = {name: None for record in records for name in _flattened(record, opens_text=True)}
            return bool(_owner(records) or recognise(names, mapped, is_json=True))
        return False

    if not is_lone and are_requests(sample):
        return None
    for key, value in (item for record in sample for item in _flattened(record, opens_text=False).items()):
        inner = [each for each in value[:SAMPLED_ROWS] if isinstance(each, dict)] if isinstance(value, list) else []
        if inner and (are_requests(inner) or _holding_key(inner[:1], mapped, is_lone=False)):
            return key
    return None


def _held(record: Record, key: str) -> list[Any]:
    """They belong to the session that their holder names, if it names one, and the first is sent at its time."""
    flat = _flattened(record, opens_text=False)
    held = flat[key] if isinstance(flat.get(key), list) else []
    shared = {name: value for name, value in flat.items() if plain_name(name) in USUAL_NAMES["session"].split()}
    if not shared or not held or not all(isinstance(each, dict) for each in held):
        return held
    times = USUAL_NAMES["arrival"].split()
    start = {name: value for name, value in flat.items() if stem_and_unit(name)[0] in times}
    is_timed = any(stem_and_unit(name)[0] in (*times, *VAGUE_NAMES["arrival"].split()) for name in held[0])
    return [shared | ({} if is_timed else start) | held[0], *(shared | each for each in held[1:])]


def _batches(groups: Iterable[Group], mapped: Mapping[str, str], place: str, delimiter: str | None) -> Iterator[Batch]:
    names: dict[str, None] = {}  # so far: an optional key may first appear anywhere
    records: list[Record] = []
    lines: list[int] = []
    opens_text, complaint = False, None
    for group in filter(None, groups):
        sample = (_flattened(record, opens_text=False) for _, record in group[:: 1 + len(group) // SAMPLED_ROWS])
        opens_text = opens_text or any(_is_written_object(*item) for flat in sample for item in flat.items())
        flat_records = [record for _, record in group]
        if opens_text or dict in map(type, itertools.chain.from_iterable(map(dict.values, flat_records))):
            flat_records = [_flattened(record, opens_text) for record in flat_records]
        if set().union(*flat_records) - names.keys():
            names |= dict.fromkeys(itertools.chain.from_iterable(flat_records))
        records += flat_records
        lines += [line for line, _ in group]
        try:
            layout = recognise(filter(_is_text, names), mapped, is_json=delimiter is None)
        except ColumnsNotFoundError as error:  # a log may start with calls that failed
            if len(records) > BATCH_ROWS:
                raise
            complaint = error
            continue
        numbers = pl.Series(lines)
        yield Batch(layout, numbers, _columns(layout, records, numbers), delimiter, delimiter is None, place)
        records, lines = [], []
    if records and complaint:
        raise complaint


def _is_text(name: str) -> bool:
    return name.isprintable() or name.isascii()


def _columns(layout: Layout, records: list[Record], lines: pl.Series) -> dict[str, list[pl.Series]]:
    def fetch(role: str, name: str) -> list[pl.Series]:
        values = [each.get(name) for each in records]
        is_alone = len(layout.columns[role].names) == 1 and role not in ("hash_ids", "wait_for")
        numbers = _as_numbers(role, values) if is_alone else None
        return [from_objects(role, name, values, lines) if numbers is None else numbers]

    return by_role(layout, fetch)


def _as_numbers(role: str, values: list[Any]) -> pl.Series | None:
    """Where all the values are numbers, which saves a trip through text."""
    kinds = {*map(type, values)} - {type(None)}
    with contextlib.suppress(TypeError, OverflowError):
        if kinds == {int}:
            return pl.Series(values, dtype=pl.Int64)
        if kinds and kinds <= {int, float} and role in TIMES:
            numbers = pl.Series(values, dtype=pl.Float64)
            return numbers if role == "arrival" else numbers.fill_nan(None)
    return None


def _flattened(record: Record, opens_text: bool) -> Record:
    """A nested key goes by its path, as in `usage.prompt_tokens`."""
    if not opens_text and dict not in map(type, record.values()):
        return record
    flat: Record = {}
    for name, value in record.items():
        inner = _opened(value) if opens_text and _is_written_object(name, value) else value
        if isinstance(inner, dict):
            flat |= {f"{name}.{key}": item for key, item in _flattened(inner, opens_text).items()}
        else:
            flat[name] = value
    return flat


def _is_written_object(name: object, value: object) -> bool:
    if not isinstance(value, str) or not value.lstrip().startswith("{") or is_message_key(str(name)):
        return False
    return bool(USAGE_AS_TEXT.search(value)) or "attributes" in str(name).lower()


def _opened(text: str) -> Any:
    """From JSON, or from a dict as pandas writes one into a table. None if it is neither."""
    with contextlib.suppress(ValueError):
        return storage.parse_json(text)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return ast.literal_eval(text.strip())
    return None
