"""Tables as CSV and LaTeX, and charts as PDF, SVG and PNG."""

from pathlib import Path
from typing import Any

import polars as pl

import cascade
from cascade import storage
from cascade.charts import tables
from cascade.charts.capacity_table import page_of_capacity
from cascade.charts.plan_table import page_of_plan
from cascade.charts.result_tables import page_of
from cascade.charts.split_table import page_of_splits
from cascade.errors import CascadeError
from cascade.result import CapacityRecord, PlanRecord, RunRecord, SplitsRecord
from cascade.runs.simulation import Comparison, as_result
from cascade.runs.sweep import flat_summary, target_columns

TABLE_ENDINGS, CHART_ENDINGS = (".csv", ".tex"), (".pdf", ".svg", ".png")


def export(source: Any, path: storage.PathLike) -> None:
    """Write a table or a chart, in the format that the path's ending names.

    Args:
        source: What `simulate`, `compare`, `capacity`, `compare_splits`, `plan` or `validate` returned, or a `Figure`;
            or any Polars table, such as a sweep's; or any Altair chart.
        path: Ending in `.csv` or `.tex` for the table, or in `.pdf`, `.svg` or `.png` for the chart.
    """
    ending = check_ending(path)
    source = Comparison([as_result(source)]) if isinstance(source, RunRecord) else source
    if ending in TABLE_ENDINGS:
        content = tables.as_csv(_with_targets(source)) if ending == ".csv" else tables.as_latex(_page(source))
    else:
        from cascade.charts import rendering  # it loads Altair

        write = {".pdf": rendering.as_pdf, ".svg": rendering.as_svg, ".png": rendering.as_png}[ending]
        content = write(rendering.specification(_chart(source)))
    storage.write_atomically(path, content)


def check_ending(path: storage.PathLike, endings: tuple[str, ...] = TABLE_ENDINGS + CHART_ENDINGS) -> str:
    if (ending := Path(path).suffix.lower()) not in endings:
        raise CascadeError(f"Cannot tell what to write to {path}. End its name in one of {', '.join(endings)}.")
    return ending


def _flat_table(source: Any) -> pl.DataFrame:
    table = getattr(source, "table", source)
    if not isinstance(table, pl.DataFrame):
        raise CascadeError(f"A {type(source).__name__} has no table. A chart is written as {', '.join(CHART_ENDINGS)}.")
    if not any(kind.is_nested() for kind in table.dtypes):
        return table
    return pl.DataFrame(list(map(flat_summary, table.to_dicts())), infer_schema_length=None)


def _with_targets(source: Any) -> pl.DataFrame:
    """A CSV has no heading to give them."""
    first = next(iter(source.values())) if isinstance(source, Comparison) else source
    targets = target_columns(first.provenance) if hasattr(first, "provenance") else {}
    return _flat_table(source).with_columns(pl.lit(value).alias(name) for name, value in targets.items())


def _page(source: Any) -> tables.Page:
    match source:
        case Comparison():
            return page_of(list(source.values()))
        case CapacityRecord():
            return page_of_capacity(source)
        case SplitsRecord():
            return page_of_splits(source)
        case PlanRecord():
            return page_of_plan(source)
    return tables.page_of_numbers(
        _flat_table(source), [] if isinstance(source, pl.DataFrame) else repr(source).splitlines()
    )


def _chart(source: Any) -> Any:
    match source:
        case Comparison():
            return cascade.charts.ttft_distribution(source)
        case CapacityRecord():
            return cascade.charts.attainment(source)
        case PlanRecord():
            return cascade.charts.cost_against_latency(source)
    if not hasattr(chart := getattr(source, "chart", source), "to_json"):
        raise CascadeError(f"A {type(source).__name__} has no chart. A table is written as {', '.join(TABLE_ENDINGS)}.")
    return chart
