"""Four tenants share a cluster, and one of them floods it."""

import dataclasses

import altair as alt
import numpy as np
import polars as pl

from cascade.backends.experiment import trace_of
from cascade.charts import marks
from cascade.charts.labels import index
from cascade.charts.marks import Chart
from cascade.figures.recipe import Numbers, Recipe, by_policy
from cascade.figures.runs import SERIES, Run, over_seeds, scenarios, summaries
from cascade.figures.setup import Setup
from cascade.runs.batch import run_or_raise
from cascade.scenario import Scenario
from cascade.traces.trace import Trace, conversations, random_stream

_TENANTS = ("flooder", "a", "b", "c")
_STEADY = 0.18  # each tenant's usual load, of the operating point's
_FLOODER = {"no flood": 1, "flood": 5}  # times its usual load


class Tenants(Recipe):
    name = "study_tenants"
    title = "Study. One tenant floods the cluster"
    use_of_traces = "Conversations assigned at random to four tenants, from "

    def tabulate(self, setup: Setup) -> Numbers:
        by_trace: dict[tuple[object, ...], list[tuple[dict[str, object], Scenario]]] = {}
        for labels, scenario in scenarios(setup):
            by_trace.setdefault((scenario.trace, scenario.seed), []).append((labels, scenario))

        finished: list[Run] = []
        for situation, factor in _FLOODER.items():
            shares = _STEADY * np.array([factor, 1, 1, 1])
            for planned in by_trace.values():  # one trace in memory at a time
                trace = _with_tenants(planned[0][1], shares / shares.sum())
                shared = [one.replace(trace=trace, load=(one.load or 1) * shares.sum()) for _, one in planned]
                outcomes = run_or_raise(shared, setup.scheduler)
                finished += map(Run, ({**labels, "situation": situation} for labels, _ in planned), outcomes)

        rates = [f"violation_rate_by_tenant.{name}" for name in _TENANTS]
        table = summaries(finished)
        table = table.with_columns(pl.lit(None, pl.Float64).alias(name) for name in rates if name not in table)
        table = table.with_columns(
            flooder_violation_rate=rates[0],
            others_violation_rate=pl.mean_horizontal(rates[1:]),
            tenant_jain_index="jain_index_by_tenant",
        )
        columns = ("flooder_violation_rate", "others_violation_rate", "tenant_jain_index")
        return Numbers(over_seeds(table, [*SERIES, "situation"], *columns))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        axes = {"others_violation_rate": "the three steady tenants", "flooder_violation_rate": "the tenant that floods"}
        rows = (
            marks.policy_rows(field, marks.percent(f"SLO violations of {whose}", domain=[0, 1]), setup.policies)
            for field, whose in axes.items()
        )
        height = 18 * len(setup.policies)
        return alt.vconcat(*(marks.panels(bars, numbers.table, "situation", 320, height) for bars in rows))

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        flood = table.filter(situation="flood")
        return (
            f"When one tenant sends {_FLOODER['flood']}× its usual load, the others' violations are "
            f"{by_policy(flood, 'others_violation_rate')}. Jain's index over tenants, which is high when all suffer "
            f"alike, is {by_policy(flood, 'tenant_jain_index', index)}."
        )


def _with_tenants(scenario: Scenario, shares: np.ndarray) -> Trace:
    trace = trace_of(scenario)
    distinct, conversation = np.unique(conversations(trace), return_inverse=True)
    owners = random_stream(scenario.seed, "tenants").choice(len(shares), len(distinct), p=shares)
    return dataclasses.replace(
        trace, tenant_index=owners[conversation], tenant_names=_TENANTS, file_sha256=None, recipe=None
    )
