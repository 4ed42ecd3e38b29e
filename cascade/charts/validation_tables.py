"""How far simulations are from measurements."""

from collections.abc import Sequence

from cascade.charts import tables
from cascade.charts.labels import duration, percent
from cascade.charts.tables import Page, Row
from cascade.runs.checks import METRICS, Check, errors


def as_text(checks: Sequence[Check], notes: Sequence[str]) -> str:
    return "\n\n".join([*(tables.as_text(_page(check)) for check in checks), *notes])


def as_html(checks: Sequence[Check], notes: Sequence[str]) -> str:
    return "".join(
        [*(tables.as_html(_page(check)) for check in checks), *(f"<p>{tables.escape(note)}</p>" for note in notes)]
    )


def _page(check: Check) -> Page:
    return _of_points(check) if check.kind == "points" else _of_requests(check)


def _of_points(check: Check) -> Page:
    groups = {"all": check.rows}
    if check.rows["hardware"].n_unique() > 1:
        groups |= {f"  {name}": rows for (name,), rows in check.rows.partition_by("hardware", as_dict=True).items()}

    def row(metric: str, group: str) -> Row:
        figures = errors(groups[group], metric)
        sizes = (figures[f"{metric}_{rank}_absolute_error"] for rank in ("median", "p90"))
        cells = [
            *("–" if size is None else percent(size) for size in sizes),
            _signed(figures[f"{metric}_median_signed_error"]),
        ]
        return Row(metric.upper() if group == "all" else group, cells)

    sections = [[row(metric, group) for group in groups] for metric in reversed(METRICS)]
    heading = [f"{check.name}: {len(check.rows):,} closed-loop benchmarks"]
    return Page(heading, ["Median error", "p90 error", "Median, signed"], sections, check.notes)


def _of_requests(check: Check) -> Page:
    summary = check.summary

    def row(metric: str, figure: str) -> Row:
        times_s = (summary[f"{origin}_{metric}_{figure}_s"] for origin in ("measured", "simulated"))
        cells = ["–" if seconds is None else duration(seconds) for seconds in times_s]
        return Row(f"{metric.upper()}, {figure}", [*cells, _signed(summary[f"{metric}_{figure}_error"])])

    sections = [[row(metric, figure) for figure in ("mean", "p99")] for metric in METRICS]
    return Page(
        [f"{check.name}: {len(check.rows):,} requests"], ["Measured", "Simulated", "Error"], sections, check.notes
    )


def _signed(error: float | None) -> str:
    return "–" if error is None else f"{error:+.1%}".replace("-", "−")
