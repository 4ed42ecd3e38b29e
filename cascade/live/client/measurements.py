"""From what a replay's client saw, and what the hook logged, to a Result."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cascade import storage
from cascade.backends import metrics
from cascade.backends.experiment import Experiment
from cascade.errors import CascadeError, CascadeWarning
from cascade.live.client.server import Answer
from cascade.live.decisions import load_decisions
from cascade.records import RESUMING
from cascade.result import LIVE_CAUSES, Result
from cascade.runs.simulation import provenance

_HITS = ("hbm_tokens", "dram_tokens", "nvme_tokens")
_OF_THE_FIRST_TOKEN = ("budget_s", "restore_s", "preempt_s", "prefill_s")
_LOGGED = {
    "instance": pl.Int64,
    **dict.fromkeys(_OF_THE_FIRST_TOKEN, pl.Float64),
    **dict.fromkeys((*_HITS, "planned_reuse_tokens", "preemptions", "decode_preemptions"), pl.Int64),
    "was_in_tier2": pl.Boolean,
}
_SEEN = {
    **dict.fromkeys(("arrival_s", "first_token_s", "last_token_s", "max_token_gap_s"), pl.Float64),
    **dict.fromkeys(("generated_tokens", "cached_tokens"), pl.Int64),
    "rejected": pl.Boolean,
    "error": pl.String,
}


class Recording(NamedTuple):
    policy: str
    about: dict[str, Any]  # for the provenance
    id_prefix: str
    began_s: float
    answers: list[Answer]
    overruled: int  # requests whose target the server did not take


def measured_result(experiment: Experiment, recording: Recording, decision_log: storage.PathLike | None) -> Result:
    scenario = experiment.scenario.model_copy(update={"policy": recording.policy})
    experiment = dataclasses.replace(experiment, scenario=scenario)
    seen = pl.DataFrame([_row(answer, recording.began_s) for answer in recording.answers], _SEEN, orient="row")
    logged = _logged(decision_log, recording.id_prefix)
    ttft_s, nothing = pl.col("first_token_s") - pl.col("arrival_s"), pl.lit(None, pl.Int64)
    outcomes = (
        seen.with_row_index()
        .join(logged, on="index", how="left", maintain_order="left")
        .with_columns(
            queue_s=ttft_s - pl.col("restore_s") - pl.col("preempt_s") - pl.col("prefill_s"),
            arrival_decodes=nothing,
            arrival_context_tokens=nothing,
        )
    )

    failed, unattributed = LIVE_CAUSES
    cause = (
        pl.when(pl.col("error").is_not_null() & pl.col("cause").ne_missing("rejected"))
        .then(pl.lit(failed))
        .when(
            pl.col("cause").ne_missing("rejected")
            & (pl.col("ttft_s") > pl.col("ttft_slo_s"))
            & pl.col("queue_s").is_null()
        )
        .then(pl.lit(unattributed))
        .otherwise("cause")
    )
    requests = metrics.request_table(experiment, outcomes).hstack(seen.select("cached_tokens", "error"))
    requests = requests.with_columns(cause=cause, met_slo=cause.is_null(), shed=False)
    summary = _summary(experiment, requests, has_log=not logged.is_empty())
    return Result(scenario, summary, requests, {**provenance(experiment), "live": recording.about})


def _row(answer: Answer, began_s: float) -> tuple[object, ...]:
    times_s = np.array(answer.times_s or [answer.ended_s]) - began_s
    return (
        answer.sent_s - began_s,
        float(times_s[0]),
        float(times_s[-1]),
        float(np.diff(times_s).max(initial=0)),
        answer.counts[-1] if answer.counts else 0,
        answer.cached_tokens,
        answer.status == 400,  # how vLLM turns down a request that can never fit
        answer.error,
    )


def _logged(path: storage.PathLike | None, id_prefix: str) -> pl.DataFrame:
    """A row for each of the replay's requests that the log saw to its first token."""
    empty = pl.DataFrame(schema={"index": pl.UInt32, **_LOGGED})
    if path is None:
        return empty
    try:
        decisions = load_decisions(path)
    except CascadeError as error:
        warnings.warn(f"The result goes without the decision log. {error}", CascadeWarning, stacklevel=2)
        return empty

    def first(event: str, *columns: str) -> pl.Expr:
        return pl.col(columns).filter(pl.col("event") == event).first()

    is_preemption = pl.col("event") == "preempt"
    logged = (
        decisions.with_columns(index=pl.col("request_id").str.extract(rf"{id_prefix}-(\d+)").cast(pl.UInt32))
        .drop_nulls("index")
        .group_by("index")
        .agg(
            first("first_token", *_OF_THE_FIRST_TOKEN, "was_in_tier2"),
            first("admit", *_HITS),
            instance=pl.first("engine"),
            planned_reuse_tokens=first("arrive", "computed_tokens"),
            preemptions=is_preemption.sum(),
            decode_preemptions=(is_preemption & (pl.col("tier") == RESUMING)).sum(),
        )
        .drop_nulls("prefill_s")
    )
    if logged.is_empty():
        warnings.warn(
            f"{path} has none of this replay's requests. Is it this server's log?", CascadeWarning, stacklevel=2
        )
    return logged.select(empty.columns).cast(empty.schema)


def _summary(experiment: Experiment, requests: pl.DataFrame, *, has_log: bool) -> dict[str, Any]:
    """The simulator's, with None for what was not seen."""
    summary, measured = metrics.summarize(experiment, requests, 0.0), requests.filter(~pl.col("warmup"))
    counts = {cause: int((measured["cause"] == cause).sum()) for cause in LIVE_CAUSES}
    summary["violations_by_cause"] |= counts
    summary["completed"] -= counts["failed"]
    summary["engine_cpu_s"] = None
    if not has_log:
        summary |= dict.fromkeys(
            ("hbm_hit_rate", "dram_hit_rate", "nvme_hit_rate", "preemptions", "decode_preemptions")
        )
        hit_rate = measured.select(pl.sum("cached_tokens") / pl.sum("input_tokens")).item()
        summary["prefix_hit_rate"] = hit_rate if measured["cached_tokens"].count() else None
    return summary
