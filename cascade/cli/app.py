"""The command's entry point: results on standard output, and everything else on standard error."""

import sys
import warnings
from typing import Annotated, Any

import typer

import cascade
from cascade.cli import cache, live, profile, trace
from cascade.cli.notebooks import RepeatedPairs, figures, lab
from cascade.cli.run import capacity, run, validate
from cascade.errors import CascadeError, CascadeWarning, printable

USER_ERROR = 2

_SETTINGS: dict[str, Any] = {
    "no_args_is_help": True,
    "add_completion": False,
    "pretty_exceptions_enable": False,
}

app = typer.Typer(**_SETTINGS)
app.command()(run)
app.command()(capacity)
app.command()(validate)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(lab)
app.command(cls=RepeatedPairs)(figures)
trace_app = typer.Typer(help="Work with traces.", **_SETTINGS)
for command in trace.COMMANDS:
    trace_app.command()(command)
app.add_typer(trace_app, name="trace")
profile_app = typer.Typer(help="Import or show a hardware profile.", **_SETTINGS)
profile_app.command("import")(profile.import_)
profile_app.command()(profile.show)
app.add_typer(profile_app, name="profile")
cache_app = typer.Typer(help="Size or clear the cache of runs.", **_SETTINGS)
cache_app.command()(cache.info)
cache_app.command()(cache.clear)
app.add_typer(cache_app, name="cache")
live_app = typer.Typer(help="Measure a running vLLM server.", **_SETTINGS)
live_app.command()(live.calibrate)
live_app.command()(live.replay)
app.add_typer(live_app, name="live")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cascade {cascade.__version__}")
        raise typer.Exit


@app.callback()
def _workbench(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A workbench for SLO-aware LLM serving. Start with `cascade run`."""


def main() -> None:
    format_other = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> str:
        is_ours = issubclass(category, CascadeWarning)
        return f"warning: {printable(message)}\n" if is_ours else format_other(message, category, *place, **more)

    warnings.formatwarning = format_warning
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # an ASCII terminal still gets its table
    try:
        app(prog_name="cascade")
    except CascadeError as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        sys.exit(USER_ERROR)
