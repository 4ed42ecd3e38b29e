"""The study of one pool against two, on the same GPUs."""

import itertools
from typing import NamedTuple

import altair as alt
import polars as pl

from cascade import catalog
from cascade.charts import marks
from cascade.charts.labels import duration, ratio
from cascade.charts.marks import Chart
from cascade.figures import agents
from cascade.figures.recipe import USUAL_TARGETS, Numbers, Recipe, span
from cascade.figures.runs import over_seeds
from cascade.figures.setup import Setup, draw_of
from cascade.result import Find
from cascade.runs.rules import SERVICE
from cascade.runs.search import NEAR, Question, bracket, edge
from cascade.runs.splits import splits_of
from cascade.runs.sweep import with_targets_of
from cascade.runs.trials import Steps, carried_out, side_by_side, tried
from cascade.scenario import Scenario

_TPOT_TARGETS_S = (0.05, 0.015)
_CHUNK_SIZES = (2048, 512, 8192)  # the first is where each search starts
_LOCAL_RULES = ("threshold", "budget")
_SERVER = {"max_batch_size": 512, "async_scheduling": True, "serving_overheads": True, "cudagraph_tokens": 1024}
_ROUTERS = {"default_router": "load-aware", "decode_router": "load-aware"}
_AGENTS_TTFT_S = 60
_CASE = ("model", "trace", "tpot_target")


class _Point(NamedTuple):
    policy: str  # with its rule for local prefill
    prefill_instances: int
    seed: int


class _Answer(NamedTuple):
    capacity: float | None
    chunk_size: int


class Disaggregation(Recipe):
    name = "study_disaggregation"
    title = "Study. The same GPUs together, or as a prefill pool and a decode pool?"
    own_load = "at each layout's service capacity"
    own_targets = (
        f"TPOT targets are as shown. TTFT targets: {_AGENTS_TTFT_S} s for agents, and otherwise {USUAL_TARGETS}."
    )

    def adapt(self, setup: Setup) -> Setup:
        usual = {**_SERVER, **_ROUTERS, "instances": 3 if setup.quick else 8, "chunk_size": _CHUNK_SIZES[0]}
        return setup.model_copy(update={"overrides": usual | setup.overrides, "backend": "native"})

    def own_clusters(self, setup: Setup) -> str:
        return (
            f"{setup.overrides['instances']} instances in all, and at most {agents.MOST_INSTANCES} for the agents. "
            "Each layout gets the best chunk size of "
            f"{', '.join(map(str, sorted(_CHUNK_SIZES)))}. The capacity of a trace is a load; that of sessions is how "
            f"many are under way, over {agents.run_s(setup):,g} s. The agents' TTFT target is {_AGENTS_TTFT_S} s, "
            f"and their sessions that outgrow {agents.MOST_TOKENS:,} tokens are left out."
        )

    def tabulate(self, setup: Setup) -> Numbers:
        rows = [
            {"model": setup.model_label(model), "trace": setup.trace_label(trace)}
            | {"tpot_target": f"TPOT {duration(tpot_s)}", **point._asdict(), **answer._asdict()}
            for model, trace, tpot_s in itertools.product(setup.models, setup.traces, _TPOT_TARGETS_S)
            for point, answer in _capacities(setup, _together(setup, model, trace, tpot_s), trace).items()
        ]
        capacity = pl.col("capacity").fill_null(0)
        reference = capacity.filter(policy=setup.baseline, prefill_instances=0).first().over(*_CASE, "seed")
        table = pl.DataFrame(rows, schema_overrides={"capacity": pl.Float64})
        table = table.with_columns(capacity, capacity_ratio=pl.when(reference > 0).then(capacity / reference))
        keys = [*_CASE, "policy", "prefill_instances"]
        chunks = table.select(*keys, "chunk_size").unique(keys, keep="first")
        return Numbers(over_seeds(table, keys, "capacity", "capacity_ratio").join(chunks, keys, maintain_order="left"))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        series = numbers.table["policy"].unique(maintain_order=True).to_list()
        x = alt.X("prefill_instances:O", title="Prefill instances (0 is together)", axis=alt.Axis(labelAngle=0))
        y = marks.times(f"Capacity ÷ {setup.baseline} together")
        split = marks.lines(x, "capacity_ratio", y, series).transform_filter("datum.prefill_instances > 0")
        together = marks.dots(x, "capacity_ratio", y, series).transform_filter(prefill_instances=0)
        table = numbers.table.with_columns(workload=pl.format("{}, {}", "trace", "tpot_target"))
        layers = alt.layer(marks.level(1), split, together)
        return alt.vconcat(marks.panels(layers, table, "workload", 215, 170, down=("model",)))

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        def best(policy: str, *, is_split: bool) -> pl.Expr:
            is_chosen = (pl.col("policy") == policy) & ((pl.col("prefill_instances") > 0) == is_split)
            return pl.col("capacity").filter(is_chosen).max()

        def gains(top: pl.Expr, bottom: pl.Expr, rows: pl.DataFrame = table) -> str:
            return span(rows.group_by(_CASE).agg(gain=pl.when(bottom > 0).then(top / bottom))["gain"], ratio)

        baseline, subject = setup.baseline, setup.subject
        one, two = best(baseline, is_split=False), best(baseline, is_split=True)
        cases = table.partition_by("trace", "tpot_target", as_dict=True)
        splits = (f"{gains(two, one, rows)} on {trace} at {target}" for (trace, target), rows in cases.items())
        ours = best(subject, is_split=True)
        rules = (f"{gains(best(f'{subject}+{rule}', is_split=True), ours)} by the {rule} rule" for rule in _LOCAL_RULES)
        return (
            f"Under {baseline}, the best split has this much of one pool's capacity: {'; '.join(splits)}. "
            f"Against {baseline}, {subject} has {gains(best(subject, is_split=False), one)} on one pool, and "
            f"{gains(ours, two)} on two. Prefilling locally multiplies that by {', and '.join(rules)}."
        )


def _together(setup: Setup, model: str, trace: str, tpot_s: float) -> Scenario:
    scenario = agents.with_clients(setup, setup.scenario(model, trace))
    default = {"tpot_s": tpot_s} | ({"ttft_s": _AGENTS_TTFT_S} if trace == catalog.AGENTIC else {})
    slo = {name: targets.model_dump(exclude={"tpot_s"}, exclude_none=True) for name, targets in scenario.slo.items()}
    return scenario.replace(slo={**slo, "default": default | slo.get("default", {})})


def _capacities(setup: Setup, together: Scenario, trace: str) -> dict[_Point, _Answer]:
    find: Find = "concurrency" if together.concurrency else "load"
    layouts = [together.replace(decode_router="least-loaded"), *splits_of(together)]
    series = {name: {"policy": name} for name in setup.policies}
    series |= {f"{setup.subject}+{rule}": {"policy": setup.subject, "local_prefill": rule} for rule in _LOCAL_RULES}
    starts = {
        _Point(name, layout.prefill_instances, seed): agents.within_context(
            layout.replace(**fields, **draw_of(seed)), trace
        )
        for (name, fields), layout, seed in itertools.product(series.items(), layouts, setup.seeds_for(trace))
        if layout.prefill_instances or "local_prefill" not in fields
    }
    searches = {point: _at_best_chunk(start, together, Question(find, SERVICE)) for point, start in starts.items()}
    return carried_out(side_by_side(searches), scheduler=setup.scheduler)


def _at_best_chunk(start: Scenario, together: Scenario, question: Question) -> Steps[_Answer]:
    """Another chunk size is searched only if it passes at the best capacity so far."""
    best = _Answer(None, start.chunk_size)
    for size in dict.fromkeys([start.chunk_size, *(size for size in _CHUNK_SIZES if size >= start.max_batch_size)]):
        so_far = {question.find: best.capacity} if best.capacity else {}
        (hopeful,) = with_targets_of(together, [start.replace(chunk_size=size, **so_far)])
        is_first = size == start.chunk_size
        if is_first or not (yield from tried([hopeful], SERVICE))[0].shortfall:
            passed, _ = bracket((yield from edge(hopeful, question, 2 if is_first else NEAR)), question.find)
            best = _Answer(passed, size) if (passed or 0) > (best.capacity or 0) else best
    return best
