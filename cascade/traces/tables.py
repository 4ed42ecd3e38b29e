"""Delimited tables without hashes: Azure's, and plain arrival, input and output columns."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from cascade.errors import CascadeError, CascadeWarning
from cascade.traces.rows import Row, RowError, parse_number, parse_tokens
from cascade.traces.trace import DEFAULT_CLASS

_TITLE_LINES = 20


class _Layout(NamedTuple):
    format: str
    arrival: str
    input: str
    output: str


_LAYOUTS = (
    _Layout("azure", "TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    _Layout("table", "arrival_s", "input_tokens", "output_tokens"),
    _Layout("vidur", "arrived_at", "num_prefill_tokens", "num_decode_tokens"),
)


def read_table(text: str, path: Path) -> tuple[str, list[Row]]:
    """The format's name and the rows."""
    layout, delimiter, header_line, header = _find_header(text, path)
    for name in (*layout[1:], "class"):
        if header.count(_plain(name)) > 1:
            raise RowError(header_line, f"two columns are named {name}. Remove one.")
    if any("hash" in name for name in header):
        message = f"{path}: hashes in a table are not read, so no request shares a prefix."
        warnings.warn(message, CascadeWarning, stacklevel=2)

    arrival_at, input_at, output_at = (header.index(_plain(name)) for name in layout[1:])
    class_at = header.index("class") if "class" in header else None
    rows = []
    origin = None
    for line, cells in _records(text, delimiter):
        if line <= header_line or not any(cells):
            continue
        if any(cells[len(header) :]):
            raise RowError(line, f"{len(cells)} values under {len(header)} column names.")
        cells += [""] * (len(header) - len(cells))
        if layout.format == "azure":
            moment = _parse_moment(cells[arrival_at], layout.arrival, line)
            origin = origin or moment
            arrival_s = (moment - origin).total_seconds()
        else:
            arrival = cells[arrival_at] if delimiter == "," else cells[arrival_at].replace(",", ".")
            arrival_s = parse_number(arrival, layout.arrival, line)
        input_tokens = parse_tokens(cells[input_at], layout.input, line)
        output_tokens = parse_tokens(cells[output_at], layout.output, line)
        class_name = "" if class_at is None else cells[class_at]
        rows.append(Row(line, arrival_s, input_tokens, output_tokens, class_name or DEFAULT_CLASS))
    return layout.format, rows


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise RowError(reader.line_num, f"not a well-formed table ({error}).") from None


def _find_header(text: str, path: Path) -> tuple[_Layout, str, int, list[str]]:
    for line, content in enumerate(itertools.islice(io.StringIO(text, newline=""), _TITLE_LINES), start=1):
        for delimiter in ",;\t|":
            header = [_plain(name) for name in content.split(delimiter)]
            for layout in _LAYOUTS:
                if all(_plain(name) in header for name in layout[1:]):
                    return layout, delimiter, line, header
    known = "; or ".join(", ".join(layout[1:]) for layout in _LAYOUTS)
    raise CascadeError(
        f"{path} is in no known trace format. Give Bailian or Mooncake JSON Lines, or a table with the columns {known}."
    )


def _plain(column_name: str) -> str:
    return re.sub(r"[\W_]", "", column_name).lower()


def _parse_moment(value: str, field: str, line: int) -> datetime:
    try:
        moment = datetime.fromisoformat(value)
    except ValueError:
        raise RowError(line, f"{field} must be like 2023-11-16 18:15:46.68, not {value!r:.40}.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
