"""The commands that simulate: `cascade run` and `cascade validate`."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import cascade
from cascade import storage
from cascade.cli.flags import ScenarioFile, VllmCommand, given, policies_from, scenario_from, with_scenario_flags
from cascade.cli.output import Exports, as_json_text, exporting, print_page
from cascade.errors import printable
from cascade.fields import TWO_POOL_FIELDS

if TYPE_CHECKING:
    from cascade import Comparison, Result
    from cascade.runs.validation import Validation

_VALIDATE_FIELDS = (
    *("concurrency", "model", "hardware", "instances", "tensor_parallel", "weights", "kv_dtype"),
    *("chunk_size", "max_batch_size", "block_size", "max_model_len", "hbm_kv_tokens", "dram_gb", "nvme_gb", "backend"),
    *("attention_dp", "expert_parallel", "async_scheduling", "serving_overheads", "cudagraph_tokens"),
    *("gpu_memory_utilization", "prefix_caching", "extended_context"),
    *("expert_load", "draft_tokens", "accepted_tokens", *TWO_POOL_FIELDS),
)
_SOURCES = (
    "The measurements: a CSV of closed-loop benchmarks, the JSON of `vllm bench serve --save-detailed`, a Mooncake "
    "trace with measured times, or a folder of those. By default, the public measurements are used."
)


@with_scenario_flags()
def run(
    file: ScenarioFile = None,
    vllm: VllmCommand = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list with a summary for each policy.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the results in this folder.")] = None,
    export: Exports = None,
    **flags: Any,
) -> None:
    """Compare policies on one scenario. By default, it plays the synthetic Mixed trace just past saturation."""
    scenario = scenario_from(file, flags, vllm)
    if out is not None:
        storage.check_writable(out)
    _spare_numba_its_search_for_blas()
    write_exports = exporting(export)
    comparison = cascade.compare(scenario, policies_from(scenario, flags))
    write_exports(comparison)
    report(list(comparison.values()), comparison, as_json, out)


@with_scenario_flags(*_VALIDATE_FIELDS, has_defaults=False)
def validate(
    sources: Annotated[list[Path] | None, typer.Argument(metavar="[SOURCE]...", help=_SOURCES)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list of each source's errors.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Save the errors, table and chart here.")] = None,
    **flags: Any,
) -> None:
    """Simulate runs that were measured on real GPUs, and print the errors. Flags supply what the files omit."""
    if out is not None:
        storage.check_writable(out)
    validation = cascade.validate(*sources or [], **given(flags))
    with _then_saving(validation, out):
        print(as_json_text(validation.summary) if as_json else repr(validation))


def report(results: "list[Result]", saved: "Result | Comparison", as_json: bool, out: Path | None) -> None:
    with _then_saving(saved, out):
        if as_json:
            print(as_json_text([result.summary for result in results]))
        else:
            from cascade.charts.result_tables import page_of

            print_page(page_of(results))


@contextmanager
def _then_saving(saved: "Result | Comparison | Validation", out: Path | None) -> Iterator[None]:
    try:
        yield
    finally:  # a closed pipe must not cost the results
        if out is not None:
            saved.save(out)
            print(printable(f"Saved in {out}"), file=sys.stderr)


def _spare_numba_its_search_for_blas() -> None:
    """Where SciPy is installed, that import is a fifth of a short run. Numba uses the answer only for convolutions."""
    if "scipy.linalg" not in sys.modules:
        sys.modules["scipy.linalg"] = None  # type: ignore[assignment]  # so that importing it fails
        try:
            importlib.import_module("numba.np.arraymath")
        finally:
            del sys.modules["scipy.linalg"]
