"""From what happened to each request to the per-request table and the summary."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from cascade.backends.delivery import Delivery
from cascade.backends.experiment import Experiment, check_warmup
from cascade.estimator import fill_alone_s
from cascade.result import CAUSES, LENGTH_BINS, LENGTH_PERCENTILES, TTFT_PARTS
from cascade.scenario import Scenario
from cascade.scheduler.budget import LOST_AFTER_S, LOST_AFTER_TARGETS
from cascade.traces.playing import number_turns
from cascade.traces.trace import Trace

_MOST_TENANTS = 100  # in a summary; the table of requests has them all
_GROWTH = 1.2  # from one quarter of a run to the next; a queue that grows from the start has 1.67, and then 1.4
_OVERHANG = 0.25  # of the window of arrivals: how far replies may run past it, as they do in any run that starts empty
_STRETCHES = 100  # of the window, over one of which the peak is taken
_NOTABLE_QUEUE, _NOTABLE_WAIT = 5, 0.25
_OVERHEADS = {"queue": "queue_s", "restore": "restore_s", "preemption": "preempt_s", "transfer": "transfer_s"}
_ENDINGS = ("rejected", "timed_out", "is_unsent")  # the ways not to be served
_HIT_COLUMNS = ("hbm_tokens", "dram_tokens", "nvme_tokens")


def jain_index(attainments: Iterable[float]) -> float:
    """Eq. 1. Groups that all fail completely are still treated alike, which gives 1."""
    shares = np.fromiter(attainments, float)
    return float(shares.sum() ** 2 / (len(shares) * (shares @ shares))) if shares.any() else 1.0


def request_table(experiment: Experiment, outcomes: pl.DataFrame) -> pl.DataFrame:
    """From a row for each request of the trace to one for each that came due, in order of arrival."""
    trace, scenario, column = experiment.trace, experiment.scenario, pl.col
    arrival_s = outcomes["arrival_s"].to_numpy()
    is_due, is_measured = arrival_s <= (scenario.run_s or np.inf), arrival_s >= scenario.warmup_s
    check_warmup(scenario, arrival_s[is_due].max())
    bin_edges = np.percentile(trace.input_tokens[is_due & is_measured], LENGTH_PERCENTILES)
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
        & pl.Series(trace.input_tokens <= experiment.longest_prompt_tokens)
    )
    decode_s = column("last_token_s") - column("first_token_s")
    outcomes = outcomes if "transfer_s" in outcomes else outcomes.with_columns(transfer_s=pl.lit(0.0))
    table = outcomes.cast({pl.Int32: pl.Int64}).select(
        "arrival_s",
        pl.Series("class", trace.class_names, pl.String).gather(trace.class_index),
        *_tenant_column(trace),
        *_session_columns(experiment),
        pl.Series("input_tokens", trace.input_tokens),
        pl.Series("output_tokens", trace.output_tokens),
        pl.Series("length_bin", LENGTH_BINS).gather(np.searchsorted(bin_edges, trace.input_tokens)),
        pl.Series("ttft_slo_s", experiment.ttft_target_s),
        pl.Series("tpot_slo_s", experiment.tpot_target_s),
        *_place_columns(if_served(column("instance")), scenario.attention_dp, ""),
        if_served(column("budget_s")),
        if_served(column("first_token_s") - column("arrival_s")).alias("ttft_s"),
        if_decoded(decode_s / (column("generated_tokens") - 1)).alias("tpot_s"),
        if_decoded(column("max_token_gap_s")),
        if_served(column(*_OVERHEADS.values(), "prefill_s")),
        *(if_served(each) for each in _handoff_columns(scenario) if "sender" in outcomes),
        column("last_token_s").alias("end_s"),
        *_HIT_COLUMNS,
        if_served(column("planned_reuse_tokens", "arrival_decodes", "arrival_context_tokens")),
        "generated_tokens",
        column("preemptions") - column("decode_preemptions"),
        "decode_preemptions",
        "was_in_tier2",
        "retries",
        "wasted_tokens",
        is_shed.alias("shed"),
        pl.Series("warmup", ~is_measured),
        *_ENDINGS,
        pl.Series("alone_s", alone_s),
    )
    is_too_late = column("ttft_s") > pl.max_horizontal(LOST_AFTER_S, LOST_AFTER_TARGETS * column("ttft_slo_s"))
    table = table.select(
        pl.exclude(*_ENDINGS, "alone_s"),
        lost=pl.any_horizontal(_ENDINGS) | is_too_late.fill_null(False),
        met_slo=violation_cause().is_null(),
        cause=violation_cause(),
    )
    return table.filter(is_due).sort("arrival_s", maintain_order=True) if experiment.sessions else table


def _place_columns(rank: pl.Expr, ranks: int, prefix: str) -> list[pl.Expr]:
    columns = [(rank // ranks).alias(f"{prefix}instance"), (rank % ranks).alias(f"{prefix}rank")]
    return columns if ranks > 1 else columns[:1]


def _handoff_columns(scenario: Scenario) -> list[pl.Expr]:
    """A request that its decode instance prefilled has no prefill instance."""
    if not scenario.prefill_instances:
        return []
    sender = pl.when(pl.col("transferred_tokens") > 0).then("sender")
    place = _place_columns(sender, scenario.prefill_pool.attention_dp, "prefill_")
    return [pl.col("decode_wait_s"), pl.col("transferred_tokens"), *place]


def _session_columns(experiment: Experiment) -> list[pl.Series | pl.Expr]:
    trace = experiment.trace
    if trace.conversation is None and not experiment.sessions:
        return [pl.lit(None, pl.Int64).alias(name) for name in ("session", "turn")]
    session, turn = number_turns(trace)
    agent = np.zeros(len(trace), np.int64) if trace.agent is None else trace.agent
    rows = {"trace_row": np.arange(len(trace))} if experiment.sessions else {}
    return [pl.Series(*each) for each in {"session": session, "turn": turn, "agent": agent, **rows}.items()]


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
        .when("timed_out")
        .then(pl.lit("timeout"))
        .when("is_unsent")
        .then(pl.lit("unsent"))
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
    arrival_window_s = _window_s(experiment, table, measured)
    delivery, window_s = Delivery(table), arrival_window_s
    if _is_short(measured, arrival_window_s):
        window_s = max(window_s, delivery.needed_s(experiment.scenario.warmup_s) - _OVERHANG * window_s)
    by_length, by_class = _violation_rates(measured, "length_bin"), _violation_rates(measured, "class")
    causes, in_bins = (dict(measured[name].value_counts().iter_rows()) for name in ("cause", "length_bin"))
    in_classes = dict(measured["class"].value_counts().sort("class").iter_rows())
    output, ttft, tpot = pl.col("output_tokens"), pl.col("ttft_s"), pl.col("tpot_s")
    sent_tokens = pl.col("input_tokens").filter(pl.col("cause").ne_missing("unsent")).sum().clip(1)
    hit_rates = {name.replace("tokens", "hit_rate"): pl.sum(name) / sent_tokens for name in _HIT_COLUMNS}
    tier2_wait = (pl.col("queue_s") + pl.col("preempt_s")).filter("was_in_tier2")
    figures = measured.select(
        goodput_tokens_per_s=output.filter("met_slo").sum() / window_s,
        offered_tokens_per_s=output.sum() / window_s,
        violation_rate=(~pl.col("met_slo")).mean(),
        ttft_violation_rate=(ttft > pl.col("ttft_slo_s")).sum() / pl.len(),
        tpot_violation_rate=(tpot > pl.col("tpot_slo_s")).sum() / pl.len(),
        **{f"ttft_p{rank}_s": ttft.quantile(rank / 100, "linear") for rank in (50, 90, 95, 99)},
        **{f"tpot_p{rank}_s": tpot.quantile(rank / 100, "linear") for rank in (90, 99)},
        lost_rate=pl.mean("lost"),
        retries=pl.sum("retries"),
        wasted_tokens=pl.sum("wasted_tokens"),
        prefix_hit_rate=pl.sum_horizontal(_HIT_COLUMNS).sum() / sent_tokens,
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
        "completed": len(measured) - sum(causes.get(cause, 0) for cause in ("rejected", "timeout", "unsent")),
        "rejected": causes.get("rejected", 0),
        "timed_out": causes.get("timeout", 0),
        "shed": int(measured["shed"].sum()),
        "skipped": experiment.trace.skipped,
        "window_s": window_s,
        "arrival_window_s": arrival_window_s,
        "peak_tokens_per_s": delivery.best_tokens_per_s(window_s / _STRETCHES),
        "gpus": experiment.scenario.gpus,
        **figures.row(0, named=True),
        "ttft_mean_s": mean_of(measured["ttft_s"]),
        "tpot_mean_s": mean_of(measured["tpot_s"]),
        **{f"{part}_mean_s": mean_of(measured[f"{part}_s"]) for part in TTFT_PARTS if f"{part}_s" in measured},
        "violation_rate_by_length": [by_length.get(name) for name in LENGTH_BINS],
        "violation_rate_by_class": by_class,
        "requests_by_length": [in_bins.get(name, 0) for name in LENGTH_BINS],
        "requests_by_class": in_classes,
        "violations_by_cause": {cause: causes.get(cause, 0) for cause in CAUSES},
        "queue_growth_per_s": _queue_growth_per_s(experiment, measured),
        "jain_index": jain_index(1 - rate for rate in by_length.values()),
        "jain_index_by_class": jain_index(1 - rate for rate in by_class.values()),
        **(_by_tenant(measured) if "tenant" in measured else {}),
        **(_by_session(table) if "agent" in measured else {}),
        "engine_cpu_s": engine_cpu_s,
    }


def _is_short(measured: pl.DataFrame, arrival_window_s: float) -> bool:
    """Whether good tokens could come long after it. Only the workload decides, so all policies are measured alike."""
    tokens = measured["output_tokens"].to_numpy()
    allowed_s = measured["ttft_slo_s"].to_numpy() + tokens * measured["tpot_slo_s"].to_numpy() / 2
    return bool(_OVERHANG * arrival_window_s < np.average(allowed_s, weights=tokens))


def _queue_growth_per_s(experiment: Experiment, measured: pl.DataFrame) -> float:
    """How fast the requests without a first token multiply as arrivals end; or 0, unless that is steady and large."""
    arrival_s, start_s = measured["arrival_s"].to_numpy(), experiment.scenario.warmup_s
    quarter_s = (arrival_s[-1] - start_s) / 4
    if quarter_s <= 0 or experiment.scenario.concurrency:  # closed-loop clients bound their own queue
        return 0.0
    served_s = arrival_s + measured["ttft_s"].fill_null(0).to_numpy()
    waited_s = [
        (np.minimum(served_s, end_s) - arrival_s).clip(0).sum() for end_s in start_s + quarter_s * np.arange(1, 5)
    ]
    second, third, last = np.diff(waited_s) / quarter_s
    # By Little's law, the length at which a request's wait alone takes this much of its target.
    notable = max(
        _NOTABLE_QUEUE, _NOTABLE_WAIT * measured["ttft_slo_s"].to_numpy().mean() * len(measured) / 4 / quarter_s
    )
    is_growing = _GROWTH * second < third and _GROWTH * third < last and last - second > notable
    return float(last - third) / quarter_s if is_growing else 0.0


def _by_session(table: pl.DataFrame) -> dict[str, Any]:
    """Of those with a turn after the warm-up. A lost session has no length, since it would shorten the mean."""
    is_measured = ~pl.col("warmup")
    sessions = (
        table.group_by("session", maintain_order=True)
        .agg(
            is_measured=is_measured.any(),
            missed=(is_measured & ~pl.col("met_slo")).any(),
            seconds=pl.when(~pl.col("lost").any()).then(pl.max("end_s") - pl.min("arrival_s")),
        )
        .filter("is_measured")
    )
    return {
        "sessions": len(sessions),
        "session_violation_rate": sessions["missed"].mean(),
        "session_mean_s": mean_of(sessions["seconds"]),
    }


def _by_tenant(measured: pl.DataFrame) -> dict[str, Any]:
    rates = _violation_rates(measured, "tenant")
    busiest = measured.group_by("tenant").len().sort("len", "tenant", descending=[True, False])["tenant"]
    return {
        "violation_rate_by_tenant": {name: rates[name] for name in busiest.head(_MOST_TENANTS)},
        "jain_index_by_tenant": jain_index(1 - rate for rate in rates.values()),
    }


def _window_s(experiment: Experiment, table: pl.DataFrame, measured: pl.DataFrame) -> float:
    """`run_s`, or the arrival window; or the whole run, where replies set the pace or all requests arrive at once."""
    if experiment.scenario.run_s:
        return experiment.scenario.run_s - experiment.scenario.warmup_s
    if experiment.sessions:
        end_s = table.filter(pl.col("cause").ne_missing("unsent"))["end_s"].to_numpy().max()
        return max(0.0, float(end_s) - experiment.scenario.warmup_s) or 1.0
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


def mean_of(column: pl.Series) -> float | None:
    """By NumPy, whose order of summing does not depend on the number of threads."""
    values = column.drop_nulls().to_numpy()
    return float(values.mean()) if len(values) else None
