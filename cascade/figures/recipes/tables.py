"""Tables I to III: the paper's deployments, traces and SLOs, beside ours."""

from collections.abc import Iterator
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from cascade import catalog
from cascade.backends.experiment import Experiment, derived_targets, prepare, trace_of
from cascade.charts import marks
from cascade.charts.labels import ratio
from cascade.charts.marks import Chart
from cascade.figures.recipe import Measures, Numbers, Recipe, each, span
from cascade.figures.setup import Setup
from cascade.models.sources import load_model
from cascade.traces.trace import Trace

_DEPLOYMENTS, _TRACES, _SLOS = "I. Deployments", "II. Traces", "III. SLOs"
_RANKS = (50, 95, 99)

Entry = tuple[str, str, str, Any, Any]  # the table, its row, the quantity, the paper's value, ours


class Tables(Recipe):
    name = "tables"
    title = "Tables I to III. Ours beside the paper's"
    has_operating_point = False

    def tabulate(self, setup: Setup) -> Numbers:
        def shown(value: object) -> str | None:
            return f"{value:.3g}" if isinstance(value, float) else None if value is None else str(value)

        experiments = {model: prepare(setup.scenario(model, setup.traces[0])) for model in setup.models}
        traces = {  # whole, even in a quick run
            name: trace_of(setup.scenario(setup.models[0], name).replace(seed=setup.seeds_for(name)[0]))
            for name in setup.traces
        }
        entries = (*_deployments(setup, experiments), *_traces(setup, traces), *_slos(setup, experiments, traces))
        rows = [
            (table, row, quantity, shown(paper), shown(ours), ours / paper if isinstance(paper, int | float) else None)
            for table, row, quantity, paper, ours in entries
        ]
        schema = dict.fromkeys(("table", "row", "quantity", "paper", "ours"), pl.String)
        return Numbers(pl.DataFrame(rows, {**schema, "ours_to_paper_ratio": pl.Float64}, orient="row"))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        def grid(name: str) -> Chart:
            rows = numbers.table.filter(table=name).with_columns(against=pl.format("paper {}", "paper").fill_null(""))
            columns = rows["quantity"].unique(maintain_order=True).to_list()
            base = alt.Chart(rows, title=alt.Title(f"Table {name}", anchor="start", fontSize=13)).encode(
                marks.along("quantity", None).axis(orient="top", labelAngle=0, ticks=False, domain=False).sort(columns),
                alt.Y("row:N", title=None, sort=None, axis=alt.Axis(ticks=False, domain=False, labelPadding=6)),
            )
            scale = alt.Scale(
                type="log", domain=[0.25, 1, 4], range=["#7fb8d8", "#f7f7f7", "#eaae7f"], clamp=True, interpolate="rgb"
            )
            legend = alt.Legend(values=[0.25, 0.5, 1, 2, 4], format="~g")
            shade = alt.Color("ours_to_paper_ratio:Q", title="Ours ÷ the paper's", scale=scale, legend=legend)
            cells = base.mark_rect(stroke="white").encode(shade)
            ours = base.mark_text(dy=-6, fontWeight="bold").encode(text="ours:N")
            theirs = base.mark_text(dy=7, fontSize=10, color="#444444").encode(text="against:N")
            return (cells + ours + theirs).properties(width=760, height=alt.Step(32))

        return alt.vconcat(*map(grid, (_DEPLOYMENTS, _TRACES, _SLOS)))

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        compared = table.drop_nulls("ours_to_paper_ratio")
        parts = {
            "Our traces' figures": compared.filter(table=_TRACES),
            "The SLOs that our profile would derive": compared.filter(table=_SLOS),
        }
        sentences = [
            f"{name} are {span(rows['ours_to_paper_ratio'], ratio)} the paper's."
            for name, rows in parts.items()
            if len(rows)
        ]
        return " ".join(sentences) or "The paper has none of these models and traces."

    def measure(self, table: pl.DataFrame, subject: str) -> Measures:
        rows = table.drop("paper", "ours")
        is_length = pl.col("quantity").str.contains("put p")
        return {
            "heavy-mixture-lengths": each(
                rows, "ours_to_paper_ratio", is_length, pl.col("row").str.ends_with("-heavy")
            ),
            "slos-follow-the-rule": each(rows, "ours_to_paper_ratio", pl.col("table") == _SLOS),
        }


def _deployments(setup: Setup, experiments: dict[str, Experiment]) -> Iterator[Entry]:
    for model, experiment in experiments.items():
        scenario, deployment, attention = (
            experiment.scenario,
            experiment.deployment,
            load_model(model).groups[0].attention,
        )
        ours = {
            "weights": deployment.weights,
            **{name: getattr(scenario, name) for name in ("kv_dtype", "hardware", "tensor_parallel")},
            "attention": attention.label,
            "KV bytes a token": round(deployment.kv_bytes_per_token),
            "KV tokens in HBM": deployment.hbm_tokens,
        }
        reported = catalog.shipped("paper")["deployments"].get(model, {})
        yield from ((_DEPLOYMENTS, setup.model_label(model), name, reported.get(name), ours[name]) for name in ours)


def _traces(setup: Setup, traces: dict[str, Trace]) -> Iterator[Entry]:
    paper = catalog.shipped("paper")
    for name, trace in traces.items():
        label, reported = setup.trace_label(name), {**paper["classes"], **paper["mixtures"]}.get(name, {})
        yield _TRACES, label, "requests", reported.get("requests"), len(trace)
        if trace.duration_s:
            qps = reported["requests"] / paper["duration_s"] if reported else None
            yield _TRACES, label, "QPS", qps, len(trace) / trace.duration_s
        for side, tokens in (("input", trace.input_tokens), ("output", trace.output_tokens)):
            for rank, theirs in zip(_RANKS, reported.get(side, [None] * len(_RANKS)), strict=True):
                yield _TRACES, label, f"{side} p{rank}", theirs, round(np.percentile(tokens, rank))


def _slos(setup: Setup, experiments: dict[str, Experiment], traces: dict[str, Trace]) -> Iterator[Entry]:
    """What section V-A's rule gives on our profile, for each class as the first trace that has it has it."""
    prompts: dict[str, Any] = {}
    for trace in traces.values():
        for position, class_name in enumerate(trace.class_names):
            prompts.setdefault(class_name, trace.input_tokens[trace.class_index == position])
    for model, experiment in experiments.items():
        state = experiment.new_policy_state()
        label, reported = setup.model_label(model), catalog.shipped("paper")["slos"].get(model, {"ttft_s": {}})
        derived = {name: derived_targets(tokens, state) for name, tokens in prompts.items()}
        for name, targets in derived.items():
            yield _SLOS, label, f"TTFT (s), {name}", reported["ttft_s"].get(name), targets.ttft_s
        yield _SLOS, label, "TPOT (s)", reported.get("tpot_s"), max(targets.tpot_s for targets in derived.values())
