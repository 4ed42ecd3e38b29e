"""What a figure rests on, in words."""

import polars as pl

from cascade import catalog
from cascade.charts import labels as numbers
from cascade.charts.labels import STAND_IN
from cascade.errors import printable
from cascade.figures.operating_point import clusters, loads, paper_violation_rate
from cascade.figures.recipe import Recipe, span
from cascade.figures.setup import Setup
from cascade.profiles.deployment import deploy


def describe(setup: Setup, recipe: Recipe) -> dict[str, str]:
    scenario = setup.scenario(setup.models[0], setup.traces[0])
    deployment = deploy(scenario)
    changed = ", ".join(f"{name}={value}" for name, value in setup.overrides.items())
    lines = {
        "Traces": f"{_traces(setup)}.",
        "Deployment": (
            f"{', '.join(map(setup.model_label, setup.models))} on {scenario.hardware} at "
            f"TP{scenario.tensor_parallel}, with {deployment.weights} weights, {scenario.kv_dtype} KV, "
            f"chunks of {scenario.chunk_size} and batches of {scenario.max_batch_size}."
            + (f" Overrides: {changed}." if changed else "")
        ),
        "Assumed figures": f"{', '.join(deployment.assumed) or 'none'}.",
        "Operating point": "It does not bear on this page.",
    }
    if recipe.HAS_OPERATING_POINT:
        lines |= {
            "Operating point": _operating_point(setup, recipe),
            "Instances and loads": _instances(setup),
            "Runs": f"{_runs(setup)}.",
        }
    if setup.is_on_vidur:
        lines["Backend"] = (
            "Vidur, which is slow, and so plays only a window of each trace, with cold caches. "
            "The operating point was found on the same window by the native engine."
        )
    return {name: printable(text) for name, text in lines.items()}


def subtitle(setup: Setup, recipe: Recipe) -> list[str]:
    """Enough for a picture to stand alone."""
    scenario = setup.scenario(setup.models[0], setup.traces[0])
    model = f"{setup.model_label(setup.models[0])} on " if len(setup.models) == 1 else ""
    traces = getattr(recipe, "USE_OF_TRACES", "") + _traces(setup, most_named=2)
    first = printable(f"{traces}. Simulated: {model}{scenario.hardware}")
    assumed = deploy(scenario).assumed
    example = ", such as the NVMe speed," if "nvme_gb_per_s" in assumed else ""
    caveat = f"Some hardware figures{example} are assumed." if assumed else ""
    if not recipe.HAS_OPERATING_POINT:
        return [f"{first}.", caveat]
    factors = span(pl.Series([cluster.load for cluster in clusters(setup).values()]), "{:.3g}×".format)
    point = getattr(recipe, "OWN_LOAD", f"at the {setup.operating_point} operating point (load factor {factors})")
    return [f"{first}, {point}.", f"{_runs(setup)}. {caveat}"]


def _traces(setup: Setup, most_named: int = 100) -> str:
    by_kind: dict[str, list[str]] = {}
    for trace in setup.traces:
        by_kind.setdefault(_kind(setup, trace), []).append(setup.trace_label(trace))
    return "; ".join(
        f"{', '.join(names) if len(names) <= most_named else f'{len(names)} traces'} ({kind}{'s' * (len(names) > 1)})"
        for kind, names in by_kind.items()
    )


def _kind(setup: Setup, trace: str) -> str:
    if setup.is_stand_in(trace):
        return STAND_IN
    if trace not in catalog.trace_names():
        return "recorded trace" if trace in catalog.public_trace_names() else "trace file"
    return "recorded Qwen-Bailian trace" if setup.paper_traces == catalog.BAILIAN else "file-based workload"


def _operating_point(setup: Setup, recipe: Recipe) -> str:
    if hasattr(recipe, "OWN_LOAD"):
        return f"It only sizes the clusters and starts the searches. The runs are {recipe.OWN_LOAD}."
    found = "; ".join(
        f"{setup.model_label(model)} {load.factor:g}× "
        f"({numbers.percent(load.fcfs_violation_rate)} of {setup.trace_label(trace)})"
        for (model, trace), load in loads(setup).items()
    )
    if setup.operating_point == "as-stated":
        return f"as-stated: every trace at its own rate. The load, and what FCFS violates: {found}."
    return (
        f"matched: the load at which FCFS violates about {paper_violation_rate():.0%}, as in the paper: {found}. "
        "A goodput ratio at this point is largely set by that choice."
    )


def _instances(setup: Setup) -> str:
    placed = clusters(setup)

    def sizes(model: str) -> str:
        return ", ".join(
            f"{placed[model, trace].instances} at {placed[model, trace].load:g}×" for trace in setup.traces
        )

    listed = "; ".join(f"{setup.model_label(model)}: {sizes(model)}" for model in setup.models)
    return f"{listed}{' (in the order of the traces)' if len(setup.traces) > 1 else ''}."


def _runs(setup: Setup) -> str:
    duration_s = setup.scenario(setup.models[0], setup.traces[0]).duration_s
    window = (
        "Whole traces"
        if duration_s is None
        else f"{'Quick: the' if setup.quick else 'The'} first {duration_s:,g} s of each trace"
    )
    window += ", on Vidur" if setup.is_on_vidur else ""
    seeds = max(map(setup.seeds_for, setup.traces), key=len)
    if len(seeds) == 1:
        return f"{window}; one run a point, so no intervals"
    return f"{window}; means of {len(seeds)} seeds, with 95% intervals"
