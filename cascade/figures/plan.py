"""Which notebooks to run, and with what. Every mistake is found here, before anything runs."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import nbformat

from cascade import catalog, locations, storage
from cascade.backends import vidur
from cascade.backends.experiment import prepare
from cascade.cache import RunCache
from cascade.errors import CascadeError, unknown_name
from cascade.figures.recipe import STUDY
from cascade.figures.setup import Setup
from cascade.profiles.deployment import deploy
from cascade.runs.jobs import connect
from cascade.workload import loading_arguments

FIGURES = locations.NOTEBOOKS / "figures"
STUDIES = locations.NOTEBOOKS / "studies"

_GROUPS = {"paper": FIGURES, "studies": STUDIES}
_SET_BY_THE_COMMAND = "save_to"


class Task(NamedTuple):
    notebook: Path
    parameters: dict[str, Any]  # only those that differ from the notebook's own

    @property
    def name(self) -> str:
        return self.notebook.stem


def notebooks_in(folders: Iterable[Path]) -> dict[str, Path]:
    """In the order of the index."""
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.ipynb"))}


def plan(names: Sequence[str], parameters: Mapping[str, Any], folder: Path | None = None) -> list[Task]:
    notebooks = notebooks_in([folder] if folder else _GROUPS.values())
    groups = (
        notebooks_in([_GROUPS[name]]) if name in _GROUPS else [_full_name(name, list(notebooks))] for name in names
    )
    chosen = dict.fromkeys(name for group in groups for name in group) or notebooks
    defaults = {name: notebook_parameters(notebooks[name]) for name in chosen}
    known = dict.fromkeys(key for own in defaults.values() for key in own if key != _SET_BY_THE_COMMAND)
    for key in parameters.keys() - known:
        raise unknown_name("parameter", key, known)

    tasks, setups = [], []
    for name, own in defaults.items():
        given = _report_parameters(notebooks[name]) | {key: value for key, value in parameters.items() if key in own}
        setup = Setup.checked({key: value for key, value in (own | given).items() if key in Setup.model_fields})
        checked = setup.model_dump(mode="json", include=set(given))
        tasks.append(Task(notebooks[name], given | checked))
        setups.append(setup)
    _try_inputs(setups)
    return tasks


def parse_value(key: str, text: str) -> Any:
    """A value from the command line: YAML for a list, a mapping or null, and else the text itself."""
    if not text.lstrip().startswith(("[", "{")) and text != "null":
        return text
    try:
        return storage.parse_yaml(text)
    except CascadeError as error:
        raise CascadeError(f"Cannot read the value of {key}: {error}") from None


def notebook_parameters(path: Path) -> dict[str, Any]:
    """The assignments in the cell that papermill overrides."""
    cells = nbformat.read(path, as_version=4).cells  # type: ignore[no-untyped-call]
    source = "\n".join(cell.source for cell in cells if "parameters" in cell.metadata.get("tags", ()))
    assignments = (line for line in ast.parse(source).body if isinstance(line, ast.Assign))
    return {ast.unparse(line.targets[0]): ast.literal_eval(line.value) for line in assignments}


def _report_parameters(path: Path) -> dict[str, Any]:
    """What a report runs by default, where the notebook's own cell has a smaller case that is quick to try."""
    metadata = nbformat.read(path, as_version=4).metadata  # type: ignore[no-untyped-call]
    return dict(metadata.get("cascade", {}).get("report_parameters", {}))


def _full_name(typed: str, names: list[str]) -> str:
    """`fig08_goodput`, `fig08` and `8` all name one notebook, as do `study_load` and `load`."""
    wanted = typed.removesuffix(".ipynb")
    if (number := wanted.removeprefix("fig")).isdecimal():
        wanted = f"fig{int(number):02}"
    for name in names:
        if wanted in (name, name.removeprefix(STUDY) if name.startswith(STUDY) else name.partition("_")[0]):
            return name
    if number.isdecimal():  # the nearest name would be some other figure
        raise CascadeError(f"There is no notebook for {typed}. Choose from: {', '.join(names)}.")
    raise unknown_name("figure", typed, names)


def _try_inputs(setups: Sequence[Setup]) -> None:
    RunCache()  # reads its limit
    if any(setup.is_on_vidur for setup in setups):
        vidur.check_installed()
    for scenario in dict.fromkeys(setup.scenario(model, "mixed") for setup in setups for model in setup.models):
        deploy(scenario)
    workloads = (setup.scenario(setup.models[0], trace) for setup in setups for trace in setup.traces)
    for scenario in {str(loading_arguments(scenario)): scenario for scenario in workloads}.values():
        if scenario.trace not in catalog.trace_names() or scenario.paper_traces != catalog.STAND_INS:
            prepare(scenario)
    for scheduler in {setup.scheduler for setup in setups} - {None}:
        with connect(scheduler):
            pass
