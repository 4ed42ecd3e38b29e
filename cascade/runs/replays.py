"""Playing a result's run again, with the event log on."""

import dataclasses

import polars as pl

from cascade.backends.experiment import prepare
from cascade.backends.native.state import LOADING, PREFILLING, STAGING
from cascade.backends.native.watchers import EventLog
from cascade.errors import CascadeError
from cascade.progress import Progress
from cascade.records import TIER_2
from cascade.result import Result
from cascade.runs.simulation import run_experiment

STATES = ("queue", "queue in Tier-2", "restore to DRAM", "restore to HBM", "preempted", "prefill", "decode")
QUEUE, QUEUE_IN_TIER_2, TO_DRAM, TO_HBM, PREEMPTED, PREFILL, DECODE = STATES


def play_again(result: Result, log: EventLog, report: Progress, policy: str | None = None) -> Result:
    """Under its own policy, which must give the same run; or under another."""
    if "live" in result.provenance:
        raise CascadeError("This result was measured, and cannot be played again. Read the server's decision log.")
    experiment = prepare(result.scenario)
    if experiment.trace_checksum != result.provenance["trace_sha256"]:
        raise CascadeError(f"{experiment.trace.name} has changed since this result was made. Simulate it again.")
    if policy is not None:
        experiment = dataclasses.replace(experiment, scenario=result.scenario.replace(policy=policy))
    again = run_experiment(experiment, report, log)
    if policy is None and not again.requests["end_s"].equals(result.requests["end_s"]):
        raise CascadeError(
            "Playing this result again gives another run: its policy, its profile or Cascade itself has changed. "
            "Simulate it again."
        )
    return again


def timelines(events: pl.DataFrame, requests: pl.DataFrame) -> pl.DataFrame:
    """Each request's life in stretches of one state: `request`, `instance`, `state`, `start_s` and `end_s`."""
    column, phase = pl.col, pl.col("phase")
    is_chunk = column("chunk_tokens") > 0
    afterwards = (
        pl.when(is_chunk & (column("remaining_tokens") == 0))
        .then(pl.lit(DECODE))
        .when((column("preemptions") > 0) & (phase != PREFILLING))
        .then(pl.lit(PREEMPTED))
        .when(phase.is_in([STAGING, LOADING]))
        .then(pl.when(phase == STAGING).then(pl.lit(TO_DRAM)).otherwise(pl.lit(TO_HBM)))
        .otherwise(pl.when(column("tier") == TIER_2).then(pl.lit(QUEUE_IN_TIER_2)).otherwise(pl.lit(QUEUE)))
    )
    ends_s = requests["end_s"].gather(events["request"])
    events = events.with_row_index().with_columns(next_s=column("from_s").shift(-1).over("request").fill_null(ends_s))
    keys = ("request", "instance")
    chunks = events.filter(is_chunk).select(
        *keys, order=2 * column("index"), state=pl.lit(PREFILL), start_s="from_s", end_s="until_s"
    )
    between = events.select(*keys, order=2 * column("index") + 1, state=afterwards, start_s="until_s", end_s="next_s")
    return (
        pl.concat([chunks, between])
        .filter(column("end_s") > column("start_s"))
        .sort("request", "order")
        .group_by(pl.struct("request", "state").rle_id().alias("stretch"), maintain_order=True)
        .agg(pl.first(*keys, "state", "start_s"), pl.last("end_s"))
        .drop("stretch")
    )
