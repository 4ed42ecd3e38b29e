"""What runs produce, as plain data: a run, a capacity, a split, a plan, and a check against measurements."""

import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import polars as pl

from cascade import storage
from cascade.errors import CascadeError
from cascade.scenario import Scenario, stored_fields, stored_scenario

FORMAT_VERSION = 1

LENGTH_PERCENTILES = (50, 75, 90, 95, 99)
LENGTH_BINS = ("p0-p50", "p50-p75", "p75-p90", "p90-p95", "p95-p99", "p99+")
CAUSES = (
    *("queue", "restore", "preemption", "compound", "infeasible", "tpot"),
    *("rejected", "timeout", "unsent", "transfer"),
)
TTFT_PARTS = ("queue", "restore", "preempt", "prefill", "transfer")  # each is a column, in seconds
# The keys of a provenance that hold warnings.
CAVEATS = (
    *("extrapolation", "unused_route_hook", "played_open", "no_sessions"),
    *("idle_clients", "young_sessions", "short_window", "loose_target", "long_prompts", "unused_fields"),
    "oracle",
)
# Where a class's target came from.
GIVEN, FROM_TRACE, FROM_PAPER, FALLBACK, DERIVED = "given", "trace", "paper", "fallback", "derived"
LIVE_CAUSES = ("failed", "unattributed")  # only a replay against a server has these
CHECKED_METRICS = ("ttft", "tpot")

Find = Literal["load", "instances", "concurrency"]
RuleName = Literal["service", "fair"]
ATTAINMENT, BIN_ATTAINMENT = 0.9, 0.8  # unless the user sets others
HOURS_A_MONTH = 730
MOST_LOST = 0.01  # under the service rule
LEAST_GROUP = 50  # requests; under the service rule, a smaller group does not decide
LATENCIES = ("ttft_p90_s", "ttft_p99_s", "tpot_p90_s", "tpot_p99_s")  # that stand beside every answer
ANSWERS = {"load": "capacity_load", "instances": "fewest_instances", "concurrency": "capacity_concurrency"}

_MANIFEST = "result.json"
_REQUESTS = "requests.parquet"
_SECTIONS = ("scenario", "summary", "provenance")


@dataclass(frozen=True, eq=False, repr=False)
class RunRecord:
    """The data of one run. `cascade.Result` adds the ways to show and explain it."""

    scenario: Scenario
    summary: dict[str, Any]
    requests: pl.DataFrame  # one row a request, in arrival order
    provenance: dict[str, Any]  # versions, the trace's checksum, and what the scenario's defaults came to

    def save(self, folder: storage.PathLike) -> None:
        """Write `result.json`, `requests.parquet` and `scenario.yaml` in the folder. The last can be run again."""
        parquet = io.BytesIO()
        origin = {key: json.dumps(self.summary[key]) for key in ("trace", "stand_in")}
        self.requests.write_parquet(parquet, metadata={"format_version": str(FORMAT_VERSION), **origin})
        manifest = {
            "format_version": FORMAT_VERSION,
            "summary": self.summary,
            "scenario": stored_fields(self.scenario),
            "provenance": self.provenance,
            "requests_sha256": hashlib.sha256(parquet.getvalue()).hexdigest(),
        }
        storage.write_atomically(Path(folder, _REQUESTS), parquet.getvalue())
        self.scenario.save(Path(folder, "scenario.yaml"))
        storage.write_json(Path(folder, _MANIFEST), manifest)  # last, so that a folder that loads is all of one run

    @classmethod
    def load(cls, folder: storage.PathLike) -> Self:
        """Read a result from the folder that `save` wrote. Its trace, profile and policy need not be available."""
        manifest_path, requests_path = Path(folder, _MANIFEST), Path(folder, _REQUESTS)
        manifest = storage.read_json_object(manifest_path)
        storage.check_format_version(manifest.get("format_version"), FORMAT_VERSION, manifest_path)
        for section in _SECTIONS:
            if not isinstance(manifest.get(section), dict):
                raise CascadeError(f"{manifest_path} is damaged: it has no {section}. Simulate the scenario again.")
        parquet = storage.read_bytes(requests_path)
        if hashlib.sha256(parquet).hexdigest() != manifest.get("requests_sha256"):
            raise CascadeError(
                f"{requests_path} is damaged, or belongs to a different run than {_MANIFEST}. "
                "Simulate the scenario again."
            )
        scenario = stored_scenario(manifest["scenario"])
        return cls(scenario, manifest["summary"], pl.read_parquet(parquet), manifest["provenance"])


class Thresholds(NamedTuple):
    """The shares of requests that must meet their SLO: of them all, and in each bin of input length."""

    overall: float
    by_length: float


@dataclass(frozen=True, eq=False, repr=False)
class CapacityRecord:
    """The data of a search for capacity."""

    scenario: Scenario
    find: Find
    thresholds: Thresholds
    table: pl.DataFrame  # one row for each policy
    runs: pl.DataFrame  # every run of the search
    provenance: dict[str, Any]  # of the run behind the first policy's answer, with the warnings of the others'
    rule: RuleName = "fair"


@dataclass(frozen=True, eq=False, repr=False)
class PlanRecord:
    """The data of a search for the cheapest deployment."""

    scenarios: list[Scenario]  # cheapest first
    rows: list[dict[str, Any]]  # one for each of those, as plain data
    curves: pl.DataFrame  # each of those at a few sizes, under the load with headroom
    provenance: dict[str, Any]  # of the cheapest one's run
    headroom: float
    one_down: bool
    notes: list[str]  # on the search


@dataclass(frozen=True, eq=False, repr=False)
class SplitsRecord:
    """The data of a comparison between one pool and two."""

    scenario: Scenario  # of one of its runs with two pools
    table: pl.DataFrame  # one row for each split and policy
    provenance: dict[str, Any]  # of that run


class Check(NamedTuple):
    """One source of measurements beside its simulation."""

    name: str
    kind: Literal["points", "requests"]  # what a row is: a whole benchmark's means, or one request
    rows: pl.DataFrame  # with `measured_` and `simulated_`, `ttft_s` and `tpot_s`
    notes: list[str]

    @property
    def summary(self) -> dict[str, Any]:
        groups = {"by_model": ["model"], "by_hardware": ["hardware"], "by_model_and_hardware": ["model", "hardware"]}
        groups |= {"by_framework": ["framework"]} if "framework" in self.rows else {}
        parts = {
            name: [
                {**dict(zip(keys, values, strict=True)), **_errors_of(rows)}
                for values, rows in self.rows.partition_by(keys, as_dict=True).items()
            ]
            for name, keys in (groups if self.kind == "points" else {}).items()
        }
        return {"name": self.name, "kind": self.kind, **_errors_of(self.rows), **parts, "notes": self.notes}


def _errors_of(rows: pl.DataFrame) -> dict[str, Any]:
    figures = {name: value for metric in CHECKED_METRICS for name, value in relative_errors(rows, metric).items()}
    return {"rows": len(rows), **figures}


def relative_errors(rows: pl.DataFrame, metric: str) -> dict[str, float | None]:
    """Errors are simulated ÷ measured − 1: of the mean and the p99, and of single rows, signed or in size."""
    measured, simulated = pl.col(f"measured_{metric}_s"), pl.col(f"simulated_{metric}_s")
    figures: dict[str, pl.Expr] = {}
    for name, of in (("mean", pl.Expr.mean), ("p99", lambda column: column.quantile(0.99, "linear"))):
        figures |= {
            f"measured_{metric}_{name}_s": of(measured),
            f"simulated_{metric}_{name}_s": of(simulated),
            f"{metric}_{name}_error": of(simulated) / of(measured) - 1,
        }
    each = simulated / measured - 1
    figures |= {
        f"{metric}_median_signed_error": each.median(),
        f"{metric}_median_absolute_error": each.abs().median(),
        f"{metric}_p90_absolute_error": each.abs().quantile(0.9, "linear"),
    }
    return rows.filter(measured > 0, simulated > 0).select(**figures).row(0, named=True)
