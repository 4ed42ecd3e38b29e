"""Each of Cascade's four parts alone, and Cascade without each."""

import altair as alt
import polars as pl

from cascade.charts import marks as plotting
from cascade.charts.marks import Chart
from cascade.figures.recipe import Numbers, span
from cascade.figures.runs import CLUSTER, GOODPUT_SHARE, over_seeds, runs, summaries
from cascade.figures.setup import Setup
from cascade.scheduler.policies import get_policy, register_policy

TITLE = "Study. Which part does the work?"
HAS_OPERATING_POINT = True

_PARTS = {"order": ("order",), "demotion": ("tier",), "restore": ("restore",), "preemption": ("victim", "spill")}


def tabulate(setup: Setup) -> Numbers:
    plain, whole = setup.baseline, setup.policies[-1]
    variants = {
        plain: plain,
        **{_grafted(part, whole, onto=plain): f"only {part}" for part in _PARTS},
        **{_grafted(part, plain, onto=whole): f"without {part}" for part in _PARTS},
        whole: whole,
    }
    table = summaries(runs(setup.model_copy(update={"policies": tuple(variants)}))).with_columns(
        variant=pl.col("policy").replace(variants),
        goodput_share=GOODPUT_SHARE,
    )
    return Numbers(over_seeds(table, [*CLUSTER, "variant"], "violation_rate", "goodput_share", "jain_index"))


def _grafted(part: str, donor: str, *, onto: str) -> str:
    name, hooks = f"{onto}+{donor}.{part}", {hook: getattr(get_policy(donor), hook) for hook in _PARTS[part]}
    register_policy(name, get_policy(onto).replace(**hooks))
    return name


def draw(numbers: Numbers, setup: Setup) -> Chart:
    variants = numbers.table["variant"].unique(maintain_order=True).to_list()
    started_from = pl.when(pl.col("variant").str.starts_with("only ") | (pl.col("variant") == setup.baseline))
    table = numbers.table.with_columns(
        policy=started_from.then(pl.lit(setup.baseline)).otherwise(pl.lit(setup.policies[-1]))
    )
    x, ends = plotting.percent("SLO violations"), list(dict.fromkeys([setup.baseline, setup.policies[-1]]))
    bars = plotting.policy_rows("violation_rate", x, ends, row=plotting.row_of("variant", variants))
    return alt.vconcat(plotting.panels(bars, table, "model", 260, 22 * len(variants)))


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    parts = table.partition_by("variant", as_dict=True)
    rates = "; ".join(f"{variant}, {span(rows['violation_rate'])}" for (variant,), rows in parts.items())
    return f"SLO violations: {rates}."
