"""`cascade capacity`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from cascade.cli.scenario_flags import policies_from, scenario_from, with_scenario_flags


@with_scenario_flags()
def capacity(
    file: Annotated[Path | None, typer.Argument(metavar="[SCENARIO.yaml]", help="Flags override its fields.")] = None,
    find: Annotated[str, typer.Option(help="The highest `load`, or the fewest `instances` for the load.")] = "load",
    attainment: Annotated[float, typer.Option(help="The share of all requests that must meet their SLO.")] = 0.9,
    bin_attainment: Annotated[float, typer.Option(help="The same, in every bin of input length.")] = 0.8,
    seeds: Annotated[int, typer.Option(help="How many times a stand-in is synthesized.")] = 3,
    gpu_hour_price: Annotated[float | None, typer.Option(help="To give costs, in your currency.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list, with an entry for each policy.")] = False,
    **flags: Any,
) -> None:
    """Find each policy's fair capacity, or the smallest cluster for a load."""
    scenario = scenario_from(file, flags)

    from rich.console import Console

    from cascade.charts import capacity_tables as capacities
    from cascade.runs import capacity as fair_capacity

    plan = fair_capacity.capacity(
        scenario,
        policies_from(scenario, flags),
        find=find,  # type: ignore[arg-type]  # checked there
        attainment=attainment,
        bin_attainment=bin_attainment,
        seeds=seeds,
        gpu_hour_price=gpu_hour_price,
    )
    if as_json:
        print(json.dumps(plan.table.to_dicts(), indent=2, allow_nan=False))
    else:
        Console().print(capacities.for_terminal(plan))
