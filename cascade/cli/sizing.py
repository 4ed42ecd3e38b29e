"""The commands that size a cluster: `cascade capacity`, `cascade splits` and `cascade plan`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import cascade
from cascade import catalog, storage
from cascade.cli.flags import ScenarioFile, VllmCommand, policies_from, scenario_from, unique_pairs, with_scenario_flags
from cascade.cli.output import Exports, as_json_text, exporting, print_page
from cascade.errors import CascadeError, printable
from cascade.scenario import Scenario

Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Send the runs to this Dask scheduler.")]

_PLAN_FLAGS = (name for name in Scenario.model_fields if name not in ("hardware", "policy"))


@with_scenario_flags()
def capacity(
    file: ScenarioFile = None,
    vllm: VllmCommand = None,
    find: Annotated[
        str, typer.Option(help="Find the highest `load`, the fewest `instances`, or the highest `concurrency`.")
    ] = "load",
    rule: Annotated[
        str, typer.Option(help="`service` protects every class and loses at most 1%; use it to size. `fair` does not.")
    ] = "fair",
    tune: Annotated[
        bool, typer.Option("--tune", help="Give each policy its best chunk size, batch size and router.")
    ] = False,
    oracle: Annotated[
        bool, typer.Option("--oracle", help="Also search with an eviction that knows the future, as a yardstick.")
    ] = False,
    attainment: Annotated[
        float, typer.Option(help="The share that must meet their SLO: of each class, or under `fair` of all.")
    ] = 0.9,
    bin_attainment: Annotated[
        float, typer.Option(help="The share that must meet it in every bin of input length.")
    ] = 0.8,
    seeds: Annotated[int, typer.Option(help="How many seeds, or resamples of a file, make the interval.")] = 3,
    gpu_hour_price: Annotated[
        float | None, typer.Option(help="The price of one GPU for an hour, in any currency. Adds costs to the table.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list with a row for each policy.")] = False,
    export: Exports = None,
    scheduler: Scheduler = None,
    **flags: Any,
) -> None:
    """Find the highest load or concurrency at which each policy meets the SLO, or the smallest cluster for a load."""
    scenario, write_exports = scenario_from(file, flags, vllm), exporting(export)
    found = cascade.capacity(
        scenario,
        policies_from(scenario, flags),
        find=find,  # type: ignore[arg-type]  # checked there
        rule=rule,  # type: ignore[arg-type]
        tune=tune,
        oracle=oracle,
        attainment=attainment,
        bin_attainment=bin_attainment,
        seeds=seeds,
        gpu_hour_price=gpu_hour_price,
        scheduler=scheduler,
    )
    write_exports(found)
    if as_json:
        print(as_json_text(found.table.to_dicts()))
    else:
        from cascade.charts.capacity_table import page_of_capacity

        print_page(page_of_capacity(found))


@with_scenario_flags()
def splits(
    file: ScenarioFile = None,
    vllm: VllmCommand = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON list with a row for each split and policy.")
    ] = False,
    export: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Write the table as .csv or .tex.")] = None,
    **flags: Any,
) -> None:
    """Compare the same GPUs together and disaggregated: in the split that --prefill-instances gives, or in all."""
    scenario, write_exports = scenario_from(file, flags, vllm), exporting(export, has_chart=False)
    found = cascade.compare_splits(scenario, policies_from(scenario, flags))
    write_exports(found)
    if as_json:
        print(as_json_text(found.table.to_dicts()))
    else:
        from cascade.charts.split_table import page_of_splits

        print_page(page_of_splits(found))


@with_scenario_flags(*_PLAN_FLAGS, has_defaults=False)
def plan(
    file: ScenarioFile = None,
    vllm: VllmCommand = None,
    hardware: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GPU", help=f"A GPU to choose from: {', '.join(catalog.hardware_names())}. Can be repeated."
        ),
    ] = None,
    gpu_hour_price: Annotated[
        list[str] | None, typer.Option(metavar="GPU=PRICE", help="The price of a GPU for an hour. Can be repeated.")
    ] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A policy to choose from. By default, fcfs, cascade and cascade-plus."),
    ] = None,
    headroom: Annotated[str, typer.Option(help="How much more traffic it must carry, as in 15% or 0.15.")] = "15%",
    one_down: Annotated[bool, typer.Option("--one-down", help="It must carry that with one instance down.")] = False,
    shadow: Annotated[
        bool, typer.Option("--shadow", help="Print commands that start the hook in shadow mode, where it only watches.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list of deployments, cheapest first.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write the plan as one offline page.")] = None,
    export: Exports = None,
    scheduler: Scheduler = None,
    **flags: Any,
) -> None:
    """Find the cheapest deployments for your traffic, and their commands. Any field that you set is held."""
    flags["trace"] = flags["trace"] or (None if file else ["mixed"])
    flags["preset"] = flags["preset"] or (None if file else "vllm")  # now, since it bears on which flags are valid
    flags["hardware"] = hardware and hardware[0]
    scenario, write_exports = scenario_from(file, flags, vllm), exporting(export)
    policy = policy or flags.get("policy")
    if vllm:  # a command starts one server, and does not say how many there are
        scenario.model_fields_set.difference_update(
            pool for pool in ("instances", "prefill_instances") if not flags[pool]
        )
    if out is not None:
        out = out if out.suffix.lower() in (".html", ".htm") else out / "plan.html"
        storage.check_writable(out.parent)
    found = cascade.plan(
        scenario,
        hardware,
        gpu_hour_price=_prices(gpu_hour_price or []),
        policies=catalog.policy_names if policy == ["all"] else policy,
        headroom=_fraction(headroom),
        one_down=one_down,
        scheduler=scheduler,
    )
    write_exports(found)
    if out is not None:
        found.save(out)
        print(printable(f"Saved as {out}"), file=sys.stderr)
    if as_json:
        print(as_json_text(found.rows))
    else:
        from cascade.charts.plan_table import commands_as_text, page_of_plan

        print_page(page_of_plan(found))
        print(f"\n{commands_as_text(found, in_shadow=shadow)}")


def _prices(texts: list[str]) -> float | dict[str, float] | None:
    try:
        prices = unique_pairs(
            "--gpu-hour-price", ((gpu, float(price)) for gpu, _, price in (each.rpartition("=") for each in texts))
        )
    except ValueError as error:
        unreadable = CascadeError(
            f"Cannot read --gpu-hour-price {' '.join(texts)!r:.80}. Write GPU=PRICE, as in h200=3.5."
        )
        raise error if isinstance(error, CascadeError) else unreadable from None
    if "" in prices and len(prices) > 1:
        raise CascadeError("Name the GPU in every --gpu-hour-price, as in h200=3.5; or give one price for all.")
    return prices.get("", prices or None)


def _fraction(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise CascadeError(f"Cannot read --headroom {text!r}. Write it as in 15% or 0.15.") from None
