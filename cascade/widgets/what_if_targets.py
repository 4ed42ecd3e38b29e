"""The what-if's boxes for SLO targets. What is typed for a class stays, whichever trace is on display."""

from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets

from cascade.charts.labels import MOST_CLASSES
from cascade.errors import printable
from cascade.result import DERIVED, FALLBACK, FROM_PAPER, FROM_TRACE, GIVEN
from cascade.scenario import Scenario
from cascade.traces.trace import DEFAULT_CLASS
from cascade.widgets.parts import grid, number, on_change
from cascade.widgets.what_if_fields import as_text, text_box

_KINDS = {"ttft_s": "TTFT", "tpot_s": "TPOT"}
_ORIGINS = {
    GIVEN: "given",
    FROM_TRACE: "the trace's",
    FROM_PAPER: "the paper's",
    FALLBACK: "fallback",
    DERIVED: "derived",
}


class Targets:
    def __init__(self, base: Scenario, controls: dict[str, Any], react: Callable[[], None]) -> None:
        """Each box on display goes into `controls`."""
        self._base, self._controls, self._react = base, controls, react
        self._boxes: dict[str, dict[str, Any]] = {}
        self._shown: list[str] = []
        self.for_all, self.by_class = self._boxes_of(DEFAULT_CLASS).values(), ipywidgets.VBox()
        self._controls |= self._named(DEFAULT_CLASS)

    def slo(self, classes: Iterable[str]) -> dict[str, dict[str, float]]:
        """Those that were given, for a trace with these classes."""
        slo = {name: targets.model_dump() for name, targets in self._base.slo.items()}
        for name, boxes in list(self._boxes.items()):
            slo[name] = {kind: number(box.description, box.value) for kind, box in boxes.items()}
        given = {
            name: {kind: seconds for kind, seconds in slo[name].items() if seconds is not None}
            for name in dict.fromkeys([DEFAULT_CLASS, *classes])
            if name in slo
        }
        return {name: targets for name, targets in given.items() if targets}

    def learn_from(self, provenance: dict[str, Any]) -> None:
        slo, origins = provenance["slo"], provenance["slo_origins"]
        classes = [name for name in slo if name != DEFAULT_CLASS][:MOST_CLASSES]
        if classes != self._shown:
            for name in self._shown:
                for key in self._named(name):
                    del self._controls[key]
            for name in classes:
                self._controls |= self._named(name)
            self._shown = classes
            self.by_class.children = [grid(self._boxes[name].values(), 22) for name in classes]
        for name in (DEFAULT_CLASS, *classes):
            for kind, box in self._boxes[name].items():
                is_one = name in slo and (name != DEFAULT_CLASS or len(slo) == 1)
                box.placeholder = f"{slo[name][kind]:.3g}, {_ORIGINS[origins[name][kind]]}" if is_one else "by class"

    def _named(self, name: str) -> dict[str, Any]:
        return {f"{name} {kind}": box for kind, box in self._boxes_of(name).items()}

    def _boxes_of(self, name: str) -> dict[str, Any]:
        if name not in self._boxes:
            boxes = {
                kind: text_box(f"{label} target, s" if name == DEFAULT_CLASS else f"{printable(name)} {label}, s")
                for kind, label in _KINDS.items()
            }
            for kind, box in boxes.items():
                box.value = as_text(getattr(self._base.slo.get(name), kind, None))
            on_change(boxes, self._react)
            self._boxes[name] = boxes
        return self._boxes[name]
