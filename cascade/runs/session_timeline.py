"""One session's timeline, found by simulating the run again and watching the session's KV."""

import operator

import polars as pl

from cascade.backends.native.residency import PLACES, Gap, Residency
from cascade.charts.labels import setting
from cascade.charts.session_timeline import SessionTimeline
from cascade.errors import CascadeError
from cascade.progress import Progress
from cascade.result import RunRecord
from cascade.runs.explanation import play_again

_HITS = ("hbm_tokens", "dram_tokens", "nvme_tokens")


def session_timeline(result: RunRecord, session: int, report: Progress) -> SessionTimeline:
    turns = _turns_of(result, session)
    index = pl.col("trace_row" if "trace_row" in turns else "request")
    is_served = pl.col("generated_tokens") > 0
    gaps = turns.filter(pl.col("cause").ne_missing("unsent")).select(
        "turn", index, start_s=pl.col("end_s").cum_max().shift().over("agent"), end_s="arrival_s"
    )
    watcher = Residency(
        [Gap(*row) for row in gaps.filter(pl.col("start_s") <= pl.col("end_s")).iter_rows()],
        turns.filter(is_served).select("end_s", index).rows(),
    )
    play_again(result, watcher, report)
    seen = watcher.table

    reusable = seen.group_by("turn").agg(reusable_tokens=pl.sum_horizontal(PLACES).last())
    uncached = pl.col("input_tokens") - pl.sum_horizontal(_HITS)
    recomputed = (pl.col("reusable_tokens").fill_null(0) - pl.sum_horizontal(_HITS)).clip(0)
    # Where it was prefilled, which decides what it finds in HBM.
    place = pl.col("instance") * result.scenario.attention_dp + (pl.col("rank") if "rank" in turns.columns else 0)
    if result.scenario.prefill_instances:
        sender = pl.col("prefill_instance") * result.scenario.prefill_pool.attention_dp
        place = pl.coalesce(-1 - sender - (pl.col("prefill_rank") if "prefill_rank" in turns else 0), place)
    turns = turns.join(reusable, "turn", "left", maintain_order="left").select(
        *("turn", "agent", "request", "instance", "arrival_s", "end_s", "input_tokens", "output_tokens", *_HITS),
        pl.when(is_served).then(recomputed).otherwise(0).alias("recomputed_tokens"),
        pl.when(is_served).then(uncached - recomputed).otherwise(0).alias("new_tokens"),
        *("queue_s", "restore_s", "preempt_s", "prefill_s", "ttft_s", "ttft_slo_s", "tpot_s", "tpot_slo_s"),
        *["transfer_s"] * (result.scenario.prefill_instances > 0),
        (place != place.shift().over("agent")).fill_null(False).alias("moved"),
        *("retries", "lost", "met_slo", "cause"),
    )
    kv = seen.filter(pl.col("start_s") < pl.col("end_s")).join(turns.select("turn", "agent"), "turn")
    kv = kv.select("turn", "agent", "start_s", "end_s", *PLACES).sort("turn", "start_s")
    return SessionTimeline(int(session), result.scenario.policy, setting(result), turns, kv)


def _turns_of(result: RunRecord, session: int) -> pl.DataFrame:
    requests = result.requests
    if "agent" not in requests:
        raise CascadeError(
            "This result has no sessions. If its trace has a column of session ids, name that, "
            "as in --trace-columns session=NAME, and simulate it again."
        )
    try:
        is_known = operator.index(session) in set(requests["session"].unique())
    except TypeError:
        is_known = False
    if not is_known:
        raise CascadeError(
            "The session must be a number in the session column of result.requests, "
            f"from {requests['session'].min()!s} to {requests['session'].max()!s}, not {session!r:.40}."
        )
    return requests.with_columns(request=pl.int_range(pl.len())).filter(pl.col("session") == int(session))
