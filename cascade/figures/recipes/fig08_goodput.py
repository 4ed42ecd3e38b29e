"""Figure 8: goodput and violations for every model and trace."""

import altair as alt
import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.labels import ratio
from cascade.charts.marks import Chart
from cascade.figures.recipe import LLAMA_405B, Measures, Numbers, by_policy, each, leads, overall, span
from cascade.figures.runs import CLUSTER, over_seeds, runs, summaries, with_goodput_ratio
from cascade.figures.setup import Setup

TITLE = "Figure 8. Goodput and SLO violations"
HAS_OPERATING_POINT = True

# Where the baseline collapses, one ratio can run to hundreds. So the axis is cut, and the typical gain is a median.
_TALLEST_RATIO = 4.5
_TYPICAL_GAIN = pl.median("goodput_ratio")


def tabulate(setup: Setup) -> Numbers:
    finished = runs(setup, lambda cluster: [({"instances": cluster.instances}, cluster)])
    table = with_goodput_ratio(summaries(finished), pl.col("policy") == setup.baseline)
    figures = ("goodput_ratio", "goodput_tokens_per_s", "violation_rate")
    return Numbers(over_seeds(table, [*CLUSTER, "instances", "policy"], *figures))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    traces, policies = plotting.along("trace", None, angle=-35), setup.policies
    width = max(180, len(setup.traces) * (9 * len(policies) + 8))
    is_cut = pl.col("goodput_ratio") > _TALLEST_RATIO
    table = numbers.table.with_columns(
        pl.col("^goodput_ratio.*$").clip(upper_bound=_TALLEST_RATIO),
        cut_at=pl.when(is_cut).then(pl.format("{}×", pl.col("goodput_ratio").round(0).cast(pl.Int64))),
    )
    goodput = plotting.bars(traces, "goodput_ratio", plotting.times(f"Goodput ÷ {setup.baseline}"), policies)
    cut_labels = (
        alt.Chart()
        .transform_filter("isValid(datum.cut_at)")
        .mark_text(angle=270, align="right", dx=-3, fontSize=8, fontWeight="bold", color="white")
        .encode(traces, plotting.side_by_side(policies), y="goodput_ratio:Q", text="cut_at:N")
    )
    if table["cut_at"].is_not_null().any():
        goodput = alt.layer(goodput.layer[0], goodput.layer[1].transform_filter("!isValid(datum.cut_at)"), cut_labels)
    violations = plotting.bars(traces, "violation_rate", plotting.percent("SLO violations"), policies)
    columns = (goodput + plotting.level(1), violations)
    return alt.hconcat(*(plotting.panels(layers, table, None, width, 160, down=["model"]) for layers in columns))


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    typical = table.group_by("policy", maintain_order=True).agg(_TYPICAL_GAIN, pl.mean("violation_rate"))
    is_best = pl.col("goodput_tokens_per_s") == pl.max("goodput_tokens_per_s").over(CLUSTER)
    own = table.with_columns(is_best=is_best).filter(policy=setup.subject)
    gains, violations = by_policy(typical, "goodput_ratio", ratio), by_policy(typical, "violation_rate")
    if len(own) == 1:
        return f"Goodput against {setup.baseline} is {gains}. Violations are {violations}."
    return (
        f"On the median cluster, goodput against {setup.baseline} is {gains}. Mean violations are {violations}. "
        f"The goodput of {setup.subject} ranges over {span(own['goodput_ratio'], ratio)}, and no policy has more on "
        f"{own['is_best'].sum()} of the {len(own)} clusters."
    )


def measure(table: pl.DataFrame, subject: str) -> Measures:
    violations = pl.col("violation_rate")
    fewer = 1 - violations.filter(policy=subject).mean() / violations.filter(policy="fcfs").mean()
    is_light = pl.col("trace").is_in(["tool-agent-heavy", "reasoning-heavy"])
    return {
        "goodput-gain": overall(table, _TYPICAL_GAIN, policy=subject),
        "fewer-violations": overall(table, fewer),
        "best-goodput-everywhere": leads(table, subject, pl.col("goodput_tokens_per_s"), *CLUSTER),
        "gain-on-mixed": each(table, "goodput_ratio", policy=subject, model=LLAMA_405B, trace="mixed"),
        "gain-on-light-traces": each(table, "goodput_ratio", is_light, policy=subject),
    }
