"""Goodput and fairness at the operating point: Figures 1, 8 and 10."""

import altair as alt
import polars as pl

from cascade.charts import marks
from cascade.charts.labels import index, ratio
from cascade.charts.marks import Chart
from cascade.charts.rendering import policy_colour
from cascade.figures.recipe import (
    IS_BLIND,
    IS_QWEN,
    LLAMA_405B,
    Measures,
    Numbers,
    Recipe,
    by_policy,
    each,
    leads,
    overall,
    span,
)
from cascade.figures.runs import CLUSTER, SERIES, over_seeds, runs, summaries, with_goodput_ratio
from cascade.figures.setup import Setup

# Where the baseline collapses, one ratio can run to hundreds. So the axis is cut, and the typical gain is a median.
_TALLEST_RATIO = 4.5
_TYPICAL_GAIN = pl.median("goodput_ratio")


class Tradeoff(Recipe):
    name = "fig01_tradeoff"
    title = "Figure 1. Goodput against fairness"

    def tabulate(self, setup: Setup) -> Numbers:
        table = with_goodput_ratio(summaries(runs(setup)), pl.col("policy") == setup.baseline)
        return Numbers(over_seeds(table, SERIES, "goodput_ratio", "jain_index", "violation_rate"))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        fairness = alt.X("jain_index:Q", title="Jain's index over length bins", scale=alt.Scale(zero=False, padding=12))
        goodput = alt.Y("goodput_ratio:Q", **marks.times(f"Goodput ÷ {setup.baseline}"))
        base = alt.Chart().encode(fairness.axis(tickCount=5), goodput, policy_colour(setup.policies))
        whiskers = base.transform_filter("isValid(datum.jain_index_low)").mark_rule()
        layers = alt.layer(
            marks.markers(base, setup.policies, size=110),
            whiskers.encode(x="jain_index_low:Q", x2="jain_index_high:Q"),
            whiskers.encode(y="goodput_ratio_low:Q", y2="goodput_ratio_high:Q"),
        )
        return marks.panels(layers, numbers.table, "model", 240, 220)

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        return (
            f"Against {setup.baseline}, goodput is {by_policy(table, 'goodput_ratio', ratio)}. "
            f"Jain's index is {by_policy(table, 'jain_index', index)}."
        )


class Goodput(Recipe):
    name = "fig08_goodput"
    title = "Figure 8. Goodput and SLO violations"

    def tabulate(self, setup: Setup) -> Numbers:
        finished = runs(setup, lambda cluster: [({"instances": cluster.instances}, cluster)])
        table = with_goodput_ratio(summaries(finished), pl.col("policy") == setup.baseline)
        figures = ("goodput_ratio", "goodput_tokens_per_s", "violation_rate")
        return Numbers(over_seeds(table, [*CLUSTER, "instances", "policy"], *figures))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        traces, policies = marks.along("trace", None, angle=-35), setup.policies
        width = max(180, len(setup.traces) * (9 * len(policies) + 8))
        is_cut = pl.col("goodput_ratio") > _TALLEST_RATIO
        table = numbers.table.with_columns(
            pl.col("^goodput_ratio.*$").clip(upper_bound=_TALLEST_RATIO),
            cut_at=pl.when(is_cut).then(pl.format("{}×", pl.col("goodput_ratio").round(0).cast(pl.Int64))),
        )
        goodput = marks.bars(traces, "goodput_ratio", marks.times(f"Goodput ÷ {setup.baseline}"), policies)
        cut_labels = (
            alt.Chart()
            .transform_filter("isValid(datum.cut_at)")
            .mark_text(angle=270, align="right", dx=-3, fontSize=8, fontWeight="bold", color="white")
            .encode(traces, marks.side_by_side(policies), y="goodput_ratio:Q", text="cut_at:N")
        )
        if table["cut_at"].is_not_null().any():
            goodput = alt.layer(
                goodput.layer[0], goodput.layer[1].transform_filter("!isValid(datum.cut_at)"), cut_labels
            )
        violations = marks.bars(traces, "violation_rate", marks.percent("SLO violations"), policies)
        columns = (goodput + marks.level(1), violations)
        return alt.hconcat(*(marks.panels(layers, table, None, width, 160, down=["model"]) for layers in columns))

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        typical = table.group_by("policy", maintain_order=True).agg(_TYPICAL_GAIN, pl.mean("violation_rate"))
        is_best = pl.col("goodput_tokens_per_s") == pl.max("goodput_tokens_per_s").over(CLUSTER)
        own = table.with_columns(is_best=is_best).filter(policy=setup.subject)
        gains, violations = by_policy(typical, "goodput_ratio", ratio), by_policy(typical, "violation_rate")
        if len(own) == 1:
            return f"Goodput against {setup.baseline} is {gains}. Violations are {violations}."
        return (
            f"On the median cluster, goodput against {setup.baseline} is {gains}. Mean violations are {violations}. "
            f"The goodput of {setup.subject} ranges over {span(own['goodput_ratio'], ratio)}, and no policy has more "
            f"on {own['is_best'].sum()} of the {len(own)} clusters."
        )

    def measure(self, table: pl.DataFrame, subject: str) -> Measures:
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


class Fairness(Recipe):
    name = "fig10_fairness"
    title = "Figure 10. Fairness across input lengths"

    def tabulate(self, setup: Setup) -> Numbers:
        return Numbers(
            over_seeds(summaries(runs(setup)), SERIES, "jain_index", "jain_index_by_class", "violation_rate")
        )

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        y = {"title": "Jain's index", "scale": alt.Scale(zero=False, domainMax=1), "axis": alt.Axis(tickCount=5)}
        traces = marks.along("trace", None, angle=-25).axis(labelAngle=-25, grid=True, tickBand="extent")
        dots = marks.dots(traces, "jain_index", y, setup.policies)
        return marks.panels(dots, numbers.table, None, max(200, 80 * len(setup.traces)), 150, down=["model"])

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        worst = table.sort("jain_index", maintain_order=True).row(0, named=True)
        return (
            f"Over the six length bins, Jain's index is {by_policy(table, 'jain_index', index)}. "
            f"The lowest is {worst['policy']} on {worst['trace']} with {worst['model']}."
        )

    def measure(self, table: pl.DataFrame, subject: str) -> Measures:
        is_named = pl.col("trace").is_in(["coder-heavy", "chatbot-heavy"])
        is_the_dip = IS_QWEN & (pl.col("trace") == "reasoning")
        return {
            "cascade-is-fair": each(table, "jain_index", policy=subject),
            "sjf-is-least-fair": leads(table, "sjf", -pl.col("jain_index"), *CLUSTER),
            "sjf-fairness-falls": each(table, "jain_index", is_named, policy="sjf", model=LLAMA_405B),
            "fcfs-fails-evenly": each(table, "jain_index", IS_BLIND, ~is_the_dip),
            "fcfs-fairness-dips": each(table, "jain_index", IS_BLIND, is_the_dip),
        }
