"""Tables for a terminal, a notebook or a spreadsheet. Users' text is always shown as text."""

import html
import io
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

_TEXT_WIDTH = 100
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


def for_terminal(page: Page) -> "Group":
    from rich import box  # only here, so that a run that prints JSON or nothing does not wait for Rich
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    def text(content: str, style: str = "") -> Text:
        return Text(printable(content), style)

    table = Table(box=box.HORIZONTALS, pad_edge=False, border_style="dim")
    table.add_column(overflow="fold")
    for column in page.columns:
        table.add_column(text(column), justify="right", overflow="fold")
    for section in page.sections:
        for row in section:
            table.add_row(*map(text, [row.label, *row.cells]))
        table.add_section()
    title, *setting = page.heading
    notes = (text(note, "dim") for note in page.notes)
    return Group(text(title, "bold"), *map(text, setting), *([table] if page.columns else []), *notes)


def as_text(page: Page) -> str:
    from rich.console import Console

    text = io.StringIO()
    Console(file=text, width=_TEXT_WIDTH, color_system=None, force_jupyter=False).print(for_terminal(page))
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
    if row[name] is None or isinstance(row[name], str):
        return row[name] or "–"
    show = next((show for suffix, show in _FORMATS.items() if name.endswith(suffix)), "{:g}".format)
    low, high = row.get(f"{name}_low"), row.get(f"{name}_high")
    is_exact = low is None or high is None or show(low) == show(high)
    return show(row[name]) if is_exact else f"{show(row[name])} ({show(low)} to {show(high)})"  # type: ignore[arg-type]


def as_csv(table: pl.DataFrame) -> bytes:
    """Text that would be read as a formula gets a leading apostrophe."""
    return table.with_columns(pl.col(pl.String).str.replace(r"^(\s*[=+\-@]|[\t\r])", "'${1}")).write_csv().encode()
