"""The studies that change one thing about a policy at a time: one of its parts, or one of its parameters."""

import altair as alt
import polars as pl

from cascade.charts import marks
from cascade.charts.labels import duration
from cascade.charts.marks import Chart
from cascade.figures.recipe import Numbers, Recipe, by_policy, span
from cascade.figures.runs import CLUSTER, GOODPUT_SHARE, SERIES, Labels, over_seeds, runs, summaries
from cascade.figures.setup import Setup
from cascade.scenario import Scenario
from cascade.scheduler.policies import get_policy, register_policy

_PARTS = {"order": ("order",), "demotion": ("tier",), "restore": ("restore",), "preemption": ("victim", "spill")}

_KNOBS = {
    "guardband": ("Guardband γ", (1, 1.25, 1.5, 2, 3)),
    "estimator_bias": ("Predicted time ÷ true time", (0.5, 0.75, 1, 1.25, 1.5)),
    "tier2_share": ("Tier-2 share", (0, 0.001, 0.01, 0.1)),
}


class Ablation(Recipe):
    name = "study_ablation"
    title = "Study. Which part does the work?"

    def tabulate(self, setup: Setup) -> Numbers:
        plain, whole = setup.baseline, setup.policies[-1]
        variants = {
            plain: plain,
            **{_grafted(part, whole, onto=plain): f"only {part}" for part in _PARTS},
            **{_grafted(part, plain, onto=whole): f"without {part}" for part in _PARTS},
            whole: whole,
        }
        table = summaries(runs(setup.model_copy(update={"policies": tuple(variants)}))).with_columns(
            variant=pl.col("policy").replace(variants), goodput_share=GOODPUT_SHARE
        )
        return Numbers(over_seeds(table, [*CLUSTER, "variant"], "violation_rate", "goodput_share", "jain_index"))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        variants = numbers.table["variant"].unique(maintain_order=True).to_list()
        started_from = pl.when(pl.col("variant").str.starts_with("only ") | (pl.col("variant") == setup.baseline))
        table = numbers.table.with_columns(
            policy=started_from.then(pl.lit(setup.baseline)).otherwise(pl.lit(setup.policies[-1]))
        )
        x, ends = marks.percent("SLO violations"), list(dict.fromkeys([setup.baseline, setup.policies[-1]]))
        bars = marks.policy_rows("violation_rate", x, ends, row=marks.row_of("variant", variants))
        return alt.vconcat(marks.panels(bars, table, "model", 260, 22 * len(variants)))

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        parts = table.partition_by("variant", as_dict=True)
        rates = "; ".join(f"{variant}, {span(rows['violation_rate'])}" for (variant,), rows in parts.items())
        return f"SLO violations: {rates}."


def _grafted(part: str, donor: str, *, onto: str) -> str:
    name, hooks = f"{onto}+{donor}.{part}", {hook: getattr(get_policy(donor), hook) for hook in _PARTS[part]}
    register_policy(name, get_policy(onto).replace(**hooks))
    return name


class Sensitivity(Recipe):
    name = "study_sensitivity"
    title = "Study. The guardband, a wrong estimator, and Tier-2"

    def tabulate(self, setup: Setup) -> Numbers:
        def turned(cluster: Scenario) -> list[tuple[Labels, Scenario]]:
            return [
                ({"field": field, "value": f"{value:g}"}, cluster.replace(**{field: value}))
                for field, (_, values) in _KNOBS.items()
                for value in values
            ]

        table = summaries(runs(setup, turned)).rename({"tier2_fraction": "tier2_request_share"})
        columns = ("violation_rate", "tier2_request_share", "tier2_wait_p50_s", "tier2_wait_p99_s")
        return Numbers(over_seeds(table, [*SERIES, "field", "value"], *columns))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        axes = {
            "violation_rate": marks.percent("SLO violations"),
            "tier2_request_share": marks.percent("Requests sent to Tier-2"),
            "tier2_wait_p50_s": {"title": "Their median wait (s)"},
        }

        def panel(field: str, column: str) -> Chart:
            lines = marks.lines(marks.along("value", _KNOBS[field][0]), column, axes[column], setup.policies)
            return marks.panels(lines, numbers.table.filter(field=field), None, 250, 150)

        rows = (alt.hconcat(*(panel(field, column) for field in _KNOBS)) for column in axes)
        return alt.vconcat(*(row.resolve_scale(y="shared") for row in rows))

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        ranges = (
            f"As {field} goes from {values[0]:g} to {values[-1]:g}, violations are "
            f"{by_policy(table.filter(field=field), 'violation_rate')}."
            for field, (_, values) in _KNOBS.items()
        )
        usual = table.filter(field="estimator_bias", value="1")
        return (
            f"{' '.join(ranges)} With nothing changed, the share of requests sent to Tier-2 is "
            f"{by_policy(usual, 'tier2_request_share')}. "
            f"Their median wait is {by_policy(usual, 'tier2_wait_p50_s', duration)}."
        )
