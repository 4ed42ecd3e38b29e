"""`cascade trace`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from cascade import catalog, storage
from cascade.cli.flags import TRACE_HELP, scenario_from, with_scenario_flags
from cascade.errors import CascadeError, printable
from cascade.scenario import LOADING_FIELDS
from cascade.traces.trace import Trace, in_arrival_order, retimed
from cascade.workload import loading_arguments, played

Traces = Annotated[list[str], typer.Argument(metavar="[CLASS=]TRACE", help=TRACE_HELP)]

_FIELDS = (*(name for name in LOADING_FIELDS if name != "trace"), "start_s", "duration_s", "sample", "load", "qps")


@with_scenario_flags(*_FIELDS)
def inspect(
    traces: Traces,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    detail: Annotated[bool, typer.Option("--detail", help="Add lengths, rates and hit rates to the JSON.")] = False,
    chart: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save a chart, as .png or .svg.")] = None,
    **flags: Any,
) -> None:
    """Show what a trace holds, as Cascade reads it: lengths, the rate over time, and hit rate against cache size."""
    if chart is not None and chart.suffix.lower() not in (".png", ".svg"):
        raise CascadeError(f"--chart takes a file that ends in .png or .svg, not {chart}.")
    trace = _workload(traces, flags)
    if as_json and not detail:
        print(json.dumps(trace.summary, indent=2))
    else:
        _print_details(trace, as_json)
    if chart is not None:
        _draw(trace, chart)
    _print_notes(trace)


@with_scenario_flags(*_FIELDS)
def convert(
    traces: Traces,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The Parquet file to write.")],
    **flags: Any,
) -> None:
    """Save any trace, or a workload made of several, in Cascade's own format, which loads with no options."""
    if out.suffix.lower() != ".parquet":
        raise CascadeError(f"Cascade's own format is Parquet, so give --out a name like {out.stem or 'trace'}.parquet.")
    if out.exists() and any(Path(text.rpartition("=")[2]).resolve() == out.resolve() for text in traces):
        raise CascadeError(f"{out} is also being read. Give --out another name, so that nothing is lost.")
    storage.check_writable(out.parent)
    trace = _workload(traces, flags)
    trace.save(out)
    _print_notes(trace)
    print(printable(f"Saved {len(trace):,} requests in {out}"))


def fetch(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME", help=f"Any of {', '.join(catalog.public_trace_names())}. By default, all."),
    ] = None,
    downloaded: Annotated[
        list[Path] | None,
        typer.Option(
            "--from", metavar="PATH", help="A file or folder that you have downloaded already. Can be repeated."
        ),
    ] = None,
    mirror: Annotated[str | None, typer.Option(metavar="URL", help="Download from this mirror of the files.")] = None,
) -> None:
    """Download the public traces into the cache, checked against their pinned checksums."""
    from cascade.traces import public

    wanted = {name: list(public.files_of(name).values()) for name in names or catalog.public_trace_names()}
    files = [file for group in wanted.values() for file in group]
    for path in downloaded or ():
        public.adopt(storage.expanded(path), files)
    for file in () if downloaded else files:
        if not file.is_at(file.path):
            typer.echo(f"Downloading {file.name} ({file.bytes / 1e6:,.1f} MB)", err=True)
            public.download(file, mirror)
    for name, group in wanted.items():
        missing = [file.name for file in group if not file.is_at(file.path)]
        if not missing:
            print(f"{name} is ready: use --trace {name}. Credit: {catalog.shipped('public_traces')[name]['credit']}.")
        elif names or len(missing) < len(group):
            print(f"{name} still lacks {', '.join(missing)}.")


def _workload(traces: list[str], flags: dict[str, Any]) -> Trace:
    """What a scenario with these flags would play."""
    from cascade.traces.loading import load_trace

    scenario = scenario_from(None, {**flags, "trace": traces})
    trace, arrival_s = played(scenario, load_trace(**loading_arguments(scenario)))
    return in_arrival_order(retimed(trace, arrival_s))


def _print_details(trace: Trace, as_json: bool) -> None:
    from rich.console import Console

    from cascade.charts import tables
    from cascade.charts import trace_tables as traces

    if as_json:
        print(json.dumps(trace.summary | traces.details(trace), indent=2))
    else:
        console = Console()
        console.print(*(tables.for_terminal(page, console.width) for page in traces.pages_of(trace)))


def _draw(trace: Trace, path: Path) -> None:
    from cascade.charts import rendering, trace_overview

    render = rendering.as_png if path.suffix.lower() == ".png" else rendering.as_svg
    storage.write_atomically(path, render(rendering.specification(trace_overview(trace))))


def _print_notes(trace: Trace) -> None:
    for note in trace.notes:
        typer.echo(printable(f"The trace reader {note}."), err=True)
