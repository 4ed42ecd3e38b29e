"""What the widgets share: their frame, their chart, their messages, and their work in the background."""

import contextlib
import math
import re
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import CancelledError
from typing import Any, TypeVar

import ipywidgets

from cascade.charts.rendering import as_svg, specification
from cascade.charts.tables import NOT_MATHEMATICS, escape
from cascade.errors import CascadeError

Datasets = dict[str, list[dict[str, Any]]]
Value = TypeVar("Value")
Report = Callable[[float], None]  # takes the share that is done, and raises once the job is cancelled

LABEL = {"description_width": "10em"}

_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
# A browser shows a title as a tooltip.
_LABELLED_MARK = re.compile(r'(<path aria-label="([^"<]*)"[^>]*aria-roledescription="(?:bar|point)"[^>]*)/>')


class Panel(ipywidgets.VBox):  # type: ignore[misc]
    """`controls` has each control by name, so that a notebook can set its `value`."""

    controls: dict[str, Any]

    def __repr__(self) -> str:
        return f"{type(self).__name__}: run this cell in Jupyter to use it"


class _Picture(ipywidgets.HTML):  # type: ignore[misc]
    spec: dict[str, Any]


class Canvas:
    """A chart whose data change. The kernel draws it, since a busy browser gives up on loading a chart's scripts."""

    def __init__(self, template: Callable[..., Any]) -> None:
        self._picture = _Picture()
        self._picture.spec = {"datasets": {}}
        self.widget = ipywidgets.VBox([self._picture])
        self._template = template
        self._built: dict[tuple[Hashable, ...], dict[str, Any]] = {}  # Altair takes longer than the drawing

    @property
    def datasets(self) -> Datasets:
        return dict(self._picture.spec["datasets"])

    def draw(self, datasets: Datasets, *shape: Hashable) -> None:
        if shape not in self._built:
            self._built[shape] = specification(self._template(*shape))
        self._picture.spec = {**self._built[shape], "datasets": datasets}
        svg = _LABELLED_MARK.sub(r"\1><title>\2</title></path>", as_svg(self._picture.spec).decode())
        fitted = svg.replace("<svg ", '<svg style="max-width:100%;height:auto" ', 1)
        self._picture.value = f'<div class="vega-embed {NOT_MATHEMATICS}">{fitted}</div>'


def number(label: str, text: str) -> float | None:
    """None for a blank. Commas may separate thousands."""
    try:
        return float(text.replace(",", "") if _GROUPED.fullmatch(text.strip()) else text) if text.strip() else None
    except ValueError:
        raise CascadeError(
            f"{label}: {text!r:.40} is not a number. Write one like 1200 or 0.5, or leave it blank."
        ) from None


def with_box(slider: Any, *, stretches: bool = False) -> Any:
    """The slider beside a box for its value, since its own readout takes 16,384 for 16.

    If it `stretches`, a positive value beyond its end moves that end. The box then shows the value in effect.
    """
    box = ipywidgets.Text(continuous_update=False, layout={"width": "6.5em", "flex": "none"})
    slider.readout, slider.layout.width, slider.layout.flex = False, "auto", "1"

    def show() -> None:
        box.value = shown()

    def shown() -> str:
        return f"{slider.value:,}" if isinstance(slider.value, int) else f"{slider.value:.6g}"

    def take() -> None:
        if box.value == shown():
            return
        with contextlib.suppress(CascadeError):
            if (value := number("", box.value)) is not None and math.isfinite(value):
                if stretches and value > 0:
                    slider.max = max(slider.max, type(slider.max)(value))
                    slider.min = min(slider.min, type(slider.min)(value) or slider.min)
                slider.value = value
        show()

    show()
    on_change({"slider": slider}, show)
    on_change({"box": box}, take)
    return ipywidgets.HBox([slider, box])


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


def _complaint(error: Exception, afterword: str) -> str:
    text = str(error) if isinstance(error, CascadeError) else f"{type(error).__name__}: {error}"
    alert = paragraph(f"{text} {afterword}".strip(), "color:var(--jp-error-color1,#c00);font-weight:600")
    return f'<div role="alert">{alert}</div>'


class Background:
    """Work that leaves the page free: the newest job cancels any older one, and a failure becomes a message."""

    def __init__(self, after_failure: Callable[[], str] = str) -> None:
        """`after_failure` gives a sentence to add to an error's message."""
        self._after_failure = after_failure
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
                        self._end(_complaint(error, self._after_failure()))

        thread = threading.Thread(target=run, name="cascade-widget", daemon=True)
        with self._showing:
            self._newest, self.bar.value, self.bar.layout.visibility = thread, 0, "visible"
            thread.start()

    def wait(self) -> None:
        while self._newest and self._newest.is_alive():
            self._newest.join()

    def _end(self, message: str) -> None:
        self.message.value, self.bar.layout.visibility = message, "hidden"
