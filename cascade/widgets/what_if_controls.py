"""The what-if's controls, and the scenario that they describe."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ipywidgets

from cascade import catalog, storage
from cascade.charts.labels import with_held_origins
from cascade.commands.reading import fields_of
from cascade.errors import CascadeError
from cascade.fields import LOAD_FIELDS, TRACE_BOUND_FIELDS
from cascade.profiles.deployment import Deployment
from cascade.runs.jobs import loaded_trace
from cascade.runs.simulation import Result
from cascade.runs.sweep import with_targets_of
from cascade.scenario import Scenario
from cascade.widgets import what_if_fields as fields
from cascade.widgets.parts import LABEL, grid, on_change, paragraph, with_box
from cascade.widgets.what_if_fields import DEPENDENTS, FOLDS, SLIDERS
from cascade.widgets.what_if_targets import Targets
from cascade.workload import dropped_fields, on_trace

_UPLOADS = Path("uploads")
_OF_CLIENTS = ("timeout_s", "retries")
# What a vLLM command says nothing about.
_NOT_THE_SERVERS = {
    "trace",
    *TRACE_BOUND_FIELDS,
    *_OF_CLIENTS,
    "paper_traces",
    "seed",
    "backend",
    "slo",
    "fallback_slo",
}
_COMMAND_HINT = "Paste a vllm serve line and click elsewhere. It sets the controls for one server."


class Controls:
    def __init__(self, base: Scenario, policies: Sequence[str], react: Callable[[], None]) -> None:
        self._base, self._react, self._is_quiet = base, react, False
        self._deployed = base  # gives the fields of a deployment that have no control
        self._mistakes: dict[str, CascadeError] = {}  # in the command, or in saving an upload
        self._fields, self._ticks = fields.new_controls(), dict[str, Any]()
        self._trace: Any = base.trace
        self._inputs = {
            "file": fields.text_box("or your file", "its path"),
            "upload": ipywidgets.FileUpload(description="or upload a log"),
            "vllm": ipywidgets.Textarea(
                description="vLLM command", placeholder=_COMMAND_HINT, rows=2, continuous_update=False, style=LABEL
            ),
        }
        self.by_name = self._fields | self._inputs
        self._targets = Targets(base, self.by_name, self._changed)
        self._tick_box, self._ignored = ipywidgets.HBox(layout={"flex_flow": "row wrap"}), ipywidgets.HTML()
        self._add_policies([*policies, *catalog.policy_names], policies)
        self._set(base, self._fields)
        self.widget = self._laid_out()
        self._show_dependents()
        on_change({name: self.by_name[name] for name in ("trace", "file")}, self._follow_trace)
        on_change({"upload": self._inputs["upload"]}, self._keep_upload)
        on_change({"vllm": self._inputs["vllm"]}, self._follow_command)
        for name in LOAD_FIELDS:
            self._fields[name].observe(lambda _, name=name: self._pace_by(name), "value")
        others = self._fields.keys() - {"trace", *LOAD_FIELDS}
        on_change({name: self._fields[name] for name in others}, self._changed)

    @property
    def policies(self) -> list[str]:
        return [name for name, tick in self._ticks.items() if tick.value]

    def scenario(self) -> Scenario:
        """With the base's SLO targets where it would derive its own, so that a control cannot move them."""
        for mistake in self._mistakes.values():
            raise mistake
        base = on_trace(self._base, self._trace)
        unused = {name for leader, names in DEPENDENTS.items() if not self._is_on(leader) for name in names}
        values: dict[str, Any] = {
            name: None if name in unused else fields.read(name, each) for name, each in self._fields.items()
        }
        if values["prefill_instances"] >= values["instances"]:
            raise CascadeError(f"All {values['instances']} instances would prefill. Leave at least one to decode.")
        values["instances"] -= values["prefill_instances"]
        if values["load"] == 1 and (base.load is None or values["qps"] or values["concurrency"]):
            values["load"] = None
        chosen = {
            **_chosen(self._deployed, Scenario.model_fields.keys() - _NOT_THE_SERVERS),
            **_chosen(base, _NOT_THE_SERVERS),
            **values,
            "trace": self._trace,
            **({} if values["arrivals"] == "sessions" else {"ramp_s": None}),
        }
        # A field that is left unset is one that a preset can bring.
        scenario = Scenario(**{name: value for name, value in chosen.items() if value is not None})
        scenario = scenario.replace(slo=self._targets.slo(loaded_trace(scenario).class_names))
        return with_targets_of(base, [scenario])[0]

    def learn_from(self, result: Result, deployment: Deployment) -> None:
        """Show what the blanks came to, a pair of boxes for each class, and any policy registered since."""
        for name, text in fields.in_effect(result, deployment).items():
            self._fields[name].placeholder = text
        self._targets.learn_from(with_held_origins(result.provenance, self._base))
        self._add_policies(catalog.policy_names, ())

    def _laid_out(self) -> Any:
        def shown(names: Iterable[str]) -> list[Any]:
            return [
                with_box(self.by_name[name], stretches=True) if name in SLIDERS else self.by_name[name]
                for name in names
            ]

        first = shown(("trace", "file", "upload", "model", "hardware", "preset", "instances", "load", "arrivals"))
        folds = {title: grid(shown(names), 22) for title, names in FOLDS.items()}
        folds["Targets by class"] = self._targets.by_class
        self._inputs["vllm"].layout.width = "auto"
        return ipywidgets.VBox(
            [
                grid([*first, *self._targets.for_all], 22),
                self._inputs["vllm"],
                self._ignored,
                self._tick_box,
                ipywidgets.Accordion(
                    [ipywidgets.Tab(list(folds.values()), titles=list(folds))], titles=["More controls"]
                ),
            ]
        )

    @contextlib.contextmanager
    def _as_one_change(self) -> Iterator[None]:
        was_quiet, self._is_quiet = self._is_quiet, True
        try:
            yield
        finally:
            self._is_quiet = was_quiet
        self._changed()

    def _changed(self) -> None:
        if not self._is_quiet:
            self._show_dependents()
            self._react()

    def _set(self, scenario: Scenario, names: Iterable[str]) -> None:
        for name in names:
            fields.set_from(scenario, name, self._fields[name])

    def _follow_trace(self) -> None:
        file = self._inputs["file"].value.strip().strip("\"'")
        self._fields["trace"].disabled = bool(file)
        trace = (file if catalog.is_path(file) or file in catalog.all_trace_names() else f"./{file}") if file else None
        before, self._trace = self._trace, trace or self._fields["trace"].value
        self._mistakes.pop("upload", None)
        with self._as_one_change():
            if self._trace != before:
                names = TRACE_BOUND_FIELDS if self._trace == self._base.trace else dropped_fields(before, self._trace)
                usual = self._base if self._trace == self._base.trace else Scenario()
                self._set(usual, self._fields.keys() & names)

    def _keep_upload(self) -> None:
        """As a file, so that an export can name it. No other file is overwritten."""
        for upload in self._inputs["upload"].value:
            name, content = Path(upload["name"]).name, bytes(upload["content"])
            paths = itertools.chain([_UPLOADS / name], (_UPLOADS / str(copy) / name for copy in itertools.count(2)))
            with self._as_one_change():
                try:
                    path = next(each for each in paths if not each.exists() or storage.read_bytes(each) == content)
                    storage.write_atomically(path, content)
                    self._inputs["file"].value = str(path)
                except CascadeError as error:
                    self._mistakes["upload"] = error

    def _follow_command(self) -> None:
        command, hardware = self._inputs["vllm"].value.strip(), {"hardware": self._fields["hardware"].value}
        self._mistakes.pop("vllm", None)
        with self._as_one_change(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                self._deploy(Scenario(**hardware | fields_of(command, hardware)) if command else self._base)
            except CascadeError as error:
                self._mistakes["vllm"] = error
            self._ignored.value = "".join(paragraph(str(each.message), "font-size:smaller") for each in caught)

    def _deploy(self, deployed: Scenario) -> None:
        """The first command sets every control. An edit of it, or its removal, sets only those that it changes."""
        before, self._deployed = self._deployed, deployed
        is_first, names = before is self._base and deployed is not self._base, self._fields.keys() - _NOT_THE_SERVERS
        then, now = (_chosen(each, names) for each in (before, deployed))
        changed = {name for name in names if is_first or then.get(name) != now.get(name)}
        self._set(deployed, changed - ({"hardware"} if deployed is self._base else set()))
        if deployed is not self._base and deployed.policy in self._ticks:
            self._ticks[deployed.policy].value = True

    def _pace_by(self, field: str) -> None:
        """The last of load, qps and concurrency to be set replaces the others."""
        if self._is_quiet:
            return
        with self._as_one_change():
            for name in (name for name in LOAD_FIELDS if name != field and self._is_on(field)):
                self._fields[name].value = 1 if name == "load" else ""

    def _is_on(self, name: str) -> bool:
        return fields.is_on(self._fields[name])

    def _show_dependents(self) -> None:
        self._fields["prefill_instances"].max = max(
            self._fields["instances"].max, self._fields["prefill_instances"].max
        )
        for leader, names in DEPENDENTS.items():
            for name in names:
                self._fields[name].layout.display = None if self._is_on(leader) else "none"

    def _add_policies(self, names: Iterable[str], ticked: Sequence[str]) -> None:
        new = {
            name: ipywidgets.Checkbox(
                name in ticked, description=name, indent=False, layout={"width": "auto", "margin": "2px 0.7em"}
            )
            for name in dict.fromkeys(names)
            if name not in self._ticks
        }
        on_change(new, self._changed)
        self._ticks |= new
        self.by_name |= {f"policy {name}": tick for name, tick in new.items()}
        self._tick_box.children = [
            ipywidgets.Label("Policies", layout={"width": "10em", "justify_content": "flex-end"}),
            *self._ticks.values(),
        ]


def _chosen(scenario: Scenario, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(scenario, name) for name in scenario.model_fields_set.intersection(names)}
