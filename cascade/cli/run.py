"""The commands that simulate: `cascade run`, `cascade capacity` and `cascade validate`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cascade import storage
from cascade.cli.scenario_flags import policies_from, scenario_from, with_scenario_flags

_FIELDS = (
    *("concurrency", "model", "hardware", "instances", "tensor_parallel", "weights", "kv_dtype"),
    *("chunk_size", "max_batch_size", "block_size", "max_model_len", "hbm_kv_tokens", "dram_gb", "nvme_gb", "backend"),
)
_SOURCES = (
    "A CSV of closed-loop benchmarks; the JSON of `vllm bench serve --save-detailed`; a Mooncake trace with measured "
    "times; or a folder of those. By default, the public measurements."
)

if TYPE_CHECKING:
    from cascade.runs.simulation import Comparison, Result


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
    from cascade.runs.simulation import compare

    comparison = compare(scenario, policies_from(scenario, flags))
    report(list(comparison.values()), comparison, as_json, out)


def report(results: "list[Result]", saved: "Result | Comparison", as_json: bool, out: Path | None) -> None:
    from rich.console import Console

    from cascade.charts import result_tables, tables

    try:
        if as_json:
            print(json.dumps([result.summary for result in results], indent=2, allow_nan=False))
        else:
            Console().print(tables.for_terminal(result_tables.page_of(results)))
    finally:  # a closed pipe must not cost the results
        if out is not None:
            saved.save(out)
            print(f"Saved in {out}", file=sys.stderr)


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

    from cascade.charts import result_tables, tables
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
        Console().print(tables.for_terminal(result_tables.page_of_capacity(plan)))


@with_scenario_flags(*_FIELDS, has_defaults=False)
def validate(
    sources: Annotated[list[Path] | None, typer.Argument(metavar="[SOURCE]...", help=_SOURCES)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of each source's errors.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the errors, the table and the chart.")] = None,
    **flags: Any,
) -> None:
    """Simulate runs that were measured on real GPUs, and print the errors. Flags say what the files do not."""
    if out is not None:
        storage.check_writable(out)
    from cascade.runs import validation as report

    validation = report.validate(*sources or [], **{name: value for name, value in flags.items() if value is not None})
    try:
        print(json.dumps(validation.summary, indent=2, allow_nan=False) if as_json else repr(validation))
    finally:
        if out is not None:
            validation.save(out)
            print(f"Saved in {out}", file=sys.stderr)
