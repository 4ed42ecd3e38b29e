"""Simulating what was measured on real GPUs, to see how far apart the two are."""

import io
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import polars as pl

from cascade import catalog, storage
from cascade.charts import tables
from cascade.charts.result_tables import page_of_check
from cascade.errors import CascadeError
from cascade.fields import DRAFT_ACCEPTANCE
from cascade.models.sources import load_model
from cascade.profiles.deployment import load_profile
from cascade.profiles.hardware import HardwareProfile, save_profile
from cascade.profiles.importers.sources import has_layer_tables, import_profile
from cascade.profiles.layers import LayerProfile, MeasuredDeployment
from cascade.profiles.overheads import overheads_without
from cascade.progress import ignore_progress, progress_bar
from cascade.result import Check
from cascade.runs import points
from cascade.runs.execution import run_experiment, warn_of_caveats
from cascade.runs.jobs import usable_cores
from cascade.runs.recordings import read_recording
from cascade.runs.simulation import simulate
from cascade.scenario import Scenario

if TYPE_CHECKING:
    import altair as alt

FORMAT_VERSION = 1

_TABLES = (".csv", ".tsv")
_SET_BY_THE_FILES = ("trace", "duration_s", "length_scale", "load", "qps", "warmup_s")

REQUESTS_FILE = "requests.jsonl"  # in a run's folder, perhaps beside its times by layer

_USUAL_ENGINE = {"chunk_size": 2048, "max_batch_size": 256}
_USUAL_DEPLOYMENT = {"tensor_parallel": 1, "weights": "bf16", "kv_dtype": "bf16"}

_LEFT_OUT = "No model's errors here come from overheads that were fitted to it: each is left out of the fit in turn."


class _Simulated(NamedTuple):
    summary: dict[str, Any]
    provenance: dict[str, Any]
    taken: dict[str, Any]  # the usual settings that its row leaves out
    has_drafts: bool


class Validation:
    """What `validate` found: measurements beside their simulations. It prints as one table for each source."""

    def __init__(self, checks: Sequence[Check], notes: Sequence[str] = ()) -> None:
        self._checks, self._notes = checks, notes

    def __repr__(self) -> str:
        return "\n\n".join([*(tables.as_text(page_of_check(check)) for check in self._checks), *self._notes])

    def _repr_html_(self) -> str:
        notes = (f"<p>{tables.escape(note)}</p>" for note in self._notes)
        return "".join([*(tables.as_html(page_of_check(check)) for check in self._checks), *notes])

    @property
    def summary(self) -> list[dict[str, Any]]:
        """The errors of each source, as fractions."""
        return [check.summary for check in self._checks]

    @property
    def table(self) -> pl.DataFrame:
        """A row for each point or request, with its `source`, and its measured and simulated times."""
        parts = (check.rows.select(pl.lit(check.name).alias("source"), pl.exclude("source")) for check in self._checks)
        return pl.concat(parts, how="diagonal_relaxed")

    @property
    def chart(self) -> "alt.VConcatChart":
        """Simulated against measured times, as an Altair chart."""
        from cascade.charts.result_charts import simulated_against_measured

        return simulated_against_measured(self._checks)

    def save(self, folder: storage.PathLike) -> None:
        """Write the errors as JSON, the table as Parquet, and the chart as PNG and SVG, all named `validation`."""
        from cascade.charts import rendering

        storage.write_json(Path(folder, "validation.json"), {"format_version": FORMAT_VERSION, "sources": self.summary})
        content = io.BytesIO()
        self.table.write_parquet(content)
        storage.write_atomically(Path(folder, "validation.parquet"), content.getvalue())
        spec = rendering.specification(self.chart)
        storage.write_atomically(Path(folder, "validation.png"), rendering.as_png(spec))
        storage.write_atomically(Path(folder, "validation.svg"), rendering.as_svg(spec))


def validate(*sources: storage.PathLike, progress: bool = True, **fields: Any) -> Validation:
    """Simulate what was measured on real GPUs, and report how far the simulation is from the measurements.

    Args:
        *sources: Tables of closed-loop benchmarks, files of requests with their measured times, or folders of those.
            The default is the benchmarks that come with Cascade, and any runs in `$CASCADE_REFERENCE_DATA/measured`.
        progress: Whether to show progress bars on standard error.
        **fields: Fields of a `Scenario`, such as `hardware` and `model`, for whatever the files do not record.
    """
    for name in fields.keys() & _SET_BY_THE_FILES:
        raise CascadeError(f"The measurements determine {name}, so it cannot be set. Leave it out.")
    Scenario(**{"chunk_size": 10**8, **fields})  # so that a misspelt field is not blamed on a file
    files, notes = [file for source in sources for file in _files_of(storage.expanded(source))], []
    if not sources:
        reference = os.environ.get("CASCADE_REFERENCE_DATA")
        runs = sorted(Path(reference).glob(f"measured/*/{REQUESTS_FILE}")) if reference else []
        files = [*points.SHIPPED, points.SHIPPED_TWO_POOLS, *runs]
        if not runs:
            notes.append("LLMServingSim's two runs are left out: $CASCADE_REFERENCE_DATA/measured does not hold them.")
    checks = []
    for file in files:
        is_table = file.suffix.lower() in _TABLES
        checks += (
            check_points(file, fields, progress=progress) if is_table else [check_run(file, fields, progress=progress)]
        )
    return Validation(checks, notes)


def _files_of(source: Path) -> Iterator[Path]:
    if not source.is_dir():
        yield source
    elif (source / REQUESTS_FILE).exists():
        yield source / REQUESTS_FILE
    else:
        inside = sorted(file for file in source.iterdir() if file.suffix.lower() in (*_TABLES, ".json", ".jsonl"))
        if not (files := [*inside, *sorted(source.glob(f"*/{REQUESTS_FILE}"))]):
            raise CascadeError(
                f"{source} holds no measurements: no CSV or JSON file, and no folder with {REQUESTS_FILE}."
            )
        yield from files


def check_points(path: Path, overrides: Mapping[str, Any], *, progress: bool) -> list[Check]:
    """Points with drafts make a check of their own, since their TPOT hangs on how many drafts were accepted."""
    table = points.read_points(path)

    def simulated(point: dict[str, Any]) -> _Simulated:
        """A model that the overheads were fitted to is simulated with those that were fitted without it."""
        with points.blaming(path, point):
            scenario = points.scenario_of(point, overrides)
            experiment = points.experiment_of(scenario, overheads_without(load_model(scenario.model)))
            result = run_experiment(experiment, ignore_progress)
            if result.summary["rejected"]:
                raise CascadeError("its requests exceed HBM or max_model_len. Check the deployment.")
        taken = {name: value for name, value in points.usual_for(point).items() if name not in points.recorded(point)}
        if scenario.draft_tokens and not scenario.accepted_tokens:
            taken["accepted_tokens"] = f"as if {DRAFT_ACCEPTANCE:.0%} of drafts are accepted"
        return _Simulated(result.summary, result.provenance, taken, scenario.draft_tokens > 0)

    done: list[_Simulated] = []
    threads = ThreadPoolExecutor(usable_cores())
    try:
        with progress_bar(path.name, len(table), "points", shown=progress) as report:
            for one in threads.map(simulated, table.iter_rows(named=True)):
                done.append(one)
                report(len(done))
    finally:
        threads.shutdown(cancel_futures=True)
    warn_of_caveats(one.provenance for one in done)
    kinds = sorted({one.has_drafts for one in done})
    return [
        _check_of(
            path.stem + ", with drafts" * (has_drafts and len(kinds) > 1),
            table.filter([one.has_drafts == has_drafts for one in done]),
            [one for one in done if one.has_drafts == has_drafts],
            overrides,
        )
        for has_drafts in kinds
    ]


def _check_of(name: str, table: pl.DataFrame, done: list[_Simulated], overrides: Mapping[str, Any]) -> Check:
    rows = table.select(
        pl.exclude("line", "ttft_ms", "tpot_ms"),
        measured_ttft_s=pl.col("ttft_ms") / 1000,
        simulated_ttft_s=pl.Series([one.summary["ttft_mean_s"] for one in done], dtype=pl.Float64),
        measured_tpot_s=pl.col("tpot_ms") / 1000,
        simulated_tpot_s=pl.Series([one.summary["tpot_mean_s"] for one in done], dtype=pl.Float64),
    )
    notes = [*_taken_as({name: value for one in done for name, value in one.taken.items()}, overrides), _LEFT_OUT]
    if unconfirmed := sum(not points.is_confirmed(point) for point in table.iter_rows(named=True)):
        notes.append(f"{unconfirmed} rows name no checkpoint, so their layout is unconfirmed. They are counted here.")
    if "framework" in table.columns and (others := (~table["framework"].str.to_lowercase().is_in(["vllm", ""])).sum()):
        notes.append(
            f"{others} rows were measured under another framework, and are simulated as vLLM. "
            "Their errors include the differences between the frameworks."
        )
    return Check(name, "points", rows, notes)


def check_run(path: Path, overrides: Mapping[str, Any], *, progress: bool) -> Check:
    """A recording of one real run, request by request."""
    name = path.resolve().parent.name if path.name == REQUESTS_FILE else path.stem
    recording, published = read_recording(path), catalog.shipped("measured_runs").get(name, {})
    known = {**published.get("scenario", {}), **recording.fields, **overrides}
    notes = list(recording.notes)
    with tempfile.TemporaryDirectory() as scratch:
        if "hardware" not in known:
            if not has_layer_tables(path.parent):
                raise CascadeError(
                    f"{path} does not say what it ran on. Give --hardware, and --model for a GPU's name."
                )
            deployment = {field: known[field] for field in MeasuredDeployment.model_fields if field in known}
            profile, _ = import_profile([str(path.parent)], deployment, published.get("figures", {}))
            known["hardware"] = Path(scratch, f"{name}.json")
            save_profile(profile, known["hardware"])
        usual = _usual_settings(known, path)
        result = simulate(
            Scenario(**{**points.ONE_VLLM, **usual, **known, "trace": recording.trace}), progress=progress
        )

    notes += _taken_as(usual, known)
    if assumed := result.provenance["assumed_figures"]:
        notes.append(f"Assumed hardware figures: {', '.join(assumed)}.")
    if rejected := result.summary["rejected"]:
        raise CascadeError(f"{rejected:,} requests of {path} exceed HBM or max_model_len here. Check the deployment.")
    simulated = result.requests.select(
        "arrival_s", "input_tokens", "output_tokens", pl.col("ttft_s", "tpot_s").name.prefix("simulated_")
    )
    return Check(name, "requests", simulated.hstack(recording.measured), notes)


def _usual_settings(known: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """vLLM's defaults, for whatever the profile does not settle."""
    profile = load_profile(Scenario(hardware=known["hardware"]).hardware)
    if not isinstance(profile, HardwareProfile):
        return _USUAL_ENGINE if isinstance(profile, LayerProfile) else {}
    if "model" not in known:
        raise CascadeError(f"Say which model {path} was measured with: give --model, as a name or a config.json.")
    return _USUAL_DEPLOYMENT | _USUAL_ENGINE


def _taken_as(usual: Mapping[str, Any], known: Mapping[str, Any]) -> list[str]:
    """A note on the usual settings that had to be assumed, if any were."""
    taken = ", ".join(f"{name} {value}" for name, value in usual.items() if name not in known)
    return [f"Not recorded, and so assumed: {taken}."] if taken else []
