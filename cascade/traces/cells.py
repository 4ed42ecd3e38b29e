"""The values of a column, however a spreadsheet or a locale has written them: numbers, dates and block ids."""

import contextlib
import re
from array import array
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cascade.traces import limits
from cascade.traces.limits import TraceError

_SPACING = "[ '’_\u00a0\u202f]"  # noqa: RUF001

_PUNCTUATION = str.maketrans(dict.fromkeys("[](){},;|'\"", " "))
_ID_COLUMN = {"id": pl.UInt64}
_WHOLE = re.compile(r"-?\d{1,20}|-?\d{1,15}\.0+")  # a float of more digits has lost some

_MESSAGE_KEYS = ("input", "output", "in", "out", "prompt", "completion", "content", "text", "messages", "arguments")
_MOST_LETTERS_SHOWN = 8

_EXAMPLE = "2023-11-16 18:15:46.68"
_YEAR_1000_US = -30_610_224_000 * 10**6
_DATE = r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(?:[ T]|$)|^\d{8}T|\d:\d\d"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH, _DAY, _YEAR = rf"(?<month>{'|'.join(_MONTHS)})[a-z]*\.?", r"(?<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?<year>\d{4})"
_WEEKDAY, _THEN = (
    r"(?i)^\[?(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?",
    r"(?:(?::|,? +(?:@|at)? *)(?<time>[^\]]*))?\]?$",
)
_WITH_MONTH_NAMES = (
    rf"{_WEEKDAY}{_DAY}[-/ ]{_MONTH},?[-/ ]{_YEAR}{_THEN}",  # 16 Nov 2023, and as nginx and HTTP write it
    rf"{_WEEKDAY}{_MONTH} +{_DAY},? {_YEAR}{_THEN}",  # Nov 16, 2023, and as Kibana writes it
    rf"{_WEEKDAY}{_MONTH} +{_DAY} (?<time>\d.*) {_YEAR}$",  # as `date` writes it
)
_YEAR_LAST = r"^(\d\d?)[-/](\d\d?)[-/](\d{4})"
_ORDERS = {"day": "${3}-${2}-${1}", "month": "${3}-${1}-${2}"}  # by what comes first
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p")
_WITH_ZONE, _WITHOUT_ZONE = "%Y-%m-%d %H:%M:%S%.f%#z", "%Y-%m-%d %H:%M:%S%.f"
_REWRITES = {
    r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)": "${1}-${2}-${3} ${4}:${5}:${6}",
    r"^(\d{4})[/.](\d\d?)[/.](\d\d?)": "${1}-${2}-${3}",
    r"^(\d\d?)\.(\d\d?)\.(\d{4})": "${3}-${2}-${1}",  # with points, the day always comes first
    r"^([\d-]+)(?:[Tt]|,? +)": "${1} ",
    r"^([\d-]+)$": "${1} 00:00",
    r"(:\d\d),(\d)": "${1}.${2}",
    r"(?i) *(?:z|utc|gmt)$": "+00:00",
}


class Cells(NamedTuple):
    """Some rows of one column, under the name that the user gave it."""

    values: pl.Series
    lines: pl.Series

    @property
    def name(self) -> str:
        return self.values.name

    def refuse(self, is_faulty: pl.Series, problem: Callable[[str], str]) -> None:
        """Stop at the first faulty cell. `problem` gets its value, quoted, unless that could be part of a message."""
        if is_faulty.any():
            row = is_faulty.arg_true()[0]
            shown = self.values.slice(row, 1).dt.to_string()[0] if self.values.dtype.is_temporal() else self.values[row]
            most_letters = 0 if is_message_key(self.name) else _MOST_LETTERS_SHOWN
            is_prose = isinstance(shown, str) and sum(map(str.isalpha, shown)) > most_letters
            raise TraceError(f"{self.name} {problem('text' if is_prose else f'{shown!r:.40}')}", self.lines[row])


def is_message_key(name: str) -> bool:
    """Whether logs keep prompts or replies under such a name. Those are never looked into, and never shown."""
    return name.rpartition(".")[2].strip().lower() in _MESSAGE_KEYS


def parse_numbers(cells: Cells, delimiter: str | None, notes: list[str], *, whole: bool = False) -> pl.Series:
    """Null for an empty cell."""
    values = cells.values
    if values.dtype.is_integer():
        return values.cast(pl.Float64)
    if values.dtype.is_numeric():
        numbers = values.cast(pl.Float64)
    elif values.dtype == pl.String:
        numbers = _from_text(cells, delimiter, notes, whole)
    else:
        numbers = pl.repeat(None, len(values), dtype=pl.Float64, eager=True)
    is_faulty = values.is_not_null() & ~numbers.is_finite().fill_null(False)
    cells.refuse(is_faulty, lambda value: f"must be a finite number, not {value}.")
    return numbers


def parse_tokens(cells: Cells, delimiter: str | None, notes: list[str]) -> pl.Series:
    if cells.values.dtype.is_integer() and cells.values.is_between(0, limits.MAX_TOKENS).all():
        return cells.values.cast(pl.Int32)
    tokens = parse_numbers(cells, delimiter, notes, whole=True)
    is_faulty = (tokens != tokens.floor()) | (tokens < 0) | (tokens > limits.MAX_TOKENS)
    cells.refuse(is_faulty, lambda value: f"must be a whole number from 0 to {limits.MAX_TOKENS:,}, not {value}.")
    return tokens.cast(pl.Int32)


def _from_text(cells: Cells, delimiter: str | None, notes: list[str], whole: bool) -> pl.Series:
    """Read the column with a decimal point, and with a decimal comma. Its values must rule one out, or agree."""
    texts = cells.values
    plain = texts.cast(pl.Float64, strict=False)
    may_group_by_points = delimiter == ";" or (whole and delimiter is not None)
    has_points = may_group_by_points and texts.str.contains(".", literal=True).any()
    if plain.null_count() == texts.null_count() and not has_points:
        return plain

    def misfits(numbers: pl.Series) -> int:
        return int(numbers.null_count() - texts.null_count() + ((numbers != numbers.floor()).sum() if whole else 0))

    readings = {",": _read(texts, point=".", group=","), ".": _read(texts, point=",", group=".")}
    has_commas = texts.str.contains(",", literal=True).any()
    group = min(readings, key=lambda group: misfits(readings[group]))
    if not any(map(misfits, readings.values())):
        is_ambiguous = readings[","] != readings["."]
        if is_ambiguous.any() and delimiter == ";" and has_commas and not whole:  # why such tables have semicolons
            notes.append(f"took ',' in {cells.name} for a decimal comma")
            return readings["."]
        cells.refuse(
            is_ambiguous, lambda value: f"is {value}, which is ambiguous. Write it without thousands separators."
        )
    if group == "." and delimiter != ";" and not has_commas:  # more likely fractions than thousands
        return readings[","]
    if texts.str.contains(group, literal=True).any():
        notes.append(f"took {group!r} in {cells.name} to separate thousands")
    return readings[group]


def _read(texts: pl.Series, point: str, group: str) -> pl.Series:
    """Null for a value that is not written in this way."""
    separator = f"(?:[{group}]|{_SPACING})"
    is_grouped = texts.str.contains(rf"^[+-]?[1-9]\d{{0,2}}(?:{separator}\d{{3}})+(?:[{point}]\d*)?$")
    bare = texts.str.replace_all(separator, "").zip_with(is_grouped.fill_null(False), texts)
    return bare.str.replace_many([point, group], [".", "?"]).cast(pl.Float64, strict=False)


def holds_dates(values: pl.Series) -> bool:
    if values.dtype == pl.String:
        return bool(values.drop_nulls().head(1).str.contains(_DATE).any()) or _names_months(values)
    return values.dtype in (pl.Datetime, pl.Date, pl.Duration)


def parse_microseconds(cells: Cells, notes: list[str]) -> pl.Series:
    """From 1970, which a float holds exactly. A date without a zone is in UTC."""
    values = cells.values
    if values.dtype == pl.Duration:
        return values.dt.total_microseconds().cast(pl.Float64)
    if values.dtype != pl.String:
        return values.dt.epoch("us").cast(pl.Float64)
    if _names_months(values):
        moments = _year_first(_with_month_numbers(values))
    else:
        moments = _year_last(cells, notes) if values.str.contains(_YEAR_LAST).any() else _year_first(values)
    is_faulty = moments.is_null() & values.is_not_null()
    cells.refuse(is_faulty, lambda value: f"must be like {_EXAMPLE}, not {value}.")
    return moments.cast(pl.Float64)


def _names_months(texts: pl.Series) -> bool:
    return any(texts.drop_nulls().head(1).str.contains(form).any() for form in _WITH_MONTH_NAMES)


def _with_month_numbers(texts: pl.Series) -> pl.Series:
    """And with the year first."""
    for form in _WITH_MONTH_NAMES:
        texts = texts.str.replace(form, "${year}-${month}-${day} ${time}")
    numbers = {f"-{name}-": f"-{number}-" for number, name in enumerate(_MONTHS, 1)}
    return texts.str.replace_many(numbers, ascii_case_insensitive=True).str.strip_chars_end()


def _year_first(texts: pl.Series) -> pl.Series:
    has_zone = texts.drop_nulls().head(1).str.contains(r"\+").any()
    moments = _parsed(texts, _WITH_ZONE if has_zone else _WITHOUT_ZONE)
    if moments.null_count() > texts.null_count():
        for pattern, replacement in _REWRITES.items():
            texts = texts.str.replace(pattern, replacement)
    for form in (f"%Y-%m-%d {clock}{zone}" for clock in _CLOCKS for zone in ("", "%#z")):
        if moments.null_count() > texts.null_count():
            moments = moments.fill_null(_parsed(texts, form))
    return moments


def _year_last(cells: Cells, notes: list[str]) -> pl.Series:
    """Only if a day above 12 shows whether the day or the month comes first."""
    readings = {first: _year_first(cells.values.str.replace(_YEAR_LAST, order)) for first, order in _ORDERS.items()}
    first, other = sorted(readings, key=lambda first: readings[first].null_count())
    if readings[first].null_count() == readings[other].null_count():
        is_ambiguous = readings[first] != readings[other]
        cells.refuse(is_ambiguous, lambda value: f"must be like {_EXAMPLE}: in {value}, either could be the month.")
    else:
        notes.append(f"inferred that the {first} comes first in {cells.name}")
    return readings[first]


def _parsed(texts: pl.Series, form: str) -> pl.Series:
    moments = texts.str.to_datetime(form, time_unit="us", strict=False, cache=False).dt.epoch("us")
    return moments.set((moments < _YEAR_1000_US).fill_null(False), None)  # the year of 12-05-24 is not 12


def packed_ids(lists: Sequence[Any], name: str, lines: pl.Series) -> pl.Series:
    packed = _pack_texts(lists) or [None if ids is None else _pack(ids) for ids in lists]
    for row, ids in enumerate(lists):
        if packed[row] is None and ids is not None:
            raise TraceError(f"{name} must be a list of 64-bit integers.", lines[row])
    return pl.Series(name, packed, pl.Binary)


def _pack_texts(lists: Sequence[Any]) -> list[bytes | None]:
    """All at once, which is several times quicker. Empty unless all are text: plain numbers with commas between."""
    if not {*map(type, lists)} <= {str, type(None)}:
        return []
    texts = [text and text.strip("[ ]") for text in lists]
    filled = [*filter(None, texts)]
    with contextlib.suppress(pl.exceptions.PolarsError, UnicodeError):
        column = ",,".join(filled).encode()  # so that a null stands between one list and the next
        ids = pl.read_csv(column, has_header=False, eol_char=",", separator="\0", quote_char=None, schema=_ID_COLUMN)
        gaps = ids["id"].is_null().arg_true().to_list()
        if len(gaps) == len(filled) - 1:
            numbers = memoryview(ids["id"].fill_null(0).to_numpy().data)
            packed = (bytes(numbers[gap + 1 : end]) for gap, end in pairwise([-1, *gaps, len(ids)]))
            return [None if text is None else next(packed) if text else b"" for text in texts]
    return []


def _pack(ids: Any) -> bytes | None:
    if isinstance(ids, str):
        ids = ids.translate(_PUNCTUATION).split()
        with contextlib.suppress(ValueError):
            ids = list(map(int, ids))
    elif isinstance(ids, np.ndarray | tuple):
        ids = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
    if not isinstance(ids, list):
        return None
    with contextlib.suppress(TypeError, OverflowError):
        return array("Q", ids).tobytes()
    # Hashes also come signed, as floats, or as text.
    numbers = [int(text.partition(".")[0]) for text in map(str, ids) if _WHOLE.fullmatch(text)]
    if len(numbers) < len(ids) or not -(2**63) <= min(numbers) <= max(numbers) < 2**64:
        return None
    return array("Q", [number % 2**64 for number in numbers]).tobytes()


def lists_of_names(lists: Sequence[Any], name: str) -> pl.Series:
    """From lists, or from lists that were written as text. Null for an empty one."""
    texts = ("" if each is None else str(list(each) if isinstance(each, np.ndarray) else each) for each in lists)
    names = [text.encode(errors="replace").decode().translate(_PUNCTUATION).split() or None for text in texts]
    return pl.Series(name, names, pl.List(pl.String))


def from_objects(role: str, name: str, values: Sequence[Any], lines: pl.Series) -> pl.Series:
    """Python values of any mix of types, as text that is then read like a table's."""
    if role == "hash_ids":
        return packed_ids(values, name, lines)
    if role == "wait_for":
        return lists_of_names(values, name)
    texts = [None if value is None else str(value) for value in values]
    try:
        return pl.Series(name, texts, pl.String)
    except (UnicodeError, TypeError):  # JSON can spell half a surrogate pair
        return pl.Series(name, [text and text.encode(errors="backslashreplace").decode() for text in texts], pl.String)
