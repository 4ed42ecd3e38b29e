"""A plan, with controls for the traffic, the targets and the prices."""

import contextlib
from collections.abc import Mapping

import ipywidgets

from cascade import catalog
from cascade.charts import tables
from cascade.charts.plan_page import chart_as_html
from cascade.charts.plan_table import commands_as_html, page_of_plan
from cascade.errors import CascadeError
from cascade.fields import LOAD_FIELDS, Slo
from cascade.runs.planning.answers import Plan, find_plan
from cascade.scenario import Scenario
from cascade.widgets.parts import LABEL, Background, Panel, Report, grid, number, on_change, paragraph
from cascade.workload import on_trace

_STALE = "The controls have changed since this plan was made. Press Plan again."


class Planner(Panel):
    """Finds the cheapest deployments in the background, when its button is pressed. `controls` has each by name.

    Args:
        scenario: The workload, the model and the SLO, as for `cascade.plan`.
        gpu_hour_price: The price of an hour on each GPU to choose from. Any other GPU joins once it has a price.
    """

    def __init__(self, scenario: Scenario, gpu_hour_price: Mapping[str, float]) -> None:
        self._base, self._background = scenario, Background()
        self._plan: Plan | None = None
        slo, name = scenario.slo.get("default", Slo()), scenario.trace if isinstance(scenario.trace, str) else ""
        numbers = {
            "load": (_load_field(scenario).capitalize(), getattr(scenario, _load_field(scenario)) or 1),
            "ttft_s": ("TTFT target, s", slo.ttft_s),
            "tpot_s": ("TPOT target, s", slo.tpot_s),
            "headroom": ("Headroom, %", 15),
        }
        self._gpus = list(dict.fromkeys([*gpu_hour_price, *catalog.hardware_names()]))
        numbers |= {gpu: (f"{gpu}, an hour", gpu_hour_price.get(gpu)) for gpu in self._gpus}
        models = [*catalog.model_ids(), *catalog.model_names()]
        self.controls = {
            "trace": ipywidgets.Text(name, description="Trace or log", placeholder="the scenario's", style=LABEL),
            "model": ipywidgets.Combobox(scenario.model, options=models, description="Model", style=LABEL),
            **{
                key: ipywidgets.Text(
                    "" if value is None else f"{value:g}", description=label, placeholder="none", style=LABEL
                )
                for key, (label, value) in numbers.items()
            },
            "one_down": ipywidgets.Checkbox(description="One down", style=LABEL),
        }
        self._pace = numbers["load"]
        on_change({"trace": self.controls["trace"]}, self._follow_trace)
        on_change(self.controls, self._mark_stale)
        boxes, button = grid(self.controls.values(), 26), ipywidgets.Button(description="Plan", button_style="primary")
        button.on_click(lambda _: self.start())
        self.controls = {**self.controls, "plan": button}
        self._status, self._answer, self.message = ipywidgets.HTML(), ipywidgets.HTML(), self._background.message
        super().__init__([boxes, button, self._background.bar, self.message, self._status, self._answer])

    @property
    def plan(self) -> Plan | None:
        """The plan on display. Reading it waits for any search in progress."""
        self._background.wait()
        return self._plan

    def start(self) -> None:
        """Search, as the button does."""
        values = {name: control.value for name, control in self.controls.items() if name != "plan"}

        def work(report: Report) -> tuple[Plan, str]:
            found = self._search(values, report)
            return found, tables.as_html(page_of_plan(found)) + chart_as_html(found) + commands_as_html(found)

        def show(done: tuple[Plan, str]) -> None:
            self._plan, self._answer.value = done
            is_stale = any(self.controls[name].value != value for name, value in values.items())
            self._status.value = paragraph(_STALE, "font-weight:600") * is_stale

        self._plan, self._answer.value, self._status.value = None, "", ""
        self._background.start(work, show)

    def _search(self, values: Mapping[str, str], report: Report) -> Plan:
        def number_in(name: str) -> float | None:
            return number(self.controls[name].description, values[name])

        base = on_trace(self._base, values["trace"].strip() or self._base.trace)
        slo = {**base.slo, "default": {key: number_in(key) for key in ("ttft_s", "tpot_s")}}
        pace = {_load_field(base): number_in("load")}
        scenario = base.replace(model=values["model"].strip() or base.model, slo=slo, **pace)
        if not (prices := {gpu: price for gpu in self._gpus if (price := number_in(gpu)) is not None}):
            raise CascadeError("Give a price to at least one GPU.")
        return find_plan(
            scenario,
            list(prices),
            lambda _, share: report(share),
            gpu_hour_price=prices,
            headroom=(number_in("headroom") or 0) / 100,
            one_down=bool(values["one_down"]),
        )

    def _follow_trace(self) -> None:
        """Another trace starts at its own rate."""
        with contextlib.suppress(CascadeError):  # it may be half typed
            base = on_trace(self._base, self.controls["trace"].value.strip() or self._base.trace)
            pace = _load_field(base).capitalize(), getattr(base, _load_field(base)) or 1
            if pace != self._pace:
                self._pace, self.controls["load"].description, self.controls["load"].value = (
                    pace,
                    pace[0],
                    f"{pace[1]:g}",
                )

    def _mark_stale(self) -> None:
        self._status.value = paragraph(_STALE, "font-weight:600") * (self._plan is not None)


def _load_field(scenario: Scenario) -> str:
    return next((name for name in LOAD_FIELDS if getattr(scenario, name)), "load")
