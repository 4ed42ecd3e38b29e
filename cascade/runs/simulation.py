"""`simulate` and `compare`, and the results that they return."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self

import polars as pl

from cascade import storage
from cascade.backends.experiment import prepare
from cascade.catalog import PAPER_POLICIES
from cascade.charts import tables
from cascade.charts.result_tables import page_of
from cascade.errors import CascadeError, without_own_frames
from cascade.progress import ignore_progress
from cascade.result import FORMAT_VERSION, RunRecord
from cascade.runs.execution import run_with_progress, warn_of_caveats
from cascade.scenario import Scenario

if TYPE_CHECKING:
    from cascade.charts.explanation import Explanation
    from cascade.charts.session_timeline import SessionTimeline

_INDEX = "comparison.json"


class Result(RunRecord):
    """What one run produced. It prints as a table, in a terminal or a notebook.

    Attributes:
        scenario: The scenario that was run.
        summary: The figures of the whole run, such as `violation_rate` and `goodput_tokens_per_s`.
        requests: A Polars table with one row for each request, in order of arrival.
        provenance: Library versions, the trace's checksum, and the values that the scenario's defaults took.
    """

    def __repr__(self) -> str:
        return tables.as_text(page_of([self]))

    def _repr_html_(self) -> str:
        return tables.as_html(page_of([self]))

    def explain(self, request: int, *, against: str | None = None) -> "Explanation":
        """Show why one request met or missed its SLO, by simulating the run again with an event log.

        Args:
            request: A row number of `requests`.
            against: A second policy, to show what the same request gets under it.
        """
        from cascade.runs.explanation import explain  # it loads Altair, which a plain run should not wait for

        return explain(self, request, against, ignore_progress)

    def session_timeline(self, session: int) -> "SessionTimeline":
        """Show one session's turns, where its KV lay between them, and what each turn paid, by simulating again.

        Args:
            session: A number from the `session` column of `requests`.
        """
        from cascade.runs.session_timeline import session_timeline

        return session_timeline(self, session, ignore_progress)

    def save_perfetto(self, path: storage.PathLike, start_s: float, end_s: float) -> None:
        """Write the run's events from `start_s` to `end_s` as a JSON file that ui.perfetto.dev opens."""
        from cascade.runs.perfetto import export

        export(self, path, start_s, end_s, ignore_progress)


def as_result(record: RunRecord) -> Result:
    return Result(record.scenario, record.summary, record.requests, record.provenance)


class Comparison(Mapping[str, Result]):
    """The results of one scenario, by the name of their policy. The first policy is the baseline for the others."""

    def __init__(self, results: Iterable[Result]) -> None:
        self._results = {result.scenario.policy: result for result in results}

    def __getitem__(self, policy: str) -> Result:
        return self._results[policy]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        return tables.as_text(page_of(list(self.values())))

    def _repr_html_(self) -> str:
        return tables.as_html(page_of(list(self.values())))

    @property
    def table(self) -> pl.DataFrame:
        """The summaries as a Polars table, with one row for each policy."""
        return pl.DataFrame([result.summary for result in self.values()])

    def save(self, folder: storage.PathLike) -> None:
        """Save each result in a subfolder that is named after its policy."""
        # First, so that results of an earlier run that outlive an interrupted save are known not to belong.
        index = {"format_version": FORMAT_VERSION, "policies": list(self), "runs_sha256": _checksums(self)}
        storage.write_json(Path(folder, _INDEX), index)
        for policy, result in self.items():
            result.save(Path(folder, policy))

    @classmethod
    def load(cls, folder: storage.PathLike) -> Self:
        """Read a comparison from the folder that `save` wrote."""
        path = Path(folder, _INDEX)
        index = storage.read_json_object(path)
        storage.check_format_version(index.get("format_version"), FORMAT_VERSION, path)
        if not isinstance(index.get("policies"), list):
            raise CascadeError(f"{path} is damaged: it has no list of policies. Run the comparison again.")
        comparison = cls(Result.load(Path(folder, str(policy))) for policy in index["policies"])
        if index.get("runs_sha256") not in (None, _checksums(comparison)):
            raise CascadeError(
                f"{folder} holds results that are not of its last comparison, as when saving is interrupted. "
                "Run the comparison again, or open one policy's folder with Result.load."
            )
        return comparison


def _checksums(comparison: Comparison) -> list[str]:
    texts = (json.dumps([each.summary, each.provenance], sort_keys=True) for each in comparison.values())
    return [hashlib.sha256(text.encode()).hexdigest() for text in texts]


@without_own_frames
def simulate(scenario: Scenario, *, progress: bool = True) -> Result:
    """Simulate the scenario under its own policy.

    A long run shows a progress bar on standard error, unless `progress` is false.
    """
    result = as_result(run_with_progress(prepare(scenario), shown=progress))
    warn_of_caveats([result.provenance])
    return result


@without_own_frames
def compare(scenario: Scenario, policies: Iterable[str] = PAPER_POLICIES, *, progress: bool = True) -> Comparison:
    """Simulate the scenario under each policy, with the same requests and the same SLO targets.

    The default policies are the paper's four: `fcfs`, `edf`, `sjf` and `cascade`.
    """
    names = [policies] if isinstance(policies, str) else dict.fromkeys(policies)
    scenarios = [scenario.replace(policy=policy) for policy in names]
    if not scenarios:
        raise CascadeError("Name at least one policy to compare.")
    experiment = prepare(scenario)
    variants = (dataclasses.replace(experiment, scenario=variant) for variant in scenarios)
    comparison = Comparison(as_result(run_with_progress(variant, shown=progress)) for variant in variants)
    warn_of_caveats(result.provenance for result in comparison.values())
    return comparison
