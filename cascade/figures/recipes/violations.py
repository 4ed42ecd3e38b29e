"""SLO violations at the operating point, by cause, length, class and target: Figures 11, 12 and 16, and a study."""

import altair as alt
import polars as pl

from cascade import catalog
from cascade.charts import marks
from cascade.charts.labels import count
from cascade.charts.marks import Chart
from cascade.figures.recipe import IS_BLIND, IS_QWEN, Measures, Numbers, Recipe, by_policy, each, leads, overall
from cascade.figures.runs import CLUSTER, SERIES, over_seeds, runs, summaries
from cascade.figures.setup import Setup
from cascade.result import LENGTH_BINS

_MISSED_TARGETS = {
    "ttft_violation_rate": "Missed the TTFT target",
    "tpot_violation_rate": "Missed the TPOT target",
    "rejected_share": "Rejected",
}


class ByCause(Recipe):
    name = "fig11_causes"
    title = "Figure 11. SLO violations by cause"

    def tabulate(self, setup: Setup) -> Numbers:
        rows = [
            {
                **labels,
                "cause": cause,
                "violations": violations,
                "violation_rate": violations / outcome["summary"]["requests"],
            }
            for labels, outcome in runs(setup)
            for cause, violations in outcome["summary"]["violations_by_cause"].items()
        ]
        is_beyond_the_paper = pl.col("cause").is_in(["timeout", "unsent"])
        table = pl.DataFrame(rows).filter(~is_beyond_the_paper | (pl.sum("violations").over("cause") > 0))
        return Numbers(over_seeds(table, [*SERIES, "cause"], "violations", "violation_rate"))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        table = numbers.table.filter((pl.col("cause") != "rejected") | (pl.sum("violations").over("cause") > 0))
        y = marks.decades("Violations (logarithmic)", table["violations"], with_zero=True)
        bars = marks.bars(marks.along("cause", "Cause", angle=-30), "violations", y, setup.policies)
        return marks.panels(bars, table, "model", 270, 220)

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        totals = table.group_by(SERIES, maintain_order=True).agg(
            pl.sum("violations"), pl.col("cause").get(pl.col("violations").arg_max())
        )
        failing = totals.filter(pl.col("violations") > 0).group_by("policy", maintain_order=True)
        causes = failing.agg(pl.col("cause").unique(maintain_order=True).str.join(" or "))
        chief = "; ".join(f"{cause} under {policy}" for policy, cause in causes.iter_rows())
        return f"Violations number {by_policy(totals, 'violations', count)}." + (
            f" The commonest cause is {chief}." if chief else ""
        )

    def measure(self, table: pl.DataFrame, subject: str) -> Measures:
        in_all = pl.sum("violations")
        queueing = table.with_columns(share=pl.col("violations") / pl.sum("violations").over(SERIES))
        is_llama = pl.col("model").str.starts_with("llama3-")
        return {
            "fcfs-violation-count": overall(table, in_all, IS_QWEN, policy="fcfs", trace="mixed"),
            "cascade-violation-count": overall(table, in_all, IS_QWEN, policy=subject, trace="mixed"),
            "llama-violations-are-queueing": each(
                queueing, "share", is_llama, pl.col("policy").is_in(["fcfs", "edf", "sjf"]), cause="queue"
            ),
        }

    def share_played(self, table: pl.DataFrame) -> float:
        missed = table.filter(IS_QWEN, pl.col("violations") > 0, trace="mixed")
        requests = missed.select(pl.sum("violations") / pl.sum("violation_rate")).item() if len(missed) else None
        return float(requests / catalog.shipped("paper")["mixtures"]["mixed"]["requests"]) if requests else 1.0


class ByLength(Recipe):
    name = "fig12_by_length"
    title = "Figure 12. SLO violations by input length"

    def tabulate(self, setup: Setup) -> Numbers:
        rows = [
            {**labels, "length_bin": name, "violation_rate": rate}
            for labels, outcome in runs(setup)
            for name, rate in zip(LENGTH_BINS, outcome["summary"]["violation_rate_by_length"], strict=True)
            if rate is not None
        ]
        return Numbers(over_seeds(pl.DataFrame(rows), [*SERIES, "length_bin"], "violation_rate"))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        lengths = marks.along("length_bin", "Input length (percentile)")
        bars = marks.bars(lengths, "violation_rate", marks.percent("SLO violations"), setup.policies)
        return marks.panels(bars, numbers.table, "model", 330, 220)

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        ends = table.group_by(SERIES, maintain_order=True).agg(
            short=pl.first("violation_rate"), long=pl.last("violation_rate")
        )
        return (
            f"The violation rate of the shortest prompts is {by_policy(ends, 'short')}. "
            f"That of the longest is {by_policy(ends, 'long')}."
        )

    def measure(self, table: pl.DataFrame, subject: str) -> Measures:
        return {
            "fcfs-in-every-bin": each(table, "violation_rate", IS_BLIND),
            "sjf-on-the-shortest": each(table, "violation_rate", policy="sjf", length_bin=LENGTH_BINS[0]),
            "sjf-on-the-longest": each(table, "violation_rate", policy="sjf", length_bin=LENGTH_BINS[-1]),
            "cascade-in-every-bin": each(table, "violation_rate", policy=subject),
        }


class ByClass(Recipe):
    name = "fig16_attainment"
    title = "Figure 16. SLO attainment by class"

    def tabulate(self, setup: Setup) -> Numbers:
        rows = [
            {**labels, "class": name, "attainment_rate": 1 - rate}
            for labels, outcome in runs(setup)
            for name, rate in outcome["summary"]["violation_rate_by_class"].items()
        ]
        return Numbers(over_seeds(pl.DataFrame(rows), [*SERIES, "class"], "attainment_rate"))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        y = marks.percent("Requests that meet their SLO", domain=[0, 1])
        bars = marks.bars(marks.along("class", "Class"), "attainment_rate", y, setup.policies)
        return marks.panels(bars, numbers.table, "model", 270, 220)

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        worst = table.group_by(SERIES, maintain_order=True).agg(pl.min("attainment_rate"))
        return f"The worst-served class meets its SLO for {by_policy(worst, 'attainment_rate')}."

    def measure(self, table: pl.DataFrame, subject: str) -> Measures:
        return {"best-in-every-class": leads(table, subject, pl.col("attainment_rate"), *CLUSTER, "class")}


class ByTarget(Recipe):
    name = "study_tpot"
    title = "Study. Late first tokens, and slow later ones"

    def tabulate(self, setup: Setup) -> Numbers:
        table = summaries(runs(setup)).with_columns(rejected_share=pl.col("rejected") / pl.col("requests"))
        return Numbers(over_seeds(table, SERIES, "violation_rate", *_MISSED_TARGETS, "tpot_mean_s", "tpot_p99_s"))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        shown = (field for field in _MISSED_TARGETS if field != "rejected_share" or numbers.table[field].sum() > 0)
        rows = (marks.policy_rows(field, marks.percent(_MISSED_TARGETS[field]), setup.policies) for field in shown)
        return alt.vconcat(
            *(marks.panels(bars, numbers.table, "model", 260, 16 * len(setup.policies)) for bars in rows)
        )

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        return (
            f"The share of requests that miss their TTFT target is {by_policy(table, 'ttft_violation_rate')}. "
            f"For the TPOT target it is {by_policy(table, 'tpot_violation_rate')}."
        )
