"""Fair capacity on other deployments, and on other traces."""

import altair as alt
import polars as pl

from cascade import catalog
from cascade.charts import marks as plotting
from cascade.charts.labels import ratio
from cascade.charts.marks import Chart
from cascade.figures.capacities import OVERLOAD, Case, capacities, cases_of, overloaded
from cascade.figures.recipe import QWEN, Numbers, by_policy, span
from cascade.figures.runs import over_seeds
from cascade.figures.setup import Setup
from cascade.traces import public

TITLE = "Study. Does it carry over?"
HAS_OPERATING_POINT = True
OWN_LOAD = f"at each policy's fair capacity, and at {OVERLOAD}× the first policy's"

_RECORDED = ("mooncake", "azure")
_CHANGES: dict[str, dict[str, object]] = {
    "native GQA": {"model": "qwen2.5-72b"},
    "H100 with PCIe": {"hardware": "h100"},
    **{f"NVMe at {speed} GB/s": {"nvme_gb_per_s": speed} for speed in (1, 3, 50)},
}
_SERIES = (*Case._fields, "policy")


def adapt(setup: Setup) -> Setup:
    """The recorded traces join a full run of the paper's, once they have been fetched."""
    if setup.quick or not {*setup.traces} <= {*catalog.trace_names()}:
        return setup
    fetched = (name for name in _RECORDED if all(file.path.is_file() for file in public.files_of(name).values()))
    return setup.model_copy(update={"traces": (*setup.traces, *fetched)})


def tabulate(setup: Setup) -> Numbers:
    cases = cases_of(setup)
    if (first := Case(QWEN, setup.traces[0])) in cases:
        cases |= {first._replace(change=name): cases[first].replace(**fields) for name, fields in _CHANGES.items()}
    keys = [*_SERIES, "seed"]
    table = capacities(setup, cases).select(*keys, "fair_capacity_load", "capacity_ratio")
    table = table.join(overloaded(setup, cases), keys, maintain_order="left")
    return Numbers(over_seeds(table, _SERIES, "fair_capacity_load", "capacity_ratio", "goodput_share"))


def draw(numbers: Numbers, setup: Setup) -> Chart:
    named = pl.concat_str("trace", "model", pl.col("change").replace("", None), separator=", ", ignore_nulls=True)
    table = numbers.table.with_columns(case=named).sort(pl.col("change") == "", maintain_order=True)
    cases = table["case"].unique(maintain_order=True).to_list()
    axes = {
        "capacity_ratio": plotting.times(f"Fair capacity ÷ {setup.baseline} (logarithmic)")
        | {"scale": alt.Scale(type="log", nice=False, padding=14)},
        "goodput_share": plotting.percent(
            f"Tokens within SLO at {OVERLOAD}× {setup.baseline}'s capacity", domain=[0, 1]
        ),
    }
    panels = (
        plotting.policy_dots(
            field, x, setup.policies, plotting.row_of("case", cases, is_labelled=field == "capacity_ratio")
        )
        for field, x in axes.items()
    )
    return alt.hconcat(*(dots.properties(width=330, height=28 * len(cases)) for dots in panels), data=table)


def conclude(table: pl.DataFrame, setup: Setup) -> str:
    *_, rival, newcomer = (setup.baseline, *setup.policies)
    load = pl.col("fair_capacity_load")
    gains = table.with_columns(gain=load / load.filter(policy=rival).first().over(Case._fields)).filter(policy=newcomer)
    recorded = gains.filter(pl.col("trace").is_in(_RECORDED))["gain"]
    return (
        f"Over {len(gains)} cases, fair capacity against {setup.baseline} is "
        f"{by_policy(table, 'capacity_ratio', ratio)}. "
        f"Against {rival}, {newcomer} has {span(gains['gain'], ratio)}"
    ) + (
        f", and {span(recorded, ratio)} on the recorded traces."
        if len(recorded)
        else ". Mooncake and Azure join a full run of the paper's traces after `cascade trace fetch mooncake azure`."
    )
