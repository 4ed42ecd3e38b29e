"""What one run produced, and its stored form."""

import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import polars as pl

from cascade import storage
from cascade.errors import CascadeError
from cascade.progress import ignore_progress
from cascade.scenario import Scenario, scenario_fields, stored_scenario

if TYPE_CHECKING:
    from cascade.runs.explanation import Explanation

FORMAT_VERSION = 1

LENGTH_PERCENTILES = (50, 75, 90, 95, 99)
LENGTH_BINS = ("p0-p50", "p50-p75", "p75-p90", "p90-p95", "p95-p99", "p99+")
CAUSES = ("queue", "restore", "preemption", "compound", "infeasible", "tpot", "rejected")
LIVE_CAUSES = ("failed", "unattributed")  # only a replay against a server has these

_MANIFEST = "result.json"
_REQUESTS = "requests.parquet"
_SECTIONS = ("scenario", "summary", "provenance")


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    scenario: Scenario
    summary: dict[str, Any]
    requests: pl.DataFrame  # one row a request, in arrival order
    provenance: dict[str, Any]  # versions, the trace's checksum, and what the scenario's defaults came to

    def __repr__(self) -> str:
        from cascade.charts import result_tables as display

        return display.as_text([self])

    def _repr_html_(self) -> str:
        from cascade.charts import result_tables as display

        return display.as_html([self])

    def explain(self, request: int, *, against: str | None = None) -> "Explanation":
        """What became of the request in this row of `requests`, and what would have under the policy `against`."""
        from cascade.runs.explanation import explain

        return explain(self, request, against, ignore_progress)

    def save_perfetto(self, path: storage.PathLike, start_s: float, end_s: float) -> None:
        """Write a window of the run as a trace for ui.perfetto.dev."""
        from cascade.runs.perfetto import export

        export(self, path, start_s, end_s, ignore_progress)

    def save(self, folder: storage.PathLike) -> None:
        """Write `result.json` and `requests.parquet`, and `scenario.yaml` from which to run it again."""
        parquet = io.BytesIO()
        origin = {key: json.dumps(self.summary[key]) for key in ("trace", "stand_in")}
        self.requests.write_parquet(parquet, metadata={"format_version": str(FORMAT_VERSION), **origin})
        manifest = {
            "format_version": FORMAT_VERSION,
            "summary": self.summary,
            "scenario": scenario_fields(self.scenario),
            "provenance": self.provenance,
            "requests_sha256": hashlib.sha256(parquet.getvalue()).hexdigest(),
        }
        storage.write_atomically(Path(folder, _REQUESTS), parquet.getvalue())
        storage.write_json(Path(folder, _MANIFEST), manifest)
        self.scenario.save(Path(folder, "scenario.yaml"))

    @classmethod
    def load(cls, folder: storage.PathLike) -> Self:
        """Read a saved result. Its trace, profile and policy need not be at hand."""
        manifest_path, requests_path = Path(folder, _MANIFEST), Path(folder, _REQUESTS)
        manifest = storage.read_json_object(manifest_path)
        storage.check_format_version(manifest.get("format_version"), FORMAT_VERSION, manifest_path)
        for section in _SECTIONS:
            if not isinstance(manifest.get(section), dict):
                raise CascadeError(f"{manifest_path} is damaged: it has no {section}.")
        parquet = storage.read_bytes(requests_path)
        if hashlib.sha256(parquet).hexdigest() != manifest.get("requests_sha256"):
            raise CascadeError(f"{requests_path} is damaged, or belongs to another run than {_MANIFEST} does.")
        scenario = stored_scenario(manifest["scenario"])
        return cls(scenario, manifest["summary"], pl.read_parquet(parquet), manifest["provenance"])
