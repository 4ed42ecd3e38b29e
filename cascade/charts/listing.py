"""A table for people to read, whole, in a notebook or a terminal."""

import html
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from cascade.charts import labels as numbers
from cascade.charts.tables import NOT_MATHEMATICS
from cascade.errors import printable

_FORMATS: dict[str | tuple[str, ...], Callable[[float], str]] = {
    ("_rate", "_share"): numbers.percent,
    "_ratio": numbers.ratio,
    ("_per_s", "violations", "_tokens"): numbers.count,
    "_s": numbers.duration,
    ("jain_index", "_by_class", "correlation"): numbers.index,
}


@dataclass(frozen=True, repr=False)
class Listing:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    if_empty: str = "Nothing to list."

    def __repr__(self) -> str:
        lines = [line for line in (self.header, *self.rows) if line]
        return "\n".join(" | ".join(map(printable, line)) for line in lines) if self.rows else self.if_empty

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        if not self.rows:
            return f"<p>{html.escape(self.if_empty)}</p>"
        head = f"<thead>{line('th', self.header)}</thead>" if self.header else ""
        body = "\n".join(line("td", row) for row in self.rows)
        return (
            "<style>.cascade-listing.cascade-listing :is(td, th) {text-align: left}</style>"
            f'<div class="cascade-listing {NOT_MATHEMATICS}" style="max-height:36em;overflow:auto">'
            f'<table style="margin-left:0">{head}<tbody>{body}</tbody></table></div>'
        )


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
