"""Measured times: reading their tables as a script or a spreadsheet saves them, and fitting lines to them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from cascade.traces import text
from cascade.traces.cells import Cells, parse_numbers, parse_tokens
from cascade.traces.limits import ColumnsNotFoundError, TraceError


def read_measurements(
    path: Path,
    *,
    texts: Sequence[str] = (),
    counts: Sequence[str],
    times: Sequence[str],
    synonyms: Mapping[str, str] = {},
) -> pl.DataFrame:
    """Those columns, each row's `line`, and any other column as text. Counts are whole from 0, and times positive."""
    wanted = [*texts, *counts, *times]
    try:
        table, delimiter = _read_as_text(path, wanted, synonyms)
        columns = {name: Cells(table[name], table["line"]) for name in wanted}
        for cells in columns.values():
            cells.refuse(cells.values == "", lambda _: "is missing. The file may have been cut short.")
        return table.with_columns(
            *(parse_tokens(columns[name], delimiter, []).cast(pl.Int64).alias(name) for name in counts),
            *(_times(columns[name], delimiter).alias(name) for name in times),
        )
    except TraceError as error:
        raise error.in_file(path) from None


def _read_as_text(path: Path, wanted: list[str], synonyms: Mapping[str, str]) -> tuple[pl.DataFrame, str]:
    def positions(names: list[str]) -> dict[str, int]:
        names = [synonyms.get(name, name) for name in ("_".join(name.lower().split()) for name in names)]
        if any(names.count(name) != 1 for name in wanted):
            raise ColumnsNotFoundError(
                f"is not the table expected. It needs the columns {', '.join(wanted)}, once each."
            )
        return {name: position for position, name in enumerate(names)}

    def as_frame(rows: text.TableRows) -> pl.DataFrame:
        columns = {name: rows.column(at).str.strip_chars().fill_null("") for name, at in header.meaning.items()}
        return pl.DataFrame({**columns, "line": rows.lines})

    with text.rereadable(path) as file:
        header, parts = text.read_table(text.text_pieces(file, path), positions)
        frames = [as_frame(rows) for rows in parts if len(rows.lines)]
    if not frames:
        raise TraceError("has no rows under its header.")
    return pl.concat(frames), header.delimiter


def _times(cells: Cells, delimiter: str) -> pl.Series:
    times = parse_numbers(cells, delimiter, [])
    cells.refuse((times <= 0) | (times >= 1e12), lambda value: f"must be a positive number, not {value}.")
    return times


def fit_non_negative(terms_over_time: NDArray[np.float64], share: ArrayLike = 1.0) -> list[float]:
    """The weights that bring each row's sum closest to its share, leaving out any term that would be negative."""
    kept = np.ones(terms_over_time.shape[1], bool)
    while True:
        weights = np.zeros(len(kept))
        weights[kept] = np.linalg.lstsq(terms_over_time[:, kept], np.broadcast_to(share, len(terms_over_time)))[0]
        if weights.min() >= 0:
            return [float(weight) for weight in weights]
        kept[weights.argmin()] = False


def fit_relative(times: ArrayLike, *terms: ArrayLike, known: ArrayLike = 0.0) -> list[float]:
    """A fixed cost, then a weight for each term, by least squares on relative error. `known` is part of each time."""
    measured = np.asarray(times, np.float64)
    share = 1 - np.asarray(known) / measured
    return fit_non_negative(np.column_stack([np.ones(len(measured)), *terms]) / measured[:, None], share)


def rounded(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")
