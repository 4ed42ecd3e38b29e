"""From request logs to the estimator's error, and to a simulation of the same traffic with the hook off and on."""

import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from cascade import storage
from cascade.catalog import LEAST_LIVE_CHUNK, SIZE_THEIR_STEPS
from cascade.charts.tables import Page, Row, as_html, as_text
from cascade.errors import CascadeError
from cascade.live.config import LONGEST_TARGET_S, Config, load_config
from cascade.live.request_log import load_requests
from cascade.runs.simulation import simulate
from cascade.scenario import Scenario
from cascade.scheduler.budget import LOST_AFTER_S, LOST_AFTER_TARGETS

STOCK = "fcfs"
# Beyond this gap between the measured and the simulated share of late first tokens, the what-if is not to be trusted.
TOLERATED_GAP = 0.05
_DOUBT = (
    "That is far apart, so do not rely on the size of the simulated gain; a canary will show it. Common causes are a "
    "short log, a cache that was warm before it began, and a load so near the limit that a little speed matters."
)
_FEWEST_REQUESTS = 50
_WRONG_PROFILE = 2  # a ratio of step times
_TRACE_COLUMNS = ("input_tokens", "output_tokens", "class", "session", "hash_ids", "block_size")
_SIZES = ("chunk_size", "max_batch_size", "block_size", "max_model_len", "async_scheduling", "prefix_caching")
_LAYOUT = ("tensor_parallel", "attention_dp", "expert_parallel")


@dataclass(frozen=True, repr=False)
class Report:
    """What request logs show. `rows` has one for each mode and class, and one for each mode's classes together."""

    rows: list[dict[str, Any]]
    policy: str
    load: float
    span_s: float
    step_time_ratio: float | None
    notes: list[str]

    def __repr__(self) -> str:
        return as_text(self.page)

    def _repr_html_(self) -> str:
        return as_html(self.page)

    @property
    def page(self) -> Page:
        """The report as a table."""

        def line(label: str, key: str, form: str) -> Row:
            return Row(label, ["–" if row[key] is None else form.format(row[key]) for row in rows])

        def service(title: str, source: str) -> list[Row]:
            return [
                Row(title, [""] * len(rows)),
                line("  late or lost", f"{source}_late_rate", "{:.1%}"),
                line("  lost", f"{source}_lost_rate", "{:.1%}"),
                line("  TTFT p50, s", f"{source}_ttft_p50_s", "{:.3g}"),
                line("  TTFT p99, s", f"{source}_ttft_p99_s", "{:.3g}"),
            ]

        wholes = [row for row in self.rows if row["class"] is None]
        rows = wholes if len({row["class"] for row in self.rows}) <= 2 else self.rows
        errors = [
            Row("Prefill ÷ estimate", [""] * len(rows)),
            line("  p50", "estimate_ratio_p50", "{:.2f}"),
            line("  p90", "estimate_ratio_p90", "{:.2f}"),
            line("  above 1", "underestimated_rate", "{:.1%}"),
        ]
        at_load = "" if self.load == 1 else f" at {self.load:g}× the logged load"
        verdicts = [
            f"Simulated{at_load}, the traffic of mode {row['mode']} is {row['stock_late_rate']:.1%} late or lost "
            f"under stock vLLM, and {row['policy_late_rate']:.1%} under {self.policy}."
            + f" But {row['measured_late_rate']:.1%} was measured, so do not rely on this."
            * _is_far_off(row)
            for row in wholes
            if row["stock_late_rate"] is not None
        ]
        return Page(
            [
                f"{self.span_s:,.0f} s of requests, each against the TTFT target that it had. TPOT is not judged.",
                *verdicts,
            ],
            [f"{row['mode']}: {row['class'] or 'all'}" for row in rows],
            [
                [line("Requests", "requests", "{:,}")],
                service("Measured", "measured"),
                errors,
                service("Simulated stock", "stock"),
                service(f"Simulated {self.policy}", "policy"),
            ],
            self.notes,
        )


def report(
    logs: storage.PathLike | Sequence[storage.PathLike],
    config: storage.PathLike,
    *,
    policy: str | None = None,
    load: float = 1.0,
    dram_gb: float | None = None,
    nvme_gb: float | None = None,
) -> Report:
    """Compare the hook's request logs, one for each server, with its estimates and with simulations.

    The logged traffic is simulated under stock vLLM and under `policy`, which defaults to that of `config`, the
    servers' `cascade.yaml`. `load` scales the arrival rate. `dram_gb` and `nvme_gb` size a connector's KV tiers.
    """
    if not 0 < load < math.inf:
        raise CascadeError(f"The load must be a positive number, not {load}.")
    settings, requests = load_config(config), _read(logs)
    policy = policy or settings.policy
    tiers = {name: gb for name, gb in (("dram_gb", dram_gb), ("nvme_gb", nvme_gb)) if gb is not None}
    played = []
    for _, rows in requests.group_by("log", "instance", "server", maintain_order=True):
        ttft_s = functools.cache(functools.partial(_simulated_ttft_s, rows, settings, tiers))
        as_run = rows.select(pl.when(pl.col("mode") == "on").then("policy").otherwise(pl.lit(STOCK))).to_series()
        check = pl.coalesce(pl.when(as_run == name).then(ttft_s(name, 1)) for name in as_run.unique())
        played.append(rows.with_columns(stock=ttft_s(STOCK, load), with_policy=ttft_s(policy, load), check=check))
    table = pl.concat(played)
    rows_of_modes = [
        {"mode": mode, "class": name, **_figures(part)}
        for (mode,), of_mode in table.sort("mode", descending=True).group_by("mode", maintain_order=True)
        for name, part in _whole_and_classes(of_mode)
    ]
    ratio: Any = table["step_time_ratio"].median()
    span_s = table.select(pl.col("arrival_s").max() - pl.col("arrival_s").min()).item()
    return Report(
        rows_of_modes, policy, load, span_s, ratio, list(_notes(table, rows_of_modes, settings, ratio, tiers))
    )


def _read(logs: storage.PathLike | Sequence[storage.PathLike]) -> pl.DataFrame:
    """Ranks that share experts step together, and so are one instance."""
    paths = list(logs) if isinstance(logs, list | tuple) else [logs]
    tables = [load_requests(path).with_columns(log=number) for number, path in enumerate(paths)]  # type: ignore[arg-type]
    if not sum(map(len, tables)):
        raise CascadeError("The request log is empty. A request is logged once it has ended, so send some first.")
    instance = pl.when(pl.col("server").struct["attention_dp"] > 1).then(0).otherwise("engine")
    requests = pl.concat(tables).with_columns(instance=instance).sort("arrival_s", maintain_order=True)
    for name in ("arrival_s", "ttft_slo_s", "latency_s", "class", "mode", "policy", "server"):
        if requests[name].has_nulls():
            raise CascadeError(f"The request log is damaged: a row has no {name}.")
    return requests


def _simulated_ttft_s(
    rows: pl.DataFrame, config: Config, tiers: dict[str, float], policy: str, load: float
) -> pl.Series:
    """Steps that take longer than the profile's are simulated by making everything else as much quicker."""
    ratio: Any = rows["step_time_ratio"].median() or 1.0
    tpots_s = {name: slo.tpot_s for name, slo in config.slo.items() if slo.tpot_s}
    trace = rows.select(
        *_TRACE_COLUMNS,
        arrival_s=(pl.col("arrival_s") - pl.col("arrival_s").min()) / (ratio * load),
        ttft_slo_s=pl.col("ttft_slo_s") / ratio,
        tpot_slo_s=pl.col("class").replace_strict(tpots_s, default=LONGEST_TARGET_S, return_dtype=pl.Float64) / ratio,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The trace has sessions")  # the what-if keeps the logged arrivals
        result = simulate(_scenario(config, rows["server"][0], policy, tiers).replace(trace=trace))
    return result.requests["ttft_s"].fill_nan(None) * float(ratio)


def _scenario(config: Config, server: dict[str, Any], policy: str, tiers: dict[str, float]) -> Scenario:
    fields = {name: server[name] for name in (*_SIZES, *(_LAYOUT if config.model else ()))}
    fields |= {"hbm_kv_tokens": server["hbm_kv_tokens"] * server["attention_dp"]}
    if policy in SIZE_THEIR_STEPS:
        fields["chunk_size"] = max(LEAST_LIVE_CHUNK, server["max_batch_size"])
    scenario = config.scenario(**fields, instances=1, extended_context=True, live_limits=True, remote_restores=False)
    # A shipped profile gives a whole node's memory, which nobody has said that the connector has.
    has_tiers = server["has_connector"] and not config.model
    return scenario.replace(policy=policy, **({} if has_tiers else {"dram_gb": 0, "nvme_gb": 0}) | tiers)


def _whole_and_classes(table: pl.DataFrame) -> list[tuple[str | None, pl.DataFrame]]:
    classes = [(name, part) for (name,), part in table.sort("class").group_by("class", maintain_order=True)]
    return [(None, table), *classes]


def _figures(table: pl.DataFrame) -> dict[str, Any]:
    """A client that left before its target, with no token, says nothing of the server."""
    has_left = pl.col("ttft_s").is_null() & (pl.col("ending") == "aborted")
    judged = ~(has_left & (pl.col("latency_s") <= pl.col("ttft_slo_s")))
    is_clean = pl.col("ttft_s").is_not_null() & (pl.col("preemptions") == 0) & (pl.col("estimate_s") > 0)
    errors = (pl.col("prefill_s") / pl.col("estimate_s")).filter(is_clean)
    lost_after_s = pl.max_horizontal(LOST_AFTER_S, LOST_AFTER_TARGETS * pl.col("ttft_slo_s"))
    figures = {
        "requests": pl.len(),
        "estimate_ratio_p50": errors.median(),
        "estimate_ratio_p90": errors.quantile(0.9),
        "underestimated_rate": (errors > 1).mean(),
    }
    for source, column in {"measured": "ttft_s", "stock": "stock", "policy": "with_policy", "as_run": "check"}.items():
        ttft_s = pl.col(column)
        figures[f"{source}_late_rate"] = (ttft_s > pl.col("ttft_slo_s")).fill_null(True).filter(judged).mean()
        figures[f"{source}_lost_rate"] = (ttft_s > lost_after_s).fill_null(True).filter(judged).mean()
        figures[f"{source}_ttft_p50_s"], figures[f"{source}_ttft_p99_s"] = ttft_s.median(), ttft_s.quantile(0.99)
    return table.select(**figures).row(0, named=True)


def _is_far_off(row: dict[str, Any]) -> bool:
    return bool(abs(row["measured_late_rate"] - row["as_run_late_rate"]) > TOLERATED_GAP)


def _notes(
    table: pl.DataFrame, rows: list[dict[str, Any]], config: Config, ratio: float | None, tiers: dict[str, float]
) -> Iterator[str]:
    for row in rows:
        measured, simulated = row["measured_late_rate"], row["as_run_late_rate"]
        if row["class"] is None and measured is not None:
            check = f"Mode {row['mode']} was {measured:.1%} late or lost, and {simulated:.1%} in its own simulation."
            yield f"{check} {_DOUBT}" if _is_far_off(row) else check
    if ratio is None:
        yield "There were too few prefills to check the profile's step times, so the simulations take them as they are."
    else:
        yield f"Steps with a prefill took {ratio:.2f}× as long as the profile says. The simulations allow for that."
        if not 1 / _WRONG_PROFILE <= ratio <= _WRONG_PROFILE:
            yield "That is far off. Run `cascade live calibrate`, and name its profile as hardware."
    if len(table) < _FEWEST_REQUESTS:
        yield f"With fewer than {_FEWEST_REQUESTS} requests, these shares say little."
    if cut_short := int((table["ending"] != "finished").sum()):
        yield f"{cut_short:,} requests were aborted, failed or were turned away. Each is simulated as far as it got."
    server = table["server"].struct.unnest()
    left_out = {
        "the connector's KV tiers (give --dram-gb)": server["has_connector"].any() and config.model and not tiers,
        "drafts": server["draft_tokens"].sum(),
        "the config's tier2_wait_s": config.tier2_wait_s,
        "the config's reserved_slots": config.reserved_slots,
    }
    yield "A step counts in full for each prompt in it, so prompts that share steps take longer than their estimates."
    yield "TTFT percentiles are of all the requests that got a first token, late or not."
    names = [name for name, applies in left_out.items() if applies]
    yield f"Simulations start with empty caches, and leave out {', '.join([*names, 'adapters and media encoders'])}."
