"""The commands that run notebooks: `cascade figures` and `cascade lab`."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from cascade import catalog, locations, storage
from cascade.cli.flags import Command, unique_pairs
from cascade.errors import CascadeError, printable

FAILED = 1

_FIRST_NOTEBOOK = "00_start_here.ipynb"
_PRIVATE = (
    "--ip=127.0.0.1",
    "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
)
# An upload comes as one message, and by default one of over 10 MB silently breaks the connection.
_UPLOADS = '--ServerApp.tornado_settings={"websocket_max_message_size": 1000000000}'
_SETTINGS = locations.DATA / "jupyter"  # without these, JupyterLab asks whether to fetch news


class RepeatedPairs(Command):
    """Typer has no option that repeats and takes two words, so `-p KEY VALUE` is passed on as `-p KEY=VALUE`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for word in args:
            if joined[-2:-1] in (["-p"], ["--parameter"]) and "=" not in joined[-1]:
                joined[-1] += f"={word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


def figures(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="NAME",
            help="A report, such as fig08, tables or ablation, or a group: paper or studies. By default, all.",
        ),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Use a short window of each trace, and one seed.")] = False,
    bailian: Annotated[
        bool, typer.Option("--bailian", help="Use the paper's real traces. Run `cascade trace fetch bailian` first.")
    ] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Write the reports here.")] = Path("reports"),
    parameter: Annotated[
        list[str] | None,
        typer.Option(
            "--parameter",
            "-p",
            metavar="KEY VALUE",
            help="Set models, traces, policies, operating_point, seeds, backend or overrides. Lists take commas.",
        ),
    ] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Simulate on this Dask cluster.")] = None,
) -> None:
    """Regenerate the paper's figures, with a scorecard of its claims, and the studies that go beyond it."""
    from cascade.figures.build import build
    from cascade.figures.plan import parse_value, plan

    pairs: list[tuple[str, Any]] = [
        (key, value) for key, value in (("quick", quick), ("scheduler", scheduler)) if value
    ]
    for key, has_value, text in (pair.partition("=") for pair in parameter or []):
        key = key.replace("-", "_")
        if not has_value:
            raise CascadeError(f"Give {key} once, with a value. Lists take commas, as in -p policies fcfs,cascade.")
        pairs.append((key, parse_value(key, text)))
    given = {"quick": False} | unique_pairs("The command", pairs)
    if bailian and isinstance(overrides := given.setdefault("overrides", {}), dict):
        given["overrides"] = unique_pairs("The command", [*overrides.items(), ("paper_traces", catalog.BAILIAN)])
    failures = build(plan(names or [], given), storage.expanded(out))
    print(out / "index.html")
    if failures:
        print(
            f"error: {', '.join(failures)} failed. Each left its traceback in {out}, as NAME.failed.ipynb.",
            file=sys.stderr,
        )
        raise typer.Exit(FAILED)


def lab(
    context: typer.Context,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dir", help="Copy the notebooks to this folder. Default: ./cascade-notebooks, or none in a checkout."
        ),
    ] = None,
) -> None:
    """Open the notebooks in JupyterLab, on 127.0.0.1. Other options, such as --port, go to JupyterLab."""
    if not all(map(importlib.util.find_spec, ("jupyterlab", "ipywidgets"))):
        raise CascadeError(
            'The workbench needs JupyterLab and its widgets. In Cascade\'s folder, run: pip install ".[lab]"'
        )
    if folder is None:
        folder = (
            Path("cascade-notebooks") if locations.NOTEBOOKS.is_relative_to(locations.PACKAGE) else locations.NOTEBOOKS
        )
    folder = storage.expanded(folder)
    if copied := copy_missing_notebooks(folder):
        print(
            printable(f"Copied {copied} notebooks to {folder}. Those already there were not changed."),
            file=sys.stderr,
        )
    sys.stderr.flush()
    start = f"--LabApp.default_url=/lab/tree/{_FIRST_NOTEBOOK}"
    command = [sys.executable, "-m", "jupyterlab", *_PRIVATE, _UPLOADS, f"--ServerApp.root_dir={folder}", start]
    os.environ["JUPYTER_CONFIG_PATH"] = os.pathsep.join(
        filter(None, [os.environ.get("JUPYTER_CONFIG_PATH"), str(_SETTINGS)])
    )
    os.execv(sys.executable, [*command, *context.args])


def copy_missing_notebooks(folder: Path) -> int:
    copies = {
        folder / source.relative_to(locations.NOTEBOOKS): source
        for source in locations.NOTEBOOKS.rglob("*.ipynb")
        if ".ipynb_checkpoints" not in source.parts
    }
    missing = [target for target in copies if not os.path.lexists(target)]
    for target in missing:
        storage.write_atomically(target, copies[target].read_bytes())
    return len(missing)
