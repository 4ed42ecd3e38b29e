"""Pick a request that missed its SLO, and see why."""

from pathlib import Path

import ipywidgets
import polars as pl

from cascade import catalog
from cascade.charts import explanation as drawing
from cascade.charts.explanation import Explanation
from cascade.charts.labels import duration
from cascade.errors import CascadeError, printable
from cascade.progress import Progress
from cascade.runs import perfetto
from cascade.runs.explanation import explain
from cascade.runs.simulation import Result
from cascade.widgets.parts import LABEL, Background, Canvas, Panel, Report, grid, on_change, paragraph

_MOST_LISTED = 200
_WINDOW_S = 60.0


class Inspector(Panel):
    """Lists the requests of a run that missed their SLO, and explains the one that you pick.

    It plays the run again with an event log, and can save that log for Perfetto. `controls` has each control by name.

    Args:
        result: The run to inspect.
        against: Another policy to show the same request under. The default is `fcfs`, or `cascade` for a run of `fcfs`.
    """

    def __init__(self, result: Result, against: str | None = None) -> None:
        if not isinstance(result, Result):
            raise CascadeError(
                f'The inspector takes one result, such as comparison["cascade"], not {type(result).__name__}.'
            )
        self._result, self._background, self._exports = result, Background(self._still_shown), Background()
        self._explanation: Explanation | None = None
        own, counts = result.scenario.policy, result.requests["cause"].drop_nulls().value_counts(sort=True)
        causes = [(f"{cause} ({count:,})", cause) for cause, count in counts.iter_rows()]
        against = against or ("cascade" if own == "fcfs" else "fcfs")
        others = [(name, name) for name in dict.fromkeys([*catalog.policy_names, against]) if name != own]
        self.controls = {
            "cause": ipywidgets.Dropdown(
                options=[("any" if causes else "none missed", ""), *causes], description="Cause", style=LABEL
            ),
            "violation": ipywidgets.Dropdown(description="Violation", style=LABEL),
            "request": ipywidgets.BoundedIntText(
                max=len(result.requests) - 1, description="or any request", style=LABEL
            ),
            "against": ipywidgets.Dropdown(
                options=[("nothing", ""), *others],
                value=against if against != own else "",
                description="Compare with",
                style=LABEL,
            ),
        }
        self.export = ipywidgets.Button(
            description="Save for Perfetto", tooltip="Save a timeline of the cluster from this request's arrival"
        )
        self._saved, self._text, self.canvas = ipywidgets.HTML(), ipywidgets.HTML(), Canvas(drawing.template)
        self.message = self._background.message
        self.export.on_click(lambda _: self._save())
        on_change({"cause": self.controls["cause"]}, self._list_violations)
        on_change({"violation": self.controls["violation"]}, self._pick)
        self._list_violations()
        on_change({name: self.controls[name] for name in ("request", "against")}, self._explain)
        footer = ipywidgets.HBox([self.export, self._saved, self._exports.message])
        super().__init__(
            [
                grid(self.controls.values()),
                self._background.bar,
                self.message,
                self._text,
                self.canvas.widget,
                footer,
                self._exports.bar,
            ]
        )
        self._explain()

    @property
    def explanation(self) -> Explanation | None:
        """The explanation on display. Reading it waits for any work in progress."""
        self._background.wait()
        self._exports.wait()
        return self._explanation

    def _still_shown(self) -> str:
        return f"Below is still request {self._explanation.index:,}." if self._explanation else ""

    def _list_violations(self) -> None:
        """All of them, or an even sample over the run."""
        cause, menu = self.controls["cause"].value, self.controls["violation"]
        missed = self._result.requests.with_row_index().filter(
            pl.col("cause") == cause if cause else ~pl.col("met_slo")
        )
        options = []
        for row in missed.gather_every(len(missed) // _MOST_LISTED + 1).iter_rows(named=True):
            wait = "" if row["ttft_s"] is None else f", TTFT {duration(row['ttft_s'])}"
            label = f"{row['index']:,}: {row['class']}, {row['input_tokens']:,} tokens{wait}, {row['cause']}"
            options.append((printable(label), row["index"]))
        menu.options = options
        menu.index = 0 if options else None
        self._pick()

    def _pick(self) -> None:
        if (index := self.controls["violation"].value) is not None:
            self.controls["request"].value = index

    def _explain(self) -> None:
        request, against = self.controls["request"].value, self.controls["against"].value or None
        menu, self._saved.value = self.controls["violation"], ""
        menu.value = request if request in (index for _, index in menu.options) else None
        self._background.start(
            lambda report: explain(self._result, request, against, self._by_requests(report)), self._show
        )

    def _show(self, explanation: Explanation) -> None:
        self._explanation, self._text.value = explanation, drawing.as_html(explanation)
        self.canvas.draw(drawing.datasets(explanation), *drawing.shape_of(explanation))

    def _save(self) -> None:
        index = self.controls["request"].value
        row = self._result.requests.row(index, named=True)
        start_s, end_s = row["arrival_s"], min(row["end_s"] + 1, row["arrival_s"] + _WINDOW_S)
        stem = f"{self._result.scenario.policy}-request-{index}"
        path, copy = Path(f"{stem}.json"), 1
        while path.exists():
            path = Path(f"{stem}-{(copy := copy + 1)}.json")

        def announce(_: None) -> None:
            cut = (
                f" That is only the first {_WINDOW_S:g} s of the request's {duration(row['end_s'] - start_s)}. "
                f"For all of it, call save_perfetto(path, {int(start_s)}, {int(row['end_s']) + 1}) on the result."
            )
            saved = f"Saved {start_s:,.1f} to {end_s:,.1f} s, from the arrival of request {index:,}, as {path}."
            self._saved.value = paragraph(f"{saved} Open it at ui.perfetto.dev.{cut * (end_s < row['end_s'])}")

        self._exports.start(
            lambda report: perfetto.export(self._result, path, start_s, end_s, self._by_requests(report)), announce
        )

    def _by_requests(self, report: Report) -> Progress:
        return lambda ended: report(ended / len(self._result.requests))
