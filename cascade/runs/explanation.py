"""Why one request met or missed its SLO."""

import operator
from dataclasses import dataclass
from typing import Any

import polars as pl

from cascade.backends.native.watchers import EventLog
from cascade.charts import explanation_chart as drawing
from cascade.charts import explanation_text as wording
from cascade.errors import CascadeError
from cascade.progress import Progress
from cascade.result import Result
from cascade.runs.replays import play_again, timelines


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Times count from the request's arrival."""

    index: int
    policy: str
    setting: str  # the trace and the cluster, in words
    request: dict[str, Any]  # its row of `result.requests`
    timeline: pl.DataFrame  # state, start_s, end_s
    budget: pl.DataFrame  # time_s, budget_left_s
    served: pl.DataFrame  # the requests whose prefills ran on its instance while it waited, most tokens first
    other: "Explanation | None" = None  # the same request under another policy

    @property
    def chart(self) -> Any:
        """The timeline and the budget, as an Altair chart."""
        return drawing.template(drawing.policies_of(self)).properties(datasets=drawing.datasets(self))

    def __repr__(self) -> str:
        return wording.as_text(self)

    def _repr_html_(self) -> str:
        return wording.as_html(self) + drawing.as_picture(self.chart)


def explain(result: Result, request: int, against: str | None, report: Progress) -> Explanation:
    try:
        index = operator.index(request)
    except TypeError:
        index = -1
    if not 0 <= index < len(result.requests):
        raise CascadeError(
            f"A request is a row number of result.requests, 0 to {len(result.requests) - 1:,}, not {request!r:.40}."
        )
    other = _under(against, result, index, report, None) if against not in (None, result.scenario.policy) else None
    return _under(None, result, index, report, other)


def _under(policy: str | None, result: Result, index: int, report: Progress, other: Explanation | None) -> Explanation:
    log = EventLog(followed=index)
    result = play_again(result, log, report, policy)
    row, events = result.requests.row(index, named=True), log.table
    own = events.filter(request=index)
    timeline = timelines(own, result.requests)
    first_token_s = row["arrival_s"] + (row["ttft_s"] or 0)

    budget = own.filter(pl.col("from_s") < first_token_s).select(
        pl.col("from_s").alias("time_s") - row["arrival_s"], "budget_left_s"
    )
    if row["ttft_s"] is not None:
        budget.extend(pl.DataFrame({"time_s": row["ttft_s"], "budget_left_s": row["ttft_slo_s"] - row["ttft_s"]}))

    # A slow decode was held up by what shared its steps, and a late first token by what ran before it.
    start_s, end_s = (first_token_s, row["end_s"]) if row["cause"] == "tpot" else (row["arrival_s"], first_token_s)
    middle_s = (pl.col("from_s") + pl.col("until_s")) / 2
    served = (
        events.filter(pl.col("request") != index, pl.col("chunk_tokens") > 0, middle_s.is_between(start_s, end_s))
        .group_by("request")
        .agg(pl.sum("chunk_tokens").alias("tokens_prefilled"), pl.last("tier"))
        .sort("tokens_prefilled", "request", descending=[True, False])
    )
    about = result.requests[served["request"]].select(
        "class", "input_tokens", "ttft_slo_s", "met_slo", arrived_s=pl.col("arrival_s") - row["arrival_s"]
    )
    timeline = timeline.select("state", pl.col("start_s", "end_s") - row["arrival_s"])
    return Explanation(
        index, result.scenario.policy, wording.setting(result), row, timeline, budget, served.hstack(about), other
    )
