"""A list of scenarios to their outcomes, running only those that the cache lacks."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from cascade.cache import RunCache
from cascade.errors import CascadeError
from cascade.progress import progress_bar
from cascade.runs.jobs import Job, Outcome, failure, run_on_dask, run_on_threads
from cascade.runs.keys import Keys
from cascade.scenario import Scenario, scenario_fields

_MOST_LISTED = 5


def run_batch(
    scenarios: Sequence[Scenario],
    *,
    scheduler: Any = None,
    workers: int | None = None,
    cache: bool = True,
    progress: bool = True,
    on_run: Callable[[], None] = lambda: None,
) -> list[Outcome]:
    """`on_run` is called as each simulation ends, and stops the batch by raising."""
    store, keys = RunCache() if cache else None, Keys()
    outcomes: dict[str, Outcome] = {}
    missing: dict[str, Job] = {}
    wanted = []
    for scenario in scenarios:
        try:
            key = keys.of(scenario)
        except CascadeError as error:  # a file that cannot be read
            key = str(error)
            outcomes[key] = failure(error)
        wanted.append(key)
        if key not in outcomes and store and (cached := store.get(key)):
            outcomes[key] = cached
        if key not in outcomes:
            missing[key] = Job(key, scenario, keys.trace_checksum(scenario))

    if jobs := _by_trace(list(missing.values())):
        ending = run_on_threads(jobs, workers) if scheduler is None else run_on_dask(jobs, scheduler)
        with contextlib.closing(ending), progress_bar("simulating", len(jobs), "runs", shown=progress) as report:
            for ended, (job, outcome) in enumerate(ending, start=1):
                outcomes[job.key] = outcome
                if store and "error" not in outcome:
                    store.put(job.key, outcome)
                report(ended)
                on_run()
        if store:
            store.trim(store.limit_bytes)
    return [outcomes[key] for key in wanted]


def run_or_raise(scenarios: Sequence[Scenario], scheduler: Any) -> list[Outcome]:
    """For callers that need every run. Those that did finish are in the cache."""
    outcomes = run_batch(scenarios, scheduler=scheduler)
    if failures := describe_failures(scenarios, outcomes):
        raise CascadeError(failures)
    return outcomes


def describe_failures(scenarios: Sequence[Scenario], outcomes: Sequence[Outcome]) -> str | None:
    lines = [
        f"{_settings(scenario)}: {outcome['error']}"
        for scenario, outcome in zip(scenarios, outcomes, strict=True)
        if "error" in outcome
    ]
    more = [f"And {len(lines) - _MOST_LISTED:,} more."] if len(lines) > _MOST_LISTED else []
    return (
        " ".join([f"{len(lines):,} of {len(outcomes):,} runs failed.", *lines[:_MOST_LISTED], *more]) if lines else None
    )


def _settings(scenario: Scenario) -> str:
    fields = scenario_fields(scenario)
    return f"Scenario({', '.join(f'{name}={fields[name]!r}' for name in fields if name in scenario.model_fields_set)})"


def _by_trace(jobs: list[Job]) -> list[Job]:
    """Jobs on one trace side by side, so that each is loaded once and few are in memory."""
    position = {source: at for at, source in enumerate(dict.fromkeys(job.source for job in jobs))}
    return sorted(jobs, key=lambda job: position[job.source])
