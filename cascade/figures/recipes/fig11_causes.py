"""Figure 11: violations by cause."""

import polars as pl

from cascade import catalog
from cascade.charts import marks as plotting
from cascade.charts.labels import count
from cascade.charts.marks import Chart
from cascade.figures.recipe import IS_QWEN, Measures, Numbers, by_policy, each, overall
from cascade.figures.runs import SERIES, over_seeds, runs
from cascade.figures.setup import Setup

TITLE = "Figure 11. SLO violations by cause"
HAS_OPERATING_POINT = True


def tabulate(setup: Setup) -> Numbers:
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
    return Numbers(over_seeds(pl.DataFrame(rows), [*SERIES, "cause"], "violations", "violation_rate"))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    table = numbers.table.filter((pl.col("cause") != "rejected") | (pl.sum("violations").over("cause") > 0))
    y = plotting.decades("Violations (logarithmic)", table["violations"], with_zero=True)
    bars = plotting.bars(plotting.along("cause", "Cause", angle=-30), "violations", y, setup.policies)
    return plotting.panels(bars, table, "model", 270, 220)


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    totals = table.group_by(SERIES, maintain_order=True).agg(
        pl.sum("violations"), pl.col("cause").get(pl.col("violations").arg_max())
    )
    failing = totals.filter(pl.col("violations") > 0).group_by("policy", maintain_order=True)
    causes = failing.agg(pl.col("cause").unique(maintain_order=True).str.join(" or "))
    chief = "; ".join(f"{cause} under {policy}" for policy, cause in causes.iter_rows())
    return f"Violations number {by_policy(totals, 'violations', count)}." + (
        f" The commonest cause is {chief}." if chief else ""
    )


def measure(table: pl.DataFrame, subject: str) -> Measures:
    # Scaled to the whole trace, so that a run on a window compares too.
    in_all = pl.sum("violation_rate") * catalog.shipped("paper")["mixtures"]["mixed"]["requests"]
    queueing = table.with_columns(share=pl.col("violations") / pl.sum("violations").over(SERIES))
    is_llama = pl.col("model").str.starts_with("llama3-")
    return {
        "fcfs-violation-count": overall(table, in_all, IS_QWEN, policy="fcfs", trace="mixed"),
        "cascade-violation-count": overall(table, in_all, IS_QWEN, policy=subject, trace="mixed"),
        "llama-violations-are-queueing": each(
            queueing, "share", is_llama, pl.col("policy").is_in(["fcfs", "edf", "sjf"]), cause="queue"
        ),
    }
