"""Figure 8: goodput and violations for every model and trace."""

import altair as alt
import polars as pl

from cascade.display import ratio
from cascade.figures import plotting
from cascade.figures.plotting import Chart
from cascade.figures.recipe import (
    LLAMA_405B,
    Measures,
    Numbers,
    by_policy,
    each,
    leads,
    overall,
)
from cascade.figures.runs import CLUSTER, over_seeds, runs, summaries, with_goodput_ratio
from cascade.figures.setup import Setup

TITLE = "Figure 8. Goodput and SLO violations"
HAS_OPERATING_POINT = True

_GEOMETRIC_MEAN = pl.col("goodput_ratio").log().mean().exp()


def tabulate(setup: Setup) -> Numbers:
    finished = runs(setup, lambda cluster: [({"instances": cluster.instances}, cluster)])
    table = with_goodput_ratio(summaries(finished), pl.col("policy") == setup.baseline)
    figures = ("goodput_ratio", "goodput_tokens_per_s", "violation_rate")
    return Numbers(over_seeds(table, [*CLUSTER, "instances", "policy"], *figures))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    traces, table = plotting.along("trace", None, angle=-35), numbers.table
    width = max(180, len(setup.traces) * (7 * len(setup.policies) + 10))
    goodput = plotting.bars(traces, "goodput_ratio", plotting.times(f"Goodput ÷ {setup.baseline}"), setup.policies)
    violations = plotting.bars(traces, "violation_rate", plotting.percent("SLO violations"), setup.policies)
    return alt.hconcat(
        plotting.panels(goodput + plotting.level(1), table, None, width, 150, down=["model"]).resolve_scale(
            y="independent"
        ),
        plotting.panels(violations, table, None, width, 150, down=["model"]),
    )


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    means = table.group_by("policy", maintain_order=True).agg(_GEOMETRIC_MEAN, pl.mean("violation_rate"))
    is_best = pl.col("goodput_tokens_per_s") == pl.max("goodput_tokens_per_s").over(CLUSTER)
    wins = table.with_columns(is_best=is_best).filter(policy=setup.subject)["is_best"]
    return (
        f"As a geometric mean against {setup.baseline}, goodput is {by_policy(means, 'goodput_ratio', ratio)}. "
        f"Mean violations are {by_policy(means, 'violation_rate')}. "
        f"No policy has more goodput than {setup.subject} on {wins.sum()} of the {len(wins)} clusters."
    )


def measure(table: pl.DataFrame, subject: str) -> Measures:
    violations = pl.col("violation_rate")
    fewer = 1 - violations.filter(policy=subject).mean() / violations.filter(policy="fcfs").mean()
    is_light = pl.col("trace").is_in(["tool-agent-heavy", "reasoning-heavy"])
    return {
        "goodput-gain": overall(table, _GEOMETRIC_MEAN, policy=subject),
        "fewer-violations": overall(table, fewer),
        "best-goodput-everywhere": leads(table, subject, pl.col("goodput_tokens_per_s"), *CLUSTER),
        "gain-on-mixed": each(table, "goodput_ratio", policy=subject, model=LLAMA_405B, trace="mixed"),
        "gain-on-light-traces": each(table, "goodput_ratio", is_light, policy=subject),
    }
