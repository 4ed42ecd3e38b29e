"""`cascade run`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cascade import storage
from cascade.cli.scenario_flags import policies_from, scenario_from, with_scenario_flags

if TYPE_CHECKING:
    from cascade.result import Result
    from cascade.runs.comparison import Comparison


@with_scenario_flags()
def run(
    file: Annotated[Path | None, typer.Argument(metavar="[SCENARIO.yaml]", help="Flags override its fields.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of summaries.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the results here.")] = None,
    **flags: Any,
) -> None:
    """Compare policies on one scenario. With no trace and no file: the Mixed stand-in, just past saturation."""
    scenario = scenario_from(file, flags)
    if out is not None:
        storage.check_writable(out)

    # Only now, so that help and mistakes do not wait for the compiler to load.
    from cascade.runs.comparison import compare

    comparison = compare(scenario, policies_from(scenario, flags))
    report(list(comparison.values()), comparison, as_json, out)


def report(results: "list[Result]", saved: "Result | Comparison", as_json: bool, out: Path | None) -> None:
    from rich.console import Console

    from cascade.charts import result_tables as display

    try:
        if as_json:
            print(json.dumps([result.summary for result in results], indent=2, allow_nan=False))
        else:
            Console().print(display.for_terminal(results))
    finally:  # a closed pipe must not cost the results
        if out is not None:
            saved.save(out)
            print(f"Saved in {out}", file=sys.stderr)
