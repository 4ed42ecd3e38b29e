"""The runs behind a figure, and their means over seeds."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import polars as pl

from cascade.figures.operating_point import clusters
from cascade.figures.setup import Setup, draw_of
from cascade.runs.batch import run_or_raise
from cascade.runs.intervals import t_quantile
from cascade.runs.jobs import Outcome
from cascade.runs.sweep import flat_summary, with_targets_of
from cascade.scenario import Scenario

CLUSTER = ("model", "trace")
SERIES = (*CLUSTER, "policy")
GOODPUT_SHARE = pl.col("goodput_tokens_per_s") / pl.col("offered_tokens_per_s")

_IS_RESAMPLED = (pl.col("seed") < 0).any()

Labels = dict[str, Any]
Variants = Callable[[Scenario], Iterable[tuple[Labels, Scenario]]]


class Run(NamedTuple):
    labels: Labels  # model, trace, policy, seed, and whatever else the figure varies
    outcome: Outcome


def scenarios(setup: Setup, variants: Variants = lambda scenario: [({}, scenario)]) -> list[tuple[Labels, Scenario]]:
    """Each variant of each cluster, under every policy and seed. All keep the SLO targets of their cluster."""
    planned: list[tuple[Labels, Scenario]] = []
    for (model, trace), cluster in clusters(setup).items():
        place = {"model": setup.model_label(model), "trace": setup.trace_label(trace)}
        choices: list[Labels] = [
            {"policy": policy, "seed": seed} for policy in setup.policies for seed in setup.seeds_for(trace)
        ]
        points = list(itertools.product(variants(cluster), choices))
        labels = [place | own | choice for (own, _), choice in points]
        varied = (variant.replace(**choice | draw_of(choice["seed"])) for (_, variant), choice in points)
        planned += zip(labels, with_targets_of(cluster, varied), strict=True)
    return planned


def runs(setup: Setup, *variants: Variants) -> list[Run]:
    labels, planned = zip(*scenarios(setup, *variants), strict=True)
    return list(map(Run, labels, run_or_raise(planned, setup.scheduler)))


def summaries(finished: Sequence[Run]) -> pl.DataFrame:
    rows = [{**flat_summary(run.outcome["summary"]), **run.labels} for run in finished]
    return pl.DataFrame(rows, infer_schema_length=None)


def with_goodput_ratio(table: pl.DataFrame, is_reference: pl.Expr) -> pl.DataFrame:
    """Against the reference run of the same cluster and seed. Null where that had no goodput."""
    goodput = pl.col("goodput_tokens_per_s")
    reference = goodput.filter(is_reference).first().over(*CLUSTER, "seed")
    return table.with_columns(goodput_ratio=pl.when(reference > 0).then(goodput / reference))


def over_seeds(table: pl.DataFrame, by: Sequence[str], *columns: str, logarithmic: bool = False) -> pl.DataFrame:
    """Each column's mean and, as `_low` and `_high`, its 95% interval by Student's t. One seed gives no interval.

    Resamples leave a recorded trace's own value in place of the mean, and the interval is that of one trace.
    For quantities that span decades, `logarithmic` takes both on the logarithms.
    """
    quantiles = {count: t_quantile(count - 1) for count in range(2, table["seed"].n_unique() + 1)}
    figures = {}
    for name in columns:
        values = pl.col(name).cast(pl.Float64).log() if logarithmic else pl.col(name).cast(pl.Float64)
        quantile = values.count().replace_strict(quantiles, default=None, return_dtype=pl.Float64)
        mean = pl.when(_IS_RESAMPLED).then(values.filter(pl.col("seed") >= 0).first()).otherwise(values.mean())
        margin = quantile * values.std() / pl.when(_IS_RESAMPLED).then(1).otherwise(values.count().sqrt())
        is_fraction = name.endswith(("_rate", "_share", "jain_index", "_by_class", "correlation"))
        least = None if name.endswith(("budget_s", "correlation")) else 0
        for suffix, figure in (("", mean), ("_low", mean - margin), ("_high", mean + margin)):
            figures[name + suffix] = figure.exp() if logarithmic else figure.clip(least, 1 if is_fraction else None)
    return table.group_by(by, maintain_order=True).agg(**figures)
