"""The command's entry point: results on standard output, and everything else on standard error."""

import atexit
import errno
import gc
import os
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer

import cascade
from cascade.cli import cache, live, model, profile, trace
from cascade.cli.flags import Command
from cascade.cli.notebooks import RepeatedPairs, figures, lab
from cascade.cli.run import run, validate
from cascade.cli.sizing import capacity, plan, splits
from cascade.errors import CascadeError, CascadeWarning, printable

USER_ERROR, INTERRUPTED = 2, 130

# Loading Numba makes some hundred thousand objects that all live on, and by default Python looks for garbage among
# them after every few hundred.
_OBJECTS_BETWEEN_COLLECTIONS = 500_000

_SETTINGS: dict[str, Any] = {
    "no_args_is_help": True,
    "add_completion": False,
    "pretty_exceptions_enable": False,
}


def _group(description: str, *commands: Callable[..., None]) -> typer.Typer:
    group = typer.Typer(help=description, **_SETTINGS)
    for command in commands:
        group.command(command.__name__.removesuffix("_"), cls=Command)(command)
    return group


app = typer.Typer(**_SETTINGS)
app.command(cls=Command)(run)
app.command(cls=Command)(plan)
app.command(cls=Command)(capacity)
app.command(cls=Command)(splits)
app.command(cls=Command)(validate)
app.command(cls=Command, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(lab)
app.command(cls=RepeatedPairs)(figures)
app.add_typer(_group("Inspect, convert or download traces.", trace.inspect, trace.convert, trace.fetch), name="trace")
app.add_typer(_group("Show a model, or list the built-in ones.", model.show, model.list_), name="model")
app.add_typer(_group("Import or show a hardware profile.", profile.import_, profile.show), name="profile")
app.add_typer(_group("Show the size of the cache, or clear it.", cache.info, cache.clear), name="cache")
app.add_typer(
    _group("Work with running vLLM servers.", live.calibrate, live.replay, live.report, live.route), name="live"
)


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
    """Run the command. This changes settings of the whole process, so a program should call `invoke` instead."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # otherwise Python sorts through them all again as it exits
    format_other = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> str:
        is_ours = issubclass(category, CascadeWarning)
        return f"warning: {printable(message)}\n" if is_ours else format_other(message, category, *place, **more)

    warnings.formatwarning = format_warning
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # an ASCII terminal still gets its table
    try:
        invoke(sys.argv[1:])
    except SystemExit as ending:
        if ending.code == INTERRUPTED:  # Python would wait for every thread that is setting up a run
            sys.stderr.flush()
            os._exit(INTERRUPTED)
        raise


def invoke(arguments: list[str]) -> None:
    """Run the command with these arguments, and exit with its status."""
    try:
        try:
            app(arguments, prog_name="cascade")
        finally:
            sys.stdout.flush()
    except CascadeError as error:
        _refuse(printable(error))
    except MemoryError:
        _refuse("There is not enough memory. Play less of the trace with --duration-s, or simulate fewer instances.")
    except OSError as error:
        if error.filename or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again as it exits
        if error.errno == errno.EPIPE:  # its reader has seen enough
            sys.exit(1)
        _refuse(f"Cannot write the output: {error.strerror}. Free some space, or send it elsewhere.")


def _refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(USER_ERROR)
