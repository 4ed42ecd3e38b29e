"""What the widgets share: their frame, their chart, their messages, and their work in the background."""

import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import CancelledError
from typing import Any, TypeVar

import altair as alt
import ipywidgets

from cascade.charts.rendering import specification
from cascade.charts.tables import NOT_MATHEMATICS, escape
from cascade.errors import CascadeError

Datasets = dict[str, list[dict[str, Any]]]
Value = TypeVar("Value")
Report = Callable[[float], None]  # takes the share that is done, and raises once the job is cancelled

LABEL = {"description_width": "10em"}

_EMBEDDING = {"actions": False, "renderer": "svg"}


class Panel(ipywidgets.VBox):  # type: ignore[misc]
    """`controls` has each control by name, so that a notebook can set its `value`."""

    controls: dict[str, Any]

    def __repr__(self) -> str:
        return f"{type(self).__name__}: run this cell in Jupyter to use it"


class Canvas:
    """A chart whose data change. It is built once, since that takes Altair longer than drawing takes a browser."""

    def __init__(self, template: Callable[..., Any]) -> None:
        alt.JupyterChart.enable_offline()
        self.widget = ipywidgets.VBox()
        self._template = template
        self._built: dict[tuple[Hashable, ...], dict[str, Any]] = {}

    @property
    def datasets(self) -> Datasets:
        return {name: rows for chart in self.widget.children for name, rows in chart.spec["datasets"].items()}

    def draw(self, datasets: Datasets, *shape: Hashable) -> None:
        if shape not in self._built:
            self._built[shape] = specification(self._template(*shape))
        # Not made sooner: a browser gives it up unless it loads in 2 s, and a run takes every core.
        (chart,) = self.widget.children or [alt.JupyterChart(None, embed_options=_EMBEDDING)]  # type: ignore[arg-type]
        chart.spec = {**self._built[shape], "datasets": datasets}
        self.widget.children = [chart]


def grid(controls: Iterable[Any], column_em: int = 26) -> Any:
    children = list(controls)
    for child in children:
        child.layout.width = "auto"
    columns = f"repeat(auto-fill, minmax({column_em}em, 1fr))"
    return ipywidgets.GridBox(children, layout={"grid_template_columns": columns, "grid_gap": "0 1em"})


def on_change(controls: Mapping[str, Any], react: Callable[[], None]) -> None:
    for control in controls.values():
        control.observe(lambda _: react(), "value")


def paragraph(text: str, style: str = "") -> str:
    return f'<p class="{NOT_MATHEMATICS}" style="line-height:1.4;{style}">{escape(text)}</p>'


def _complaint(error: Exception) -> str:
    text = str(error) if isinstance(error, CascadeError) else f"{type(error).__name__}: {error}"
    return f'<div role="alert">{paragraph(text, "color:var(--jp-error-color1,#c00);font-weight:600")}</div>'


class Background:
    """Work that leaves the page free: the newest job cancels any older one, and a failure becomes a message."""

    def __init__(self) -> None:
        self.bar = ipywidgets.FloatProgress(max=1, layout={"visibility": "hidden", "width": "auto", "height": "8px"})
        self.message = ipywidgets.HTML()
        self._newest: threading.Thread | None = None
        self._showing = threading.RLock()

    def start(self, work: Callable[[Report], Value], show: Callable[[Value], None]) -> None:
        def report(share: float) -> None:
            if self._newest is not thread:
                raise CancelledError
            if abs(share - self.bar.value) > 0.1:
                self.bar.value = share

        def run() -> None:
            try:
                value = work(report)
                with self._showing:
                    report(1.0)
                    show(value)
                    self._end("")
            except Exception as error:
                with self._showing:
                    if self._newest is thread:
                        self._end(_complaint(error))

        thread = threading.Thread(target=run, name="cascade-widget", daemon=True)
        with self._showing:
            self._newest, self.bar.value, self.bar.layout.visibility = thread, 0, "visible"
            thread.start()

    def wait(self) -> None:
        while self._newest and self._newest.is_alive():
            self._newest.join()

    def _end(self, message: str) -> None:
        self.message.value, self.bar.layout.visibility = message, "hidden"
