"""From what happened to each request to the per-request table and the summary."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cascade.backends.experiment import Experiment, check_warmup
from cascade.estimator import fill_alone_s
from cascade.result import CAUSES, LENGTH_BINS, LENGTH_PERCENTILES
from cascade.traces.trace import Trace

_MOST_TENANTS = 100  # in a summary; the table of requests has them all
_OVERHEADS = {"queue": "queue_s", "restore": "restore_s", "preemption": "preempt_s"}
_HIT_COLUMNS = ("hbm_tokens", "dram_tokens", "nvme_tokens")


class Outcomes(NamedTuple):
    """What a backend reports: times, counts and flags for each request, in arrival order."""

    requests: pl.DataFrame
    engine_cpu_s: float


def jain_index(attainments: Iterable[float]) -> float:
    """Eq. 1. Groups that all fail completely are still treated alike, which gives 1."""
    shares = np.fromiter(attainments, float)
    return float(shares.sum() ** 2 / (len(shares) * (shares @ shares))) if shares.any() else 1.0


def request_table(experiment: Experiment, outcomes: pl.DataFrame) -> pl.DataFrame:
    trace, column = experiment.trace, pl.col
    check_warmup(experiment.scenario, outcomes["arrival_s"][-1])
    is_measured = outcomes["arrival_s"].to_numpy() >= experiment.scenario.warmup_s
    bin_edges = np.percentile(trace.input_tokens[is_measured], LENGTH_PERCENTILES)
    alone_s = np.empty(len(trace))
    reused_tokens = outcomes.select(pl.sum_horizontal(_HIT_COLUMNS).cast(pl.Int64)).to_series().to_numpy()
    fill_alone_s(experiment.new_policy_state(), trace.input_tokens.copy(), reused_tokens.copy(), alone_s)

    def if_served(expression: pl.Expr) -> pl.Expr:
        return pl.when(column("generated_tokens") > 0).then(expression)

    def if_decoded(expression: pl.Expr) -> pl.Expr:
        return pl.when(column("generated_tokens") > 1).then(expression)

    # Rejected by the policy's choice: the prompt would have fitted.
    is_shed = (
        column("rejected")
        & (column("generated_tokens") == 0)
        & pl.Series(trace.input_tokens < experiment.longest_tokens)
    )
    decode_s = column("last_token_s") - column("first_token_s")
    table = outcomes.cast({pl.Int32: pl.Int64}).select(
        "arrival_s",
        pl.Series("class", trace.class_names, pl.String).gather(trace.class_index),
        *_tenant_column(trace),
        pl.Series("input_tokens", trace.input_tokens),
        pl.Series("output_tokens", trace.output_tokens),
        pl.Series("length_bin", LENGTH_BINS).gather(np.searchsorted(bin_edges, trace.input_tokens)),
        pl.Series("ttft_slo_s", experiment.ttft_target_s),
        pl.Series("tpot_slo_s", experiment.tpot_target_s),
        if_served(column("instance", "budget_s")),
        if_served(column("first_token_s") - column("arrival_s")).alias("ttft_s"),
        if_decoded(decode_s / (column("generated_tokens") - 1)).alias("tpot_s"),
        if_decoded(column("max_token_gap_s")),
        if_served(column(*_OVERHEADS.values(), "prefill_s")),
        column("last_token_s").alias("end_s"),
        *_HIT_COLUMNS,
        if_served(column("planned_reuse_tokens", "arrival_decodes", "arrival_context_tokens")),
        "generated_tokens",
        column("preemptions") - column("decode_preemptions"),
        "decode_preemptions",
        "was_in_tier2",
        is_shed.alias("shed"),
        pl.Series("warmup", ~is_measured),
        "rejected",
        pl.Series("alone_s", alone_s),
    )
    table = table.with_columns(cause=violation_cause())
    return table.select(pl.exclude("rejected", "alone_s", "cause"), met_slo=column("cause").is_null(), cause="cause")


def _tenant_column(trace: Trace) -> list[pl.Series]:
    if trace.tenant_index is None:
        return []
    return [pl.Series("tenant", trace.tenant_names, pl.String).gather(trace.tenant_index)]


def violation_cause() -> pl.Expr:
    """Null for a request that met both targets. One that missed both gets the cause of its late first token."""
    ttft_s, target_s = pl.col("ttft_s"), pl.col("ttft_slo_s")
    largest_s = pl.max_horizontal(_OVERHEADS.values())
    largest = pl.coalesce(pl.when(pl.col(part) == largest_s).then(pl.lit(name)) for name, part in _OVERHEADS.items())
    return (
        pl.when("rejected")
        .then(pl.lit("rejected"))
        .when(ttft_s <= target_s)
        .then(pl.when(pl.col("tpot_s") > pl.col("tpot_slo_s")).then(pl.lit("tpot")))
        .when(pl.col("alone_s") > target_s)
        .then(pl.lit("infeasible"))
        .when(ttft_s - largest_s <= target_s)
        .then(largest)
        .otherwise(pl.lit("compound"))
    )


def summarize(experiment: Experiment, table: pl.DataFrame, engine_cpu_s: float) -> dict[str, Any]:
    measured = table.filter(~pl.col("warmup"))
    window_s = _window_s(experiment, table, measured)
    by_length, by_class = _violation_rates(measured, "length_bin"), _violation_rates(measured, "class")
    causes = dict(measured["cause"].value_counts().iter_rows())
    output, ttft, tpot = pl.col("output_tokens"), pl.col("ttft_s"), pl.col("tpot_s")
    hit_rates = {name.replace("tokens", "hit_rate"): pl.sum(name) / pl.sum("input_tokens") for name in _HIT_COLUMNS}
    tier2_wait = (pl.col("queue_s") + pl.col("preempt_s")).filter("was_in_tier2")
    figures = measured.select(
        goodput_tokens_per_s=output.filter("met_slo").sum() / window_s,
        offered_tokens_per_s=output.sum() / window_s,
        violation_rate=(~pl.col("met_slo")).mean(),
        ttft_violation_rate=(ttft > pl.col("ttft_slo_s")).sum() / pl.len(),
        tpot_violation_rate=(tpot > pl.col("tpot_slo_s")).sum() / pl.len(),
        **{f"ttft_p{rank}_s": ttft.quantile(rank / 100, "linear") for rank in (50, 90, 95, 99)},
        tpot_p99_s=tpot.quantile(0.99, "linear"),
        prefix_hit_rate=pl.sum_horizontal(_HIT_COLUMNS).sum() / pl.sum("input_tokens"),
        **hit_rates,
        tier2_fraction=pl.mean("was_in_tier2"),
        **{f"tier2_wait_p{rank}_s": tier2_wait.quantile(rank / 100, "linear") for rank in (50, 99)},
        preemptions=pl.sum("preemptions"),
        decode_preemptions=pl.sum("decode_preemptions"),
    )
    return {
        "policy": experiment.scenario.policy,
        "trace": experiment.trace.name,
        "stand_in": experiment.trace.stand_in,
        "requests": len(measured),
        "completed": len(measured) - causes.get("rejected", 0),
        "rejected": causes.get("rejected", 0),
        "shed": int(measured["shed"].sum()),
        "skipped": experiment.trace.skipped,
        "window_s": window_s,
        **figures.row(0, named=True),
        "ttft_mean_s": _mean(measured["ttft_s"]),
        "tpot_mean_s": _mean(measured["tpot_s"]),
        "violation_rate_by_length": [by_length.get(name) for name in LENGTH_BINS],
        "violation_rate_by_class": by_class,
        "violations_by_cause": {cause: causes.get(cause, 0) for cause in CAUSES},
        "jain_index": jain_index(1 - rate for rate in by_length.values()),
        "jain_index_by_class": jain_index(1 - rate for rate in by_class.values()),
        **(_by_tenant(measured) if "tenant" in measured else {}),
        "engine_cpu_s": engine_cpu_s,
    }


def _by_tenant(measured: pl.DataFrame) -> dict[str, Any]:
    rates = _violation_rates(measured, "tenant")
    busiest = measured.group_by("tenant").len().sort("len", "tenant", descending=[True, False])["tenant"]
    return {
        "violation_rate_by_tenant": {name: rates[name] for name in busiest.head(_MOST_TENANTS)},
        "jain_index_by_tenant": jain_index(1 - rate for rate in rates.values()),
    }


def _window_s(experiment: Experiment, table: pl.DataFrame, measured: pl.DataFrame) -> float:
    """The arrival window; or the whole run, for closed-loop clients and for requests that all arrive at once."""
    start_s, is_closed_loop = experiment.scenario.warmup_s, experiment.scenario.concurrency is not None
    arrivals_s: float = measured["arrival_s"][-1] - start_s
    if arrivals_s > 0 and not is_closed_loop:
        return arrivals_s
    if is_closed_loop and start_s and (own_tokens := int(measured["generated_tokens"].sum())):
        # Every client is part-way through a request when the warm-up ends. Those requests are left out of the
        # metrics, so their share of the time is too. Throughput is then the rate at which tokens really came.
        run_s = float(table["end_s"].to_numpy().max()) - start_s
        return run_s * own_tokens / (own_tokens + _tokens_after(start_s, table.filter("warmup")))
    # If everything was rejected on arrival, no time passed; any window then gives no goodput.
    return float(measured["end_s"].to_numpy().max()) - start_s or 1.0


def _tokens_after(time_s: float, requests: pl.DataFrame) -> float:
    """How many of their tokens came after that time, taking each request's tokens as evenly spaced."""
    gaps_left = ((pl.col("end_s") - time_s) / pl.col("tpot_s")).ceil()
    tokens = pl.min_horizontal(gaps_left, "generated_tokens")
    return float(requests.filter(pl.col("end_s") > time_s).select(tokens.sum()).item())


def _violation_rates(measured: pl.DataFrame, group: str) -> dict[str, float]:
    return dict(measured.group_by(group).agg((~pl.col("met_slo")).mean()).sort(group).iter_rows())


def _mean(column: pl.Series) -> float | None:
    """By NumPy, whose order of summing does not depend on the number of threads."""
    values = column.drop_nulls().to_numpy()
    return float(values.mean()) if len(values) else None
