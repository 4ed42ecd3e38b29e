"""A cluster, with a control for everything that one would ask "what if" about."""

import dataclasses
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import ipywidgets
import polars as pl

from cascade import locations
from cascade.backends.experiment import assemble
from cascade.backends.native.watchers import Sampler
from cascade.charts import tables
from cascade.errors import CascadeError
from cascade.profiles.deployment import deploy
from cascade.runs.execution import run_experiment
from cascade.runs.jobs import loaded_trace, usable_cores
from cascade.runs.simulation import Comparison, Result, as_result
from cascade.scenario import Scenario
from cascade.widgets import what_if_chart, what_if_exports
from cascade.widgets.parts import Background, Canvas, Panel, Report, on_change, paragraph
from cascade.widgets.what_if_chart import LINKS, NOW, PINNED, Run
from cascade.widgets.what_if_controls import Controls
from cascade.widgets.what_if_table import headlines


class WhatIf(Panel):
    """Compares policies on one cluster, and simulates again in the background whenever a control changes.

    A run can be pinned, to compare later ones with it. SLO targets that would be derived are derived from the starting
    scenario's deployment, so that no other control moves them. Another trace starts whole and at its own rate.
    `controls` has each control by name.

    Args:
        scenario: The scenario to start from. The default is the one that `cascade run` shows.
        policies: The names of the policies that are ticked at the start.
    """

    def __init__(self, scenario: Scenario | None = None, policies: Iterable[str] = ("fcfs", "cascade")) -> None:
        base = scenario or Scenario.load_file(locations.DATA / "scenarios" / "first_run.yaml")
        self._base = base
        self._controls = Controls(base, [policies] if isinstance(policies, str) else list(policies), self._run)
        self._background, self._runs = Background(self._still_shown), dict[str, Run]()
        self._table, self.canvas, self.message = (
            ipywidgets.HTML(),
            Canvas(what_if_chart.template),
            self._background.message,
        )
        self._command, self._yaml = (ipywidgets.Textarea(rows=rows, layout={"width": "auto"}) for rows in (2, 12))
        self._shortcomings, self._drawing = ipywidgets.HTML(), threading.Lock()
        viewing = {
            "pin": ipywidgets.ToggleButton(
                description="Pin this run", tooltip="Compare the next runs with this one", disabled=True
            ),
            "link": ipywidgets.Dropdown(options=list(LINKS), description="Links", layout={"width": "16em"}),
        }
        self.controls = self._controls.by_name
        self.controls |= viewing
        on_change({"pin": viewing["pin"]}, self._pin)
        on_change({"link": viewing["link"]}, self._draw)
        export = ipywidgets.Accordion(
            [ipywidgets.VBox([self._shortcomings, self._command, self._yaml])],
            titles=["Export: the command, and the scenario as YAML"],
        )
        toolbar = ipywidgets.HBox(list(viewing.values()))
        super().__init__(
            [
                self._controls.widget,
                toolbar,
                self._background.bar,
                self.message,
                self._table,
                self.canvas.widget,
                export,
            ]
        )
        self._run()

    @property
    def comparison(self) -> Comparison | None:
        """The results on display. Reading them waits for any run in progress."""
        self._background.wait()
        return self._runs[NOW].comparison if NOW in self._runs else None

    @property
    def command(self) -> str:
        """The `cascade run` command that reproduces the results on display."""
        self._background.wait()
        return str(self._command.value)

    @property
    def yaml(self) -> str:
        """The scenario on display, with the ticked policies, as the text of a scenario file."""
        self._background.wait()
        return str(self._yaml.value)

    def _run(self) -> None:
        def work(report: Report) -> Run:
            return _run_policies(self._controls.scenario(), self._controls.policies, report)

        self._background.start(work, self._show)

    def _still_shown(self) -> str:
        return "The results below are those of the last settings that worked." * bool(self._runs)

    def _show(self, run: Run) -> None:
        self._runs = {**self._runs, NOW: run}
        self._draw()
        *_, last = run.comparison.values()
        exported = last.scenario, list(run.comparison)
        self._command.value, self._yaml.value = (
            what_if_exports.as_command(*exported),
            what_if_exports.as_file(*exported),
        )
        self._shortcomings.value = paragraph(what_if_exports.shortcomings(*exported))
        self._controls.learn_from(last, run.deployment)
        self.controls["pin"].disabled = False

    def _pin(self) -> None:
        pin = self.controls["pin"]
        pin.description = "Unpin" if pin.value else "Pin this run"
        self._runs = {label: self._runs[NOW] for label in ((NOW, PINNED) if pin.value else (NOW,)) if self._runs}
        self._draw()

    def _draw(self) -> None:
        with self._drawing:  # so that a pin and a run that ends cannot leave the table and the chart at odds
            if runs := self._runs:
                policies = tuple(dict.fromkeys(policy for run in runs.values() for policy in run.comparison))
                link = self.controls["link"].value
                datasets = what_if_chart.datasets(runs, link)
                self.canvas.draw(datasets, policies, PINNED in runs, link, what_if_chart.parts_in_use(runs))
                self._table.value = tables.as_html(headlines(runs, policies, self._base))


def _run_policies(scenario: Scenario, policies: Sequence[str], report: Report) -> Run:
    if not policies:
        raise CascadeError("No policy is ticked, so there is nothing to run. Tick at least one.")
    deployment = deploy(scenario)
    experiment, ended = assemble(scenario, loaded_trace(scenario), deployment), dict.fromkeys(policies, 0)

    def run(policy: str) -> tuple[Result, pl.DataFrame]:
        def report_own(requests: int) -> None:
            ended[policy] = requests
            report(sum(ended.values()) / len(policies) / len(experiment.trace))

        report_own(0)
        sampler = Sampler(experiment.scenario.run_s or float(experiment.arrival_s[-1]))
        variant = dataclasses.replace(experiment, scenario=scenario.replace(policy=policy))
        return as_result(run_experiment(variant, report_own, sampler)), sampler.table

    with ThreadPoolExecutor(usable_cores()) as threads:
        results, usage = zip(*threads.map(run, policies), strict=True)
    return Run(Comparison(results), dict(zip(policies, usage, strict=True)), deployment)
