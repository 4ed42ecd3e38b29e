"""From a text file, compressed or not, to pieces of whole lines, and from those to the rows of a delimited table."""

import contextlib
import csv
import io
import itertools
import os
import re
import stat
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

import polars as pl

from cascade import storage
from cascade.progress import Progress, ignore_progress
from cascade.traces import limits
from cascade.traces.limits import ColumnsNotFoundError, TraceError

Record = dict[str, Any]
Meaning = TypeVar("Meaning")

BATCH_ROWS = 100_000
BYTE_ORDER_MARK = "\ufeff"  # which turns up in the middle of files that were joined
TITLE_LINES = 100  # the most that may stand above a header

_PIECE_BYTES = 4_000_000
_DELIMITERS = ",;\t|"
_SEPARATOR = "\0"  # which no text holds
_TOTALS = ["total", "totals", "grand_total", "sum"]


class Piece(NamedTuple):
    """Whole lines, unless one is longer than a trace's line may be."""

    first_line: int
    text: str

    def whole(self) -> str:
        """The text, for a reader that goes by lines."""
        last_line_characters = len(self.text) - self.text.rfind("\n", 0, -1) - 1
        if last_line_characters > limits.MAX_LINE_CHARACTERS:
            line = self.first_line + self.text.count("\n", 0, -1)
            raise TraceError(f"longer than the limit of {limits.MAX_LINE_CHARACTERS:,} characters in a line.", line)
        return self.text.removesuffix("\n")


class Header(NamedTuple, Generic[Meaning]):
    line: int
    delimiter: str
    names: list[str]
    meaning: Meaning  # what the caller made of the names


class TableRows(NamedTuple):
    cells: pl.Series  # a list of texts for each row
    lines: pl.Series

    def column(self, position: int) -> pl.Series:
        return self.cells.list.get(position, null_on_oob=True)


@contextlib.contextmanager
def rereadable(path: storage.PathLike) -> Iterator[BinaryIO]:
    """The file's bytes, to be read any number of times, even if it is a pipe."""
    # Opened again without its name, which xopen would trust over the content.
    with storage.opened(path) as named, open(named.fileno(), "rb", buffering=0, closefd=False) as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            yield file
            return
        content = io.BufferedReader(file).read(limits.MAX_PIPED_BYTES + 1)
        if len(content) > limits.MAX_PIPED_BYTES:
            raise TraceError(f"is a pipe of over the limit of {limits.MAX_PIPED_BYTES / 1e9:g} GB. Save it as a file.")
        yield io.BytesIO(content)


def text_pieces(file: BinaryIO, name: object, report: Progress = ignore_progress) -> Iterator[Piece]:
    """`name` is for errors, and `report` gets the bytes of the file that have been read."""
    line, characters = 1, 0
    for text in _ending_with_lines(storage.decode(_unpacked(file), name)):
        if (at := text.find("\0")) >= 0:
            raise TraceError(storage.NOT_TEXT, line + text.count("\n", 0, at))
        characters += len(text)
        check_unpacked_size(characters, file.tell(), limits.MAX_EXPANSION)
        next_line = line + text.count("\n")
        if next_line > limits.MAX_ROWS + 2:  # besides a header
            raise TraceError(f"has more than {limits.MAX_ROWS:,} lines, which is the limit. Split it.")
        yield Piece(line, text)
        line = next_line
        report(file.tell())


def decompressed(file: BinaryIO) -> BinaryIO:
    from xopen import xopen  # which imports every decompressor

    return xopen(file, "rb", threads=0)


def _unpacked(file: BinaryIO) -> Iterator[bytes]:
    with unpacking_faults():
        stream = decompressed(file)
        while chunk := stream.read(_PIECE_BYTES):
            yield chunk


@contextlib.contextmanager
def unpacking_faults() -> Iterator[None]:
    try:
        yield
    except TraceError:
        raise
    except Exception as error:  # each decompressor has a class of its own
        raise TraceError(f"is damaged or cut short ({error}). Copy or download it again.") from None


def _ending_with_lines(texts: Iterable[str]) -> Iterator[str]:
    """Each text takes the rest of its last line from the next, unless that line is already past the limit."""
    pending = ""
    for text in texts:
        if pending and (end := text.find("\n") + 1):
            yield pending + text[:end]
            pending = text[end:]
        elif len(pending := pending + text) > limits.MAX_LINE_CHARACTERS + _PIECE_BYTES:
            yield pending
            pending = ""
    if pending:
        yield pending


def check_unpacked_size(characters: int, packed_bytes: int, expansion: int) -> None:
    if characters > limits.MAX_UNPACKED_BYTES:
        raise TraceError(
            f"holds more than {limits.MAX_UNPACKED_BYTES / 1e9:g} GB of text, which is the limit. Split it."
        )
    if characters > max(limits.FREE_UNPACKED_BYTES, expansion * packed_bytes):
        raise TraceError(
            f"unpacks to more than {expansion:,} times its size, which is the limit. "
            "If it really is a trace, unpack it first."
        )


def read_table(
    pieces: Iterator[Piece], recognise: Callable[[list[str]], Meaning]
) -> tuple[Header[Meaning], Iterator[TableRows]]:
    """The header is the first line whose names, under any delimiter, `recognise` takes. Empty rows are left out."""
    # The module has one limit for the whole process, and by default a list of hashes exceeds it.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_CHARACTERS))
    first = next(pieces, Piece(1, ""))
    header = _find_header(first.whole().split("\n", TITLE_LINES)[:TITLE_LINES], recognise)
    body = Piece(header.line + 1, "".join(first.text.split("\n", header.line)[header.line :]))
    parts = _split(itertools.chain([body], pieces), header.delimiter)
    return header, (_filled(rows, len(header.names)) for rows in parts)


def with_headers_emptied(rows: TableRows, names: list[str], unused: Container[str] = ()) -> TableRows:
    """Where exports were joined, the header comes again. Such a row stays, without values, to be counted.

    So does a spreadsheet's row of totals. A later header may differ only in the `unused` names.
    """

    def simplified(cells: pl.Series) -> pl.Series:
        return cells.str.strip_chars(f' "{BYTE_ORDER_MARK}').str.to_lowercase().str.replace_all(" ", "_", literal=True)

    header, starts = simplified(pl.Series(names)).to_list(), simplified(rows.column(0))
    totals = starts.is_in(_TOTALS).arg_true().to_list()
    emptied = totals if totals == [len(starts) - 1] else []
    for row in starts.is_in(header).arg_true():
        cells = simplified(rows.cells[row]).to_list()
        if len({*cells} & {*header} - {""}) > max(1, len({*header} - {""}) // 2):
            pairs = itertools.zip_longest(names, header, cells[: len(names)], fillvalue="")
            if any(cell != own and name not in unused for name, own, cell in pairs):
                problem = "another header, with other columns. Keep each export in a file of its own."
                raise TraceError(problem, rows.lines[row])
            emptied.append(row)
    if not emptied:
        return rows
    is_kept = ~pl.int_range(len(rows.cells), eager=True).is_in(emptied)
    return rows._replace(cells=pl.select(pl.when(is_kept).then(rows.cells)).to_series())


def _find_header(lines: list[str], recognise: Callable[[list[str]], Meaning]) -> Header[Meaning]:
    widest, complaint = 0, ColumnsNotFoundError("is empty.")
    for (line, content), delimiter in itertools.product(enumerate(lines, start=1), _DELIMITERS):
        names = _names_in(content, delimiter)
        try:
            return Header(line, delimiter, names, recognise(names))
        except ColumnsNotFoundError as error:
            if (width := sum(map(bool, names))) > widest:
                widest, complaint = width, error
    raise complaint


def widest_row(start: str) -> list[str]:
    """Of the whole lines at a table's start, the one with the most names, under any delimiter."""
    lines = [line[: csv.field_size_limit()] for line in start.split("\n")[:-1][:TITLE_LINES]]
    rows = (_names_in(line, delimiter) for line, delimiter in itertools.product(lines, _DELIMITERS))
    return max(rows, key=lambda names: sum(map(bool, names)), default=[])


def _names_in(line: str, delimiter: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _split(pieces: Iterator[Piece], delimiter: str) -> Iterator[TableRows]:
    for piece in pieces:
        if '"' in piece.text:  # a quoted value may run on into the next piece
            yield from _split_quoted(piece.first_line, itertools.chain([piece], pieces), delimiter)
        else:  # which is several times quicker
            rows = pl.Series([piece.whole()]).str.split("\n").explode(empty_as_null=True)
            lines = pl.int_range(piece.first_line, piece.first_line + len(rows), eager=True)
            yield TableRows(rows.str.split(delimiter), lines)


def _split_quoted(first_line: int, pieces: Iterable[Piece], delimiter: str) -> Iterator[TableRows]:
    # Padding after a closing quote goes first: only a strict reader notices a quote that never closes.
    padding = re.compile(f'" +(?={re.escape(delimiter)}|$)', re.MULTILINE)
    texts = (f"{text}\n" for piece in pieces for text in padding.sub('"', piece.whole()).split("\n"))
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    while True:
        values, lines, characters = [], [], 0
        try:
            for cells in reader:
                values.append(_SEPARATOR.join(cells))
                lines.append(line)
                line, characters = first_line + reader.line_num, characters + len(values[-1])
                if len(values) == BATCH_ROWS or characters > limits.MAX_LINE_CHARACTERS:
                    break
        except csv.Error as error:
            raise TraceError(f"not a well-formed table ({error}). Check its quotes.", line) from None
        if not values:
            return
        yield TableRows(pl.Series(values).str.split(_SEPARATOR), pl.Series(lines))


def _filled(rows: TableRows, width: int) -> TableRows:
    def has_values(cells: pl.Series) -> pl.Series:
        return cells.list.join("").str.contains(r"\S")

    is_filled = has_values(rows.cells)
    cells, lines = rows.cells.filter(is_filled), rows.lines.filter(is_filled)
    if (cells.list.len() > width).any() and (overflows := has_values(cells.list.slice(width))).any():
        row = overflows.arg_true()[0]
        problem = f"{len(cells[row])} values under {width} column names. Quote any value that holds the delimiter."
        raise TraceError(problem, lines[row])
    return TableRows(cells, lines)
