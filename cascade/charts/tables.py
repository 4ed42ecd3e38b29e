"""A heading, a table and notes, for a terminal or a notebook. Every text is shown as text."""

import html
import io
from collections.abc import Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from cascade.errors import printable

# The CSS classes that keep MathJax from reading a $ in a user's text as mathematics.
NOT_MATHEMATICS = "tex2jax_ignore mathjax_ignore"

_TEXT_WIDTH = 100
_PADDING = "padding:0.2em 0.6em"


class Row(NamedTuple):
    label: str  # indented under the row that it breaks down
    cells: list[str]


class Page(NamedTuple):
    heading: list[str]  # a title, and lines below it
    columns: list[str]
    sections: list[list[Row]]
    notes: list[str]


def for_terminal(page: Page) -> Group:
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
    text = io.StringIO()
    Console(file=text, width=_TEXT_WIDTH, color_system=None, force_jupyter=False).print(for_terminal(page))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def escape(text: str) -> str:
    return html.escape(printable(text))


def as_html(page: Page) -> str:
    def cells(tag: str, texts: Sequence[str]) -> str:
        return "".join(f'<{tag} style="text-align:right;{_PADDING}">{escape(text)}</{tag}>' for text in texts)

    def line(row: Row) -> str:
        style = "padding-left:2em" if row.label.startswith(" ") else "font-weight:600"
        label = f'<td style="text-align:left;{_PADDING};{style}">{escape(row.label.strip())}</td>'
        return f"<tr>{label}{cells('td', row.cells)}</tr>"

    title, *setting = map(escape, page.heading)
    header = cells("th", ["", *page.columns])
    bodies = (f'<tbody style="border-top:1px solid #8888">{"".join(map(line, rows))}</tbody>' for rows in page.sections)
    notes = "<br>".join(map(escape, page.notes))
    return (
        f'<div class="{NOT_MATHEMATICS}" style="line-height:1.4">'
        f"<p><strong>{title}</strong><br>{'<br>'.join(setting)}</p>"
        f'<table style="margin-left:0"><thead><tr>{header}</tr></thead>{"".join(bodies)}</table>'
        f"<p><small>{notes}</small></p></div>"
    )
