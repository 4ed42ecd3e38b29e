"""The five loads of Figures 14 and 15: the paper's rates, as multiples of the operating point."""

import altair as alt
import polars as pl

from cascade import catalog
from cascade.figures.runs import CLUSTER, Labels
from cascade.scenario import Scenario

LOAD_STEP = (*CLUSTER, "paper_qps", "qps", "policy")
IS_LIGHTEST = pl.col("paper_qps") == pl.min("paper_qps")
IS_HEAVIEST = pl.col("paper_qps") == pl.max("paper_qps")


def rising_load(cluster: Scenario) -> list[tuple[Labels, Scenario]]:
    paper = catalog.shipped("paper")
    stated_qps = paper["mixtures"]["mixed"]["requests"] / paper["duration_s"]
    return [
        ({"paper_qps": qps}, cluster.replace(load=(cluster.load or 1) * qps / stated_qps)) for qps in paper["qps_steps"]
    ]


def with_rate(table: pl.DataFrame) -> pl.DataFrame:
    """Adds `qps`, the rate that was really offered at each step."""
    return table.with_columns(qps=(pl.col("requests") / pl.col("window_s")).mean().over(*CLUSTER, "paper_qps").round(3))


def rate_axis() -> alt.X:
    scale = alt.Scale(zero=False, nice=False, padding=12)
    return alt.X("qps:Q", title="Offered load (requests a second)", scale=scale, axis=alt.Axis(tickCount=6, grid=False))
