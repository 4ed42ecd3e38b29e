"""Figure 7: the estimate made on arrival, against the prefill time that the request then got."""

import altair as alt
import numpy as np
import polars as pl

from cascade.backends.experiment import prepare
from cascade.charts import marks
from cascade.charts.labels import duration, index
from cascade.charts.marks import Chart
from cascade.charts.rendering import policy_colour
from cascade.compiler import new_table
from cascade.errors import CascadeError
from cascade.estimator import fill_estimates_s
from cascade.figures.recipe import Numbers, Recipe, span
from cascade.figures.runs import SERIES, over_seeds, scenarios
from cascade.figures.setup import Setup
from cascade.records import Instance, Request
from cascade.runs.execution import run_with_progress
from cascade.scenario import Scenario

_ESTIMATES = ("Zero load, no reuse", "Actual load, no reuse", "Actual load, reuse", "Full load, reuse", "Eq. 3, with γ")
_DRAWN_REQUESTS = 600


class Estimator(Recipe):
    name = "fig07_estimator"
    title = "Figure 7. Estimated against executed prefill time (the simulator agreeing with itself)"

    def tabulate(self, setup: Setup) -> Numbers:
        error_s = pl.col("estimated_s") - pl.col("executed_s")
        scores, samples = [], []
        for labels, scenario in scenarios(setup):
            pairs = _estimated_and_executed(scenario)
            named = [pl.lit(value).alias(name) for name, value in labels.items()]
            score = pairs.group_by("estimate", maintain_order=True).agg(
                mean_absolute_error_s=error_s.abs().mean(),
                correlation=pl.corr("estimated_s", "executed_s").fill_nan(None),
                underestimate_rate=(error_s < 0).mean(),
            )
            scores.append(score.select(*named, pl.all()))
            if scenario.seed == setup.seeds_for(str(scenario.trace))[0]:
                stride = -(-len(pairs) // len(_ESTIMATES) // _DRAWN_REQUESTS)
                samples.append(
                    pairs.filter(pl.int_range(pl.len()).over("estimate") % stride == 0).select(*named, pl.all())
                )
        figures = ("mean_absolute_error_s", "correlation", "underestimate_rate")
        return Numbers(over_seeds(pl.concat(scores), [*SERIES, "estimate"], *figures), pl.concat(samples))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        assert numbers.points is not None
        scores = numbers.table.select("mean_absolute_error_s", pl.col("correlation").fill_null(np.nan)).iter_rows()
        caption = pl.Series([f"MAE {duration(error_s)}, R {index(correlation)}" for error_s, correlation in scores])
        keys = [*SERIES, "estimate"]
        points = numbers.points.join(numbers.table.select(*keys, caption=caption), keys, maintain_order="left")
        both_s = pl.concat([points["executed_s"], points["estimated_s"]])
        executed = alt.X("executed_s:Q", **marks.decades("Executed prefill (s)", both_s))
        estimated = alt.Y("estimated_s:Q", **marks.decades("Estimated on arrival (s)", both_s))
        cloud = (
            alt.Chart().mark_circle(size=12, opacity=0.35).encode(executed, estimated, policy_colour(setup.policies))
        )
        equal = alt.Chart().mark_line(color="#333333", strokeWidth=1).encode(x="executed_s:Q", y="executed_s:Q")
        score = (
            alt.Chart()
            .mark_text(x="width", y="height", dy=-9, align="right")
            .encode(text="caption:N")
            .transform_aggregate(rows="count()", groupby=["caption"])
        )
        return marks.panels(cloud + equal + score, points, "estimate", 165, 165, down=SERIES)

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        actual, guarded = table.filter(estimate=_ESTIMATES[2]), table.filter(estimate=_ESTIMATES[-1])
        return (
            f"At the actual load and with reuse, the mean error is {span(actual['mean_absolute_error_s'], duration)} "
            f"and R is {span(actual['correlation'], index)}; {span(actual['underestimate_rate'])} of prefills take "
            f"longer than estimated. Eq. 3 leaves {span(guarded['underestimate_rate'])} underestimated, for a mean "
            f"error of {span(guarded['mean_absolute_error_s'], duration)}. The estimator and the engine share one "
            "table of step times, so this is the simulator agreeing with itself, and says nothing of real GPUs."
        )


def _estimated_and_executed(scenario: Scenario) -> pl.DataFrame:
    experiment = prepare(scenario)
    served = run_with_progress(experiment, shown=True).requests.filter(~pl.col("warmup"), pl.col("prefill_s") > 0)
    if served.is_empty():
        raise CascadeError(f"Every request of {scenario.trace} was rejected, so there is no prefill to estimate.")
    count = len(served)
    requests = new_table(
        Request, count, prefill_tokens=served["input_tokens"], computed_tokens=served["planned_reuse_tokens"]
    )
    instances = new_table(
        Instance, count, decodes=served["arrival_decodes"], decode_context_tokens=served["arrival_context_tokens"]
    )
    seconds = np.empty((count, len(_ESTIMATES)))
    fill_estimates_s(experiment.new_policy_state(), requests, instances, seconds)
    table = pl.DataFrame(seconds, list(_ESTIMATES), orient="row").with_columns(executed_s=served["prefill_s"])
    return table.unpivot(index="executed_s", variable_name="estimate", value_name="estimated_s")
