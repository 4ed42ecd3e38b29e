"""`cascade profile`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from cascade.cli.flags import given, unique_pairs, with_scenario_flags
from cascade.errors import CascadeError, printable
from cascade.scenario import Scenario

_DEPLOYMENT = ("model", "tensor_parallel", "weights", "kv_dtype")
_SOURCES = (
    "Kernel times come from an AIConfigurator system (its name, or its folder), a folder of per-layer "
    "CSVs, or another profile. Link speeds come from the JSON output of nvbandwidth and fio."
)


@with_scenario_flags(*_DEPLOYMENT, has_defaults=False)
def import_(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help=_SOURCES)],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Write the profile here.")],
    figure: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set a number, as in hbm_gb=24. Can be repeated.")
    ] = None,
    **flags: Any,
) -> None:
    """Make a profile of your own hardware. Per-layer CSVs need --model, and are assumed to be for bf16."""
    from cascade.charts.profile_tables import example_times
    from cascade.profiles.hardware import save_profile
    from cascade.profiles.importers.sources import import_profile

    fields = given(flags)
    Scenario(**fields)  # so that a misspelt name is found first
    figures = unique_pairs("--figure", map(_parse_figure, figure or []))
    profile, notes = import_profile(sources, fields, figures, out if out.is_file() else None)
    save_profile(profile, out)
    if "model" in fields:
        try:
            notes.append(example_times(Scenario(hardware=out, **fields)))
        except CascadeError as error:  # the profile is whole, whatever this model needs
            notes.append(str(error))
    for note in notes:
        print(printable(note), file=sys.stderr)
    print(printable(f"Saved {out}. Use it with --hardware, and see its figures with `cascade profile show`."))


@with_scenario_flags(*_DEPLOYMENT, "attention_dp", "expert_parallel", "preset")
def show(
    name: Annotated[str, typer.Argument(metavar="PROFILE", help="A GPU's name, or a profile file.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print each name, value, kind and source as JSON.")] = False,
    **flags: Any,
) -> None:
    """Print a profile and the source of each number. With --model, also print that model's step times."""
    from rich.console import Console

    from cascade.charts import profile_tables as display
    from cascade.profiles.deployment import load_profile

    profile = load_profile(name)
    if as_json:
        print(json.dumps(display.entries(profile), indent=2))
        return
    example = display.example_times(Scenario(hardware=name, **fields)) if (fields := given(flags)) else None
    Console().print(display.for_terminal(profile))
    if example:
        print(example)


def _parse_figure(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.strip().replace("-", "_"), float(value)
    except ValueError:
        raise CascadeError(f"Cannot read --figure {text!r}. Write NAME=NUMBER, as in hbm_gb=24.") from None
