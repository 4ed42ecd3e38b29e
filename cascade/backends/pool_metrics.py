"""What a summary says of two pools: how hard each worked, and which of them held requests up."""

from typing import Any

import polars as pl

from cascade.backends.cluster.bookkeeping import Outcomes
from cascade.backends.experiment import Experiment
from cascade.backends.metrics import mean_of

_NOTABLE_SHARE = 0.01  # of requests that miss
_SATURATED = 0.8


def summarize_pools(experiment: Experiment, table: pl.DataFrame, outcomes: Outcomes) -> dict[str, Any]:
    """How hard each of two pools, and the links between them, worked from the warm-up to the last first token."""
    scenario = experiment.scenario
    if not scenario.prefill_instances:
        return {}
    first_s, start_s = pl.col("arrival_s") + pl.col("ttft_s"), scenario.warmup_s
    measured = table.filter(~pl.col("warmup"), pl.col("ttft_s").is_not_null())
    end_s = table.select(first_s.fill_null(pl.col("end_s")).max()).item()
    span_s, ranks = end_s - start_s or 1.0, scenario.instances * scenario.attention_dp
    decoding_s = table.select(pl.col("end_s").clip(start_s, end_s) - first_s.clip(start_s, end_s)).to_series()
    prefill_share, link_share = (
        min(1.0, busy_s / span_s) for busy_s in (outcomes.prefill_busy_s, outcomes.link_busy_s)
    )
    return {
        "prefill_gpus": scenario.prefill_pool.gpus,
        "prefill_utilization": prefill_share,
        "transfer_utilization": link_share,
        "decode_batch_mean": float(decoding_s.drop_nulls().to_numpy().sum() / span_s / ranks),
        "decode_wait_mean_s": mean_of(measured["decode_wait_s"]),
        "transfer_p99_s": measured["transfer_s"].quantile(0.99, "linear"),
        "local_prefill_fraction": (measured["transferred_tokens"] == 0).mean(),
        "bottleneck": _bottleneck(table.filter(~pl.col("warmup")), prefill_share, link_share),
    }


def _bottleneck(measured: pl.DataFrame, prefill_share: float, link_share: float) -> str | None:
    """A hand-off that stalls also backs the prefill pool up. So it gets the blame wherever it alone makes a miss."""
    column = pl.col
    curable = measured.filter(
        ~column("cause").is_in(["infeasible", "unsent"]), (column("cause") != "rejected") | column("shed")
    )
    served = measured.drop_nulls("ttft_s")
    unsent = len(measured.filter(cause="unsent"))
    in_their_wake = unsent * len(curable.filter("lost")) / max(1, len(measured.filter("lost")) - unsent)
    if len(curable) + in_their_wake < _NOTABLE_SHARE * len(measured):
        return None
    if (curable["cause"] == "tpot").sum() > len(curable) / 2:
        return "decode steps"
    if served.is_empty():
        shares = {"transfer links": link_share, "prefill pool": prefill_share}
        return next((part for part, share in shares.items() if share > _SATURATED), None)
    # Clients that gave up left no times, so the slowest of the others stand for them.
    lateness = column("ttft_s") / column("ttft_slo_s")
    late = served.filter(lateness >= lateness.quantile(0.9).clip(upper_bound=1))
    waited_s, spare_s = column("queue_s") + column("preempt_s"), (column("ttft_slo_s") - column("prefill_s")).clip(0)
    stalled_share, wait_s, pull_s, queue_s, restore_s = late.select(
        (column("transfer_s") > pl.min_horizontal(waited_s + column("restore_s"), spare_s)).mean(),
        column("decode_wait_s").sum(),
        pull_s=(column("transfer_s") - column("decode_wait_s")).sum(),
        queue_s=waited_s.sum(),
        restore_s=column("restore_s").sum(),
    ).row(0)
    if stalled_share >= 0.5:
        return "transfer links" if link_share > _SATURATED or pull_s > wait_s else "decode pool"
    return "restores" if restore_s > queue_s else "prefill pool"
