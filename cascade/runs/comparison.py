"""One scenario under several policies."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

import polars as pl

from cascade import storage
from cascade.backends.experiment import prepare
from cascade.catalog import PAPER_POLICIES
from cascade.errors import CascadeError
from cascade.result import FORMAT_VERSION, Result
from cascade.runs.simulation import run_with_progress, warn_of_extrapolation
from cascade.scenario import Scenario

_INDEX = "comparison.json"


class Comparison(Mapping[str, Result]):
    """Results by policy, in the order given. The first is the baseline."""

    def __init__(self, results: Iterable[Result]) -> None:
        self._results = {result.scenario.policy: result for result in results}

    def __getitem__(self, policy: str) -> Result:
        return self._results[policy]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        from cascade.charts import result_tables as display

        return display.as_text(list(self.values()))

    def _repr_html_(self) -> str:
        from cascade.charts import result_tables as display

        return display.as_html(list(self.values()))

    @property
    def table(self) -> pl.DataFrame:
        """The summaries, one row a policy."""
        return pl.DataFrame([result.summary for result in self.values()])

    def save(self, folder: storage.PathLike) -> None:
        """Save each result in a folder named after its policy."""
        for policy, result in self.items():
            result.save(Path(folder, policy))
        storage.write_json(Path(folder, _INDEX), {"format_version": FORMAT_VERSION, "policies": list(self)})

    @classmethod
    def load(cls, folder: storage.PathLike) -> Self:
        path = Path(folder, _INDEX)
        index = storage.read_json_object(path)
        storage.check_format_version(index.get("format_version"), FORMAT_VERSION, path)
        if not isinstance(index.get("policies"), list):
            raise CascadeError(f"{path} is damaged: it has no list of policies.")
        return cls(Result.load(Path(folder, str(policy))) for policy in index["policies"])


def compare(scenario: Scenario, policies: Iterable[str] = PAPER_POLICIES, *, progress: bool = True) -> Comparison:
    """Run the scenario under each policy, on the same requests and with the same targets."""
    names = [policies] if isinstance(policies, str) else dict.fromkeys(policies)
    scenarios = [scenario.replace(policy=policy) for policy in names]
    if not scenarios:
        raise CascadeError("Name at least one policy to compare.")
    experiment = prepare(scenario)
    variants = (dataclasses.replace(experiment, scenario=variant) for variant in scenarios)
    comparison = Comparison(run_with_progress(variant, shown=progress) for variant in variants)
    warn_of_extrapolation(result.provenance for result in comparison.values())
    return comparison
