"""Tables for a terminal, a notebook or a spreadsheet. Users' text is always shown as text."""

import html
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import polars as pl

from cascade.charts import labels
from cascade.errors import printable

if TYPE_CHECKING:
    from rich.console import Group

# The CSS classes that keep MathJax from reading a $ in a user's text as mathematics.
NOT_MATHEMATICS = "tex2jax_ignore mathjax_ignore"

_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": "$<$", ">": "$>$", "×": r"$\times$", "−": "$-$", "–": "--", "[": "{[}", "*": "{*}"}
)
_LATEX_INDENT = r"\quad "
_TEXT_WIDTH = 100
_GAP, _WIDEST_WORD, _WIDEST_LABEL = 3, 10, 24
_PADDING = "padding:0.2em 0.6em"
_FORMATS: dict[str | tuple[str, ...], Callable[[float], str]] = {
    ("_rate", "_share"): labels.percent,
    "_ratio": labels.ratio,
    ("_per_s", "violations", "_tokens"): labels.count,
    "_s": labels.duration,
    ("jain_index", "_by_class", "correlation"): labels.index,
}


class Row(NamedTuple):
    label: str  # indented under the row that it breaks down
    cells: list[str]


class Page(NamedTuple):
    """A table of figures, with a heading above it and notes below it."""

    heading: list[str]  # a title, and lines below it
    columns: list[str]
    sections: list[list[Row]]
    notes: list[str]


def for_terminal(page: Page, width: int) -> "Group":
    """Columns that do not fit go in further tables."""
    from rich import box  # only here, so that a run that prints JSON or nothing does not wait for Rich
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    def text(content: str, style: str = "") -> Text:
        return Text(printable(content), style)

    def table_of(part: slice) -> Table:
        table = Table(box=box.HORIZONTALS, pad_edge=False, border_style="dim")
        table.add_column(overflow="fold")
        for column in page.columns[part]:
            table.add_column(text(column), justify="right", overflow="fold")
        for section in page.sections:
            for row in section:
                table.add_row(*map(text, [row.label, *row.cells[part]]))
            table.add_section()
        return table

    title, *setting = page.heading
    notes = (text(note, "dim") for note in page.notes)
    return Group(text(title, "bold"), *map(text, setting), *map(table_of, _parts(page, width)), *notes)


def _parts(page: Page, width: int) -> list[slice]:
    """As few as will do, of about equal size. Text may wrap, but not within a word."""
    rows = [row for section in page.sections for row in section]
    words = [word for text in (*page.columns, *(cell for row in rows for cell in row.cells)) for word in text.split()]
    column = _GAP + min(_WIDEST_WORD, max(map(len, words), default=0))
    most = max(1, (width - min(_WIDEST_LABEL, max((len(row.label) for row in rows), default=0))) // column)
    size = math.ceil(len(page.columns) / math.ceil(len(page.columns) / most)) if page.columns else 1
    return [slice(first, first + size) for first in range(0, len(page.columns), size)]


def as_text(page: Page) -> str:
    from rich.console import Console

    text = io.StringIO()
    Console(file=text, width=_TEXT_WIDTH, color_system=None, force_jupyter=False).print(for_terminal(page, _TEXT_WIDTH))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def escape(text: str) -> str:
    return html.escape(printable(text))


def as_html(page: Page) -> str:
    title, *setting = map(escape, page.heading)
    table = _html_table(["", *page.columns], page.sections, "right")
    notes = "<br>".join(map(escape, page.notes))
    return (
        f'<div class="{NOT_MATHEMATICS}" style="line-height:1.4">'
        f"<p><strong>{title}</strong><br>{'<br>'.join(setting)}</p>{table}<p><small>{notes}</small></p></div>"
    )


def _html_table(header: Sequence[str], sections: Sequence[Sequence[Row]], align: str) -> str:
    def cells(tag: str, texts: Sequence[str]) -> str:
        return "".join(f'<{tag} style="text-align:{align};{_PADDING}">{escape(text)}</{tag}>' for text in texts)

    def line(row: Row) -> str:
        style = "padding-left:2em" if row.label.startswith(" ") else "font-weight:600"
        label = f'<td style="text-align:left;{_PADDING};{style}">{escape(row.label.strip())}</td>'
        return f"<tr>{label}{cells('td', row.cells)}</tr>"

    head = f"<thead><tr>{cells('th', header)}</tr></thead>" if header else ""
    bodies = (f'<tbody style="border-top:1px solid #8888">{"".join(map(line, rows))}</tbody>' for rows in sections)
    return f'<table style="margin-left:0">{head}{"".join(bodies)}</table>'


@dataclass(frozen=True, repr=False)
class Listing:
    """Rows of text that show themselves in full, however long or many they are."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    if_empty: str = "Nothing to list."

    def __repr__(self) -> str:
        lines = [line for line in (self.header, *self.rows) if line]
        return "\n".join(" | ".join(map(printable, line)) for line in lines) if self.rows else self.if_empty

    def _repr_html_(self) -> str:
        if not self.rows:
            return f"<p>{escape(self.if_empty)}</p>"
        table = _html_table(self.header, [[Row(label, cells) for label, *cells in self.rows]], "left")
        return f'<div class="cascade-listing {NOT_MATHEMATICS}" style="max-height:36em;overflow:auto">{table}</div>'


def list_numbers(table: pl.DataFrame) -> Listing:
    """Each value in its column's unit, with its interval in brackets."""
    names = [name for name in table.columns if not name.endswith(("_low", "_high"))]
    return Listing(names, [[_cell(row, name) for name in names] for row in table.iter_rows(named=True)])


def _cell(row: dict[str, Any], name: str) -> str:
    if isinstance(row[name], bool) or not isinstance(row[name], int | float):
        return "–" if row[name] in (None, "") else str(row[name])
    show = next((show for suffix, show in _FORMATS.items() if name.endswith(suffix)), "{:g}".format)
    low, high = row.get(f"{name}_low"), row.get(f"{name}_high")
    is_exact = low is None or high is None or show(low) == show(high)
    return show(row[name]) if is_exact else f"{show(row[name])} ({show(low)} to {show(high)})"  # type: ignore[arg-type]


def as_csv(table: pl.DataFrame) -> bytes:
    """Text that would be read as a formula gets a leading apostrophe."""
    return table.with_columns(pl.col(pl.String).str.replace(r"^(\s*[=+\-@]|[\t\r])", "'${1}")).write_csv().encode()


def as_latex(page: Page) -> bytes:
    """A booktabs table. What it rests on goes in comments, for the caption."""

    def line(cells: Sequence[str]) -> str:
        texts = [printable(cell).strip().translate(_LATEX) for cell in cells]
        return f"{_LATEX_INDENT * cells[0].startswith(' ')}{' & '.join(texts)} \\\\"

    body = "\n\\midrule\n".join("\n".join(line([label, *cells]) for label, cells in rows) for rows in page.sections)
    corner = [""] * (len(page.sections[0][0].cells) + 1 - len(page.columns)) if page.sections[0] else []
    lines = [
        *(f"% {printable(text)}" for text in ("Needs \\usepackage{booktabs}.", *page.heading, *page.notes)),
        f"\\begin{{tabular}}{{l{'r' * (len(corner) + len(page.columns) - 1)}}}",
        *("\\toprule", line([*corner, *page.columns]), "\\midrule", body, "\\bottomrule", "\\end{tabular}"),
    ]
    return "\n".join([*lines, ""]).encode()


def page_of_numbers(table: pl.DataFrame, heading: Sequence[str] = ()) -> Page:
    """For `as_latex`, which lets the first column have a name."""
    listing = list_numbers(table)
    return Page(list(heading), list(listing.header), [[Row(first, rest) for first, *rest in listing.rows]], [])
