"""More work for each instance, from fewer instances or a higher rate: Figures 13 to 15, and a study."""

import altair as alt
import polars as pl

from cascade import catalog
from cascade.charts import marks
from cascade.charts.labels import duration, ratio
from cascade.charts.marks import Chart
from cascade.figures.recipe import IS_BLIND, IS_QWEN, Measures, Numbers, Recipe, by_policy, each, overall, span
from cascade.figures.runs import CLUSTER, SERIES, Labels, over_seeds, runs, summaries, with_goodput_ratio
from cascade.figures.setup import Setup
from cascade.scenario import Scenario

_MOST_REMOVED = 2
_IS_SMALLEST = pl.col("instances") == pl.min("instances").over(CLUSTER)

_BY_RATE = (*CLUSTER, "paper_qps", "qps", "policy")
_IS_LIGHTEST = pl.col("paper_qps") == pl.min("paper_qps")
_IS_HEAVIEST = pl.col("paper_qps") == pl.max("paper_qps")
_PERCENTILES = ("p50", "p90", "p95")

_LOAD_MULTIPLES = (0.75, 0.9, 1.0, 1.15, 1.35, 1.7)  # times the operating point


class FewerInstances(Recipe):
    name = "fig13_capacity"
    title = "Figure 13. The same load on fewer instances"

    def tabulate(self, setup: Setup) -> Numbers:
        def smaller(cluster: Scenario) -> list[tuple[Labels, Scenario]]:
            sizes = range(cluster.instances, max(0, cluster.instances - _MOST_REMOVED - 1), -1)
            return [
                ({"instances": n, "gpus": cluster.replace(instances=n).gpus}, cluster.replace(instances=n))
                for n in sizes
            ]

        is_reference = (pl.col("policy") == setup.baseline) & (pl.col("instances") == pl.max("instances"))
        table = with_goodput_ratio(summaries(runs(setup, smaller)), is_reference)
        return Numbers(over_seeds(table, [*CLUSTER, "instances", "gpus", "policy"], "goodput_ratio", "violation_rate"))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        table = numbers.table.with_columns(size=pl.format("{} ({})", "instances", "gpus"))
        sizes = marks.along("size", "Instances (GPUs)")
        goodput = marks.bars(
            sizes, "goodput_ratio", marks.times(f"Goodput ÷ {setup.baseline} at full size"), setup.policies
        )
        violations = marks.bars(sizes, "violation_rate", marks.percent("SLO violations"), setup.policies)
        rows = (marks.panels(layers, table, "model", 300) for layers in (goodput + marks.level(1), violations))
        return alt.vconcat(*(row.resolve_scale(x="independent", xOffset="independent") for row in rows))

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        smallest = table.filter(_IS_SMALLEST)
        return (
            f"On the smallest clusters, goodput against {setup.baseline} at full size is "
            f"{by_policy(smallest, 'goodput_ratio', ratio)}. Violations there are "
            f"{by_policy(smallest, 'violation_rate')}."
        )

    def measure(self, table: pl.DataFrame, subject: str) -> Measures:
        smallest, gpus = table.filter(_IS_SMALLEST), pl.col("gpus")
        saved = (1 - gpus.filter(pl.col("goodput_ratio") >= 1).min() / gpus.max()).fill_null(0)
        return {
            "fcfs-goodput-when-small": each(smallest, "goodput_ratio", IS_BLIND),
            "fcfs-violations-when-small": each(smallest, "violation_rate", IS_BLIND),
            "cascade-goodput-when-small": each(smallest, "goodput_ratio", IS_QWEN, policy=subject),
            "cascade-violations-when-small": each(smallest, "violation_rate", IS_QWEN, policy=subject),
            "fewer-gpus": overall(table, saved, IS_QWEN, policy=subject),
        }


def _rising_load(cluster: Scenario) -> list[tuple[Labels, Scenario]]:
    paper = catalog.shipped("paper")
    stated_qps = paper["mixtures"]["mixed"]["requests"] / paper["duration_s"]
    return [
        ({"paper_qps": qps}, cluster.replace(load=(cluster.load or 1) * qps / stated_qps)) for qps in paper["qps_steps"]
    ]


def _with_rate(table: pl.DataFrame) -> pl.DataFrame:
    """Adds `qps`, the rate that was really offered at each step."""
    return table.with_columns(
        qps=(pl.col("requests") / pl.col("arrival_window_s")).mean().over(*CLUSTER, "paper_qps").round(3)
    )


def _rate_axis() -> alt.X:
    scale = alt.Scale(zero=False, nice=False, padding=12)
    return alt.X("qps:Q", title="Offered load (requests a second)", scale=scale, axis=alt.Axis(tickCount=6, grid=False))


class GoodputByLoad(Recipe):
    name = "fig14_load"
    title = "Figure 14. Goodput and SLO violations as the load rises"

    def tabulate(self, setup: Setup) -> Numbers:
        is_reference = (pl.col("policy") == setup.baseline) & _IS_LIGHTEST
        table = with_goodput_ratio(_with_rate(summaries(runs(setup, _rising_load))), is_reference)
        return Numbers(over_seeds(table, _BY_RATE, "goodput_ratio", "violation_rate"))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        axis = marks.times(f"Goodput ÷ {setup.baseline} at the least load")
        goodput = marks.lines(_rate_axis(), "goodput_ratio", axis, setup.policies)
        violations = marks.lines(_rate_axis(), "violation_rate", marks.percent("SLO violations"), setup.policies)
        columns = (marks.panels(layers, numbers.table, None, 340, 240) for layers in (goodput, violations))
        return alt.hconcat(*(column.resolve_scale(x="independent") for column in columns))

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        heaviest = table.filter(_IS_HEAVIEST)
        return (
            f"At {span(heaviest['qps'], '{:.3g}'.format)} requests a second, goodput against {setup.baseline} at the "
            f"least load is {by_policy(heaviest, 'goodput_ratio', ratio)}. "
            f"Violations there are {by_policy(heaviest, 'violation_rate')}."
        )

    def measure(self, table: pl.DataFrame, subject: str) -> Measures:
        lightest, heaviest = table.filter(IS_QWEN, _IS_LIGHTEST), table.filter(IS_QWEN, _IS_HEAVIEST)
        return {
            "close-at-32-qps": each(lightest, "goodput_ratio", pl.col("policy").is_in(["edf", "sjf", subject])),
            "fcfs-goodput-at-48-qps": each(heaviest, "goodput_ratio", IS_BLIND),
            "fcfs-violations-at-48-qps": each(heaviest, "violation_rate", IS_BLIND),
            "sjf-goodput-at-48-qps": each(heaviest, "goodput_ratio", policy="sjf"),
            "sjf-violations-at-48-qps": each(heaviest, "violation_rate", policy="sjf"),
            "cascade-goodput-at-48-qps": each(heaviest, "goodput_ratio", policy=subject),
            "cascade-violations-at-48-qps": each(heaviest, "violation_rate", policy=subject),
        }


class TtftByLoad(Recipe):
    name = "fig15_ttft_by_load"
    title = "Figure 15. Time to first token as the load rises"

    def tabulate(self, setup: Setup) -> Numbers:
        rows = []
        for labels, outcome in runs(setup, _rising_load):
            summary, targets_s = outcome["summary"], [slo["ttft_s"] for slo in outcome["provenance"]["slo"].values()]
            keys = {**labels, "tightest_slo_s": min(targets_s), "loosest_slo_s": max(targets_s)}
            keys |= {name: summary[name] for name in ("requests", "arrival_window_s")}
            rows += [{**keys, "percentile": name, "ttft_s": summary[f"ttft_{name}_s"]} for name in _PERCENTILES]
        slos = ("tightest_slo_s", "loosest_slo_s")
        table = _with_rate(pl.DataFrame(rows)).with_columns(pl.col(slos).mean().over(CLUSTER))
        return Numbers(over_seeds(table, [*_BY_RATE, "percentile", *slos], "ttft_s", logarithmic=True))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        table = numbers.table
        shown_s = pl.concat([table["ttft_s"], table["tightest_slo_s"], table["loosest_slo_s"]])
        curves = marks.lines(_rate_axis(), "ttft_s", marks.decades("Time to first token (s)", shown_s), setup.policies)
        if table["tightest_slo_s"].equals(table["loosest_slo_s"]):
            curves += marks.guide("loosest_slo_s", "SLO", at_right=True)
        else:
            curves += marks.guide("loosest_slo_s", "Loosest SLO", at_right=True) + marks.guide(
                "tightest_slo_s", "Tightest SLO", at_right=True
            )
        return marks.panels(curves, table, "percentile", 260, 260).resolve_scale(x="independent")

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        heaviest = table.filter(_IS_HEAVIEST)
        median, tail = (by_policy(heaviest.filter(percentile=name), "ttft_s", duration) for name in ("p50", "p95"))
        return f"At the highest load the median TTFT is {median}. The p95 is {tail}."

    def measure(self, table: pl.DataFrame, subject: str) -> Measures:
        qwen, of_target = table.filter(IS_QWEN), pl.col("ttft_s") / pl.col("loosest_slo_s")
        heaviest = qwen.filter(_IS_HEAVIEST)
        return {
            "fcfs-crosses-by-36-qps": each(qwen, of_target, IS_BLIND, paper_qps=36, percentile="p95"),
            "fcfs-reaches-1000-s": each(heaviest, "ttft_s", IS_BLIND, percentile="p95"),
            "sjf-median-stays-under": each(heaviest, of_target, policy="sjf", percentile="p50"),
            "sjf-tail-crosses": each(heaviest, of_target, policy="sjf", percentile="p95"),
            "cascade-tail-at-48-qps": each(heaviest, "ttft_s", policy=subject, percentile="p95"),
        }


class EveryPolicyByLoad(Recipe):
    name = "study_load"
    title = "Study. Goodput against load"

    def tabulate(self, setup: Setup) -> Numbers:
        def loaded(cluster: Scenario) -> list[tuple[Labels, Scenario]]:
            loads = (round((cluster.load or 1) * step, 4) for step in _LOAD_MULTIPLES)
            return [({"load": load}, cluster.replace(load=load)) for load in loads]

        table = summaries(runs(setup, loaded))
        return Numbers(over_seeds(table, [*SERIES, "load"], "goodput_tokens_per_s", "violation_rate", "jain_index"))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        scale = alt.Scale(zero=False, nice=False, padding=10)
        load = alt.X(
            "load:Q", title="Load (× the trace's own rate)", scale=scale, axis=alt.Axis(tickCount=5, grid=False)
        )
        axes = {
            "goodput_tokens_per_s": {"title": "Goodput (tokens a second)", "axis": alt.Axis(format="~s")},
            "violation_rate": marks.percent("SLO violations"),
        }
        rows = (
            marks.panels(marks.lines(load, field, y, setup.policies), numbers.table, "model", 300, 230)
            for field, y in axes.items()
        )
        return alt.vconcat(*(row.resolve_scale(x="independent", y="independent") for row in rows))

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        goodput = pl.col("goodput_tokens_per_s")
        kept = table.with_columns(kept=goodput / goodput.max().over(SERIES))
        heaviest = kept.filter(pl.col("load") == pl.max("load").over(SERIES))
        return (
            f"At {_LOAD_MULTIPLES[-1]:g}× the operating point, goodput against each policy's own peak is "
            f"{by_policy(heaviest, pl.col('kept').fill_nan(None))}."
        )
