"""`cascade validate`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from cascade import storage
from cascade.cli.scenario_flags import with_scenario_flags

_FIELDS = (
    *("concurrency", "model", "hardware", "instances", "tensor_parallel", "weights", "kv_dtype"),
    *("chunk_size", "max_batch_size", "block_size", "max_model_len", "hbm_kv_tokens", "dram_gb", "nvme_gb", "backend"),
)
_SOURCES = (
    "A CSV of closed-loop benchmarks; the JSON of `vllm bench serve --save-detailed`; a Mooncake trace with measured "
    "times; or a folder of those. By default, the public measurements."
)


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
