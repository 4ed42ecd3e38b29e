"""The same GPUs together, and divided between a prefill pool and a decode pool."""

from collections.abc import Iterable
from typing import Any

import polars as pl

from cascade import catalog
from cascade.charts import tables
from cascade.charts.labels import size_label
from cascade.charts.split_table import page_of_splits
from cascade.errors import CascadeError
from cascade.fields import TWO_POOL_FIELDS
from cascade.result import SplitsRecord
from cascade.runs.batch import run_batch
from cascade.runs.execution import warn_of_caveats
from cascade.runs.sweep import flat_summary
from cascade.scenario import Scenario

_MOST_SPLITS = 9


class Splits(SplitsRecord):
    """What `compare_splits` found. It prints as a table.

    Attributes:
        table: A Polars table with one row for each split and policy: its sizes, and the summary of its run.
    """

    def __repr__(self) -> str:
        return tables.as_text(page_of_splits(self))

    def _repr_html_(self) -> str:
        return tables.as_html(page_of_splits(self))


def compare_splits(
    scenario: Scenario,
    policies: Iterable[str] = catalog.PAPER_POLICIES,
    *,
    scheduler: Any = None,
    progress: bool = True,
) -> Splits:
    """Simulate the scenario's GPUs together and disaggregated, under each policy and with the same SLO targets.

    Runs are cached on disk, as those of `sweep` are.

    Args:
        scenario: If it has a prefill pool, that split is compared with its GPUs together. Otherwise every way to
            divide its GPUs is, or nine that are evenly spread.
        policies: The names of the policies. The default is the paper's four.
        scheduler: A Dask scheduler's address, or a `distributed.Client`. By default the runs use local threads.
        progress: Whether to show a progress bar on standard error.
    """
    if not (names := list(dict.fromkeys([policies] if isinstance(policies, str) else policies))):
        raise CascadeError("Name at least one policy to compare.")
    layouts = [together(scenario), *([scenario] if scenario.prefill_instances else splits_of(scenario))]
    scenarios = [layout.replace(policy=name) for layout in layouts for name in names]
    outcomes = run_batch(scenarios, scheduler=scheduler, progress=progress)
    for outcome in outcomes:
        if "error" in outcome:
            raise CascadeError(outcome["error"])
    warn_of_caveats(outcome["provenance"] for outcome in outcomes)
    rows = [
        {"split": size_label(one), "prefill_instances": one.prefill_instances, "instances": one.instances}
        | flat_summary(outcome["summary"])
        for one, outcome in zip(scenarios, outcomes, strict=True)
    ]
    return Splits(scenarios[-1], pl.DataFrame(rows, infer_schema_length=None), outcomes[-1]["provenance"])


def together(scenario: Scenario) -> Scenario:
    """As many instances like the decode pool's as all its GPUs make."""
    unset = {name: Scenario.model_fields[name].default for name in TWO_POOL_FIELDS}
    return scenario.replace(**unset, instances=scenario.gpus // _instance_gpus(scenario))


def splits_of(scenario: Scenario, most: int = _MOST_SPLITS) -> list[Scenario]:
    """Those that use all its GPUs, from the smallest prefill pool up."""
    decode_gpus, prefill_gpus = _instance_gpus(scenario), scenario.replace(prefill_instances=1).prefill_pool.gpus
    sizes = [
        (prefills, left // decode_gpus)
        for prefills in range(1, scenario.gpus // prefill_gpus + 1)
        if (left := scenario.gpus - prefills * prefill_gpus) and not left % decode_gpus
    ]
    if not sizes:
        raise CascadeError(
            f"{scenario.gpus} GPUs cannot be divided into prefill instances of {prefill_gpus} and decode instances "
            f"of {decode_gpus}. Raise instances, or change prefill_tensor_parallel."
        )
    chosen = dict.fromkeys(sizes[int((place + 0.5) * len(sizes) / most)] for place in range(most))
    return [scenario.replace(prefill_instances=prefills, instances=decodes) for prefills, decodes in chosen]


def _instance_gpus(scenario: Scenario) -> int:
    return scenario.tensor_parallel * scenario.attention_dp
