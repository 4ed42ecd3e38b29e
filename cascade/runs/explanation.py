"""Why one request met or missed its SLO, found by simulating the run again with the event log on."""

import dataclasses
import operator

import polars as pl

from cascade.backends.cluster.state import AWAITS_ROOM, PREFILLED, PULLED, PULLING
from cascade.backends.experiment import prepare
from cascade.backends.native.watchers import EventLog, Watcher
from cascade.charts.explanation import (
    AWAITS_DECODE,
    BACK_OFF,
    DECODE,
    KV_TRANSFER,
    PREEMPTED,
    PREFILL,
    QUEUE,
    QUEUE_IN_TIER_2,
    TO_DRAM,
    TO_HBM,
    Explanation,
)
from cascade.charts.labels import setting
from cascade.errors import CascadeError
from cascade.progress import Progress
from cascade.records import TIER_2
from cascade.result import RunRecord
from cascade.runs.execution import run_experiment
from cascade.scheduler.queues import LOADING, PREFILLING, SET_ASIDE, STAGING


def explain(result: RunRecord, request: int, against: str | None, report: Progress) -> Explanation:
    try:
        index = operator.index(request)
    except TypeError:
        index = -1
    if not 0 <= index < len(result.requests):
        raise CascadeError(
            "The request must be a row number of result.requests, "
            f"from 0 to {len(result.requests) - 1:,}, not {request!r:.40}."
        )
    other = _under(against, result, index, report, None) if against not in (None, result.scenario.policy) else None
    return _under(None, result, index, report, other)


def _under(
    policy: str | None, result: RunRecord, index: int, report: Progress, other: Explanation | None
) -> Explanation:
    shown, followed = index, int(_trace_rows(result.requests)[index])
    log = EventLog(followed=followed)
    result = play_again(result, log, report, policy)
    if (found := _trace_rows(result.requests).index_of(followed)) is None:
        raise CascadeError(f"Under {policy}, request {shown:,} does not come due within run_s. Choose an earlier one.")
    index, row, events = found, result.requests.row(found, named=True), events_by_row(log, result.requests)
    own = events.filter(request=index)
    timeline = timelines(own, result.requests)
    first_token_s = row["end_s"] if row["ttft_s"] is None else row["arrival_s"] + row["ttft_s"]

    budget = own.filter(pl.col("from_s") < first_token_s).select(
        pl.col("from_s").alias("time_s") - row["arrival_s"], "budget_left_s"
    )
    if row["ttft_s"] is not None:
        budget.extend(pl.DataFrame({"time_s": row["ttft_s"], "budget_left_s": row["ttft_slo_s"] - row["ttft_s"]}))

    # A slow decode was held up by what shared its steps, and a late first token by what ran before it.
    start_s, end_s = (first_token_s, row["end_s"]) if row["cause"] == "tpot" else (row["arrival_s"], first_token_s)
    middle_s = (pl.col("from_s") + pl.col("until_s")) / 2
    is_prefill = (pl.col("chunk_tokens") > 0) & (pl.col("handoff") != PULLED)
    served = (
        events.filter(pl.col("request") != index, is_prefill, middle_s.is_between(start_s, end_s))
        .group_by("request")
        .agg(pl.sum("chunk_tokens").alias("tokens_prefilled"), pl.last("tier"))
        .sort("tokens_prefilled", "request", descending=[True, False])
    )
    about = result.requests[served["request"]].select(
        "class", "input_tokens", "ttft_slo_s", "met_slo", arrived_s=pl.col("arrival_s") - row["arrival_s"]
    )
    timeline = timeline.select("state", pl.col("start_s", "end_s") - row["arrival_s"])
    return Explanation(
        shown, result.scenario.policy, setting(result), row, timeline, budget, served.hstack(about), other
    )


def _trace_rows(requests: pl.DataFrame) -> pl.Series:
    return requests.get_column("trace_row", default=pl.int_range(len(requests), eager=True))


def events_by_row(log: EventLog, requests: pl.DataFrame) -> pl.DataFrame:
    """The engine numbers requests as the trace does, and a session's turns arrive in another order."""
    if "trace_row" not in requests:
        return log.table
    rows = pl.int_range(len(requests), dtype=pl.Int32, eager=True)
    return log.table.with_columns(pl.col("request").replace_strict(requests["trace_row"], rows))


def play_again(result: RunRecord, watcher: Watcher, report: Progress, policy: str | None = None) -> RunRecord:
    """Simulate the result under another policy, or else under its own, which must give the same run."""
    if "live" in result.provenance:
        raise CascadeError(
            "This result was measured on a server, so it cannot be simulated again. "
            "Read the server's decision log instead."
        )
    experiment = prepare(result.scenario)
    if experiment.trace_checksum != result.provenance["trace_sha256"]:
        raise CascadeError(f"{experiment.trace.name} has changed since this result was made. Simulate it again.")
    if policy is not None:
        experiment = dataclasses.replace(experiment, scenario=result.scenario.replace(policy=policy))
    again = run_experiment(experiment, report, watcher)
    if policy is None and not again.requests["end_s"].equals(result.requests["end_s"]):
        raise CascadeError(
            "Simulating this result again gives another run, so its policy, its profile or Cascade itself has changed. "
            "Make a new result, and explain that."
        )
    return again


def timelines(events: pl.DataFrame, requests: pl.DataFrame) -> pl.DataFrame:
    """Each request's life in stretches of one state: `request`, `instance`, `state`, `start_s` and `end_s`."""
    column, phase = pl.col, pl.col("phase")
    is_chunk = column("chunk_tokens") > 0
    afterwards = (
        pl.when(is_chunk & (column("remaining_tokens") == 0))
        .then(pl.lit(DECODE))
        .when(column("handoff").is_in([PREFILLED, AWAITS_ROOM, PULLED]))
        .then(pl.lit(AWAITS_DECODE))
        .when(column("handoff") == PULLING)
        .then(pl.lit(KV_TRANSFER))
        .when(phase == SET_ASIDE)
        .then(pl.lit(BACK_OFF))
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
        *keys,
        order=2 * column("index"),
        state=pl.lit(PREFILL),
        start_s="from_s",
        end_s=pl.min_horizontal("until_s", "next_s"),  # its client may give up within the step
    )
    between = events.select(*keys, order=2 * column("index") + 1, state=afterwards, start_s="until_s", end_s="next_s")
    return (
        pl.concat([chunks, between])
        .filter(column("end_s") > column("start_s"))
        .sort("request", "order")
        .group_by(pl.struct(*keys, "state").rle_id().alias("stretch"), maintain_order=True)
        .agg(pl.first(*keys, "state", "start_s"), pl.last("end_s"))
        .drop("stretch")
    )
