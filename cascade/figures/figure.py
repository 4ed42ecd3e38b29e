"""One figure of the paper or one study beyond it, and what it rests on, in words."""

import platform
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import polars as pl

import cascade
from cascade import catalog, storage
from cascade.charts import labels as numbers
from cascade.charts import marks, rendering
from cascade.charts.labels import STAND_IN
from cascade.charts.tables import Listing, as_csv, as_latex, list_numbers, page_of_numbers
from cascade.errors import printable, unknown_name
from cascade.figures import claims, coverage
from cascade.figures.operating_point import clusters, loads, paper_violation_rate
from cascade.figures.recipe import STUDY, Recipe, span
from cascade.figures.recipes import RECIPES
from cascade.figures.setup import Setup
from cascade.profiles.deployment import deploy

FORMAT_VERSION = 1

_LIBRARIES = ("numba", "numpy", "polars", "altair")
_LOAD_OF_POINT = {
    "matched": "at a load matched to the paper's FCFS violation rate",
    "as-stated": "at the as-stated load of each trace",
}
_QUICK_STUDY_DURATION_S = 300  # a study has many times the runs of a figure


class Figure:
    """One figure of the paper, or one study beyond it, with its chart, its numbers and its conclusion.

    Creating it runs the simulations that it needs, or finds them in the cache. In a notebook it shows what it rests
    on: the traces, the deployment and the load. A list may also be given as names with commas between them.

    Args:
        name: The name of its notebook, such as `fig14_load`, `tables` or `study_ablation`.
        **parameters: Those of its notebook. `models`, `traces` and `policies` are lists, and the first policy is the
            baseline of every ratio. `operating_point` is `matched`, the load calibrated to the paper's FCFS violation
            rate, or `as-stated`, each trace's own rate. `seeds` is a count or a list. `quick` plays only the start of
            each trace. `backend` is `native` or `vidur`. `overrides` maps other `Scenario` fields to their values.
            `scheduler` is the address of a Dask scheduler.
    """

    def __init__(self, /, name: str, **parameters: Any) -> None:
        if name not in RECIPES:
            raise unknown_name("figure", name, RECIPES)
        self.name, self._recipe = name, RECIPES[name]
        self._setup = _fitted(Setup.checked(parameters), self._recipe)
        self._numbers = self._recipe.tabulate(self._setup)

    def __repr__(self) -> str:
        return repr(Listing((), list(self._setting.items())))

    def _repr_html_(self) -> str:
        return Listing((), list(self._setting.items()))._repr_html_()

    @property
    def table(self) -> pl.DataFrame:
        """A Polars table of means over the seeds. Columns that end in `_low` and `_high` bound their 95% intervals."""
        return self._numbers.table

    @property
    def numbers(self) -> Listing:
        """The same table formatted for reading, with units, and with the intervals in brackets."""
        return list_numbers(self.table)

    @cached_property
    def chart(self) -> marks.Chart:
        """The Altair chart, whose subtitle says what it rests on."""
        subtitle = _subtitle(self._setup, self._recipe)
        return marks.finished(self._recipe.draw(self._numbers, self._setup), self._recipe.title, subtitle)

    @property
    def conclusion(self) -> str:
        """A few sentences that sum up the table, computed from its numbers."""
        return self._recipe.conclude(self.table, self._setup)

    @property
    def claims(self) -> Listing:
        """The paper's claims about this figure, judged at both operating points. This runs the other point too."""

        def row(entry: claims.Entry) -> list[str]:
            literal = "{ours}: {verdict}".format(**entry["cascade_literal"]) if entry["cascade_literal"] else "–"
            texts = [entry[key] for key in ("claim", "operating_point", "paper", "ours", "verdict")]
            return [*texts, literal, entry["why"] or ""]

        header = ("Claim", "Operating point", "Paper", "Ours", "Verdict", "cascade-literal", "Why")
        return Listing(
            header, list(map(row, self._entries)), "The paper's text makes no numeric claim about these runs."
        )

    def save(self, folder: storage.PathLike) -> None:
        """Write the chart as PNG, SVG and PDF, the numbers as CSV and LaTeX, and the rest as JSON, under its name."""
        spec = rendering.specification(self.chart)
        files = {".png": rendering.as_png(spec), ".svg": rendering.as_svg(spec), ".csv": self._csv(self.table)}
        rests_on = [self._recipe.title, *self._setting.values()]
        files |= {".pdf": rendering.as_pdf(spec), ".tex": as_latex(page_of_numbers(self.table, rests_on))}
        if self._numbers.points is not None:
            files["_points.csv"] = self._csv(self._numbers.points)
        versions = {"cascade": cascade.__version__, **{name: metadata.version(name) for name in _LIBRARIES}}
        manifest = {
            "format_version": FORMAT_VERSION,
            "figure": self.name,
            "title": self._recipe.title,
            "setting": self._setting,
            "conclusion": self.conclusion,
            "claims": self._entries,
            "versions": {**versions, "python": platform.python_version()},
        }
        for ending, content in files.items():
            storage.write_atomically(Path(folder, self.name + ending), content)
        storage.write_json(Path(folder, f"{self.name}.json"), manifest)

    @cached_property
    def _setting(self) -> dict[str, str]:
        return _describe(self._setup, self._recipe)

    @cached_property
    def _entries(self) -> list[dict[str, Any]]:
        return claims.judge(self._recipe, self._setup)

    def _csv(self, table: pl.DataFrame) -> bytes:
        """Each row says what it rests on, since a table travels without its page."""
        synthetic = [self._setup.trace_label(trace) for trace in self._setup.traces if self._setup.is_synthetic(trace)]
        origin = {"stand_in": pl.col("trace").is_in(synthetic) if "trace" in table else pl.lit(bool(synthetic))}
        if self._recipe.has_operating_point:
            point = {} if self._recipe.own_load else {"operating_point": pl.lit(self._setup.operating_point)}
            origin |= {**point, "quick": pl.lit(self._setup.quick)}
        if self._setup.is_on_vidur:
            origin["backend"] = pl.lit(self._setup.backend)
        rounded = table.with_columns(pl.col(pl.Float64).round_sig_figs(5), **origin)
        return as_csv(rounded)


def _fitted(setup: Setup, recipe: Recipe) -> Setup:
    if not recipe.has_operating_point:  # it simulates next to nothing, so it needs no short window
        return setup.model_copy(update={"backend": "native"})
    if recipe.name.startswith(STUDY) and setup.quick and not setup.is_on_vidur:
        setup = setup.model_copy(update={"overrides": {"duration_s": _QUICK_STUDY_DURATION_S, **setup.overrides}})
    return recipe.adapt(setup)


def _describe(setup: Setup, recipe: Recipe) -> dict[str, str]:
    scenario = setup.scenario(setup.models[0], setup.traces[0])
    deployments = [deploy(setup.scenario(model, setup.traces[0])) for model in setup.models]
    weights = " or ".join(dict.fromkeys(each.weights for each in deployments))
    changed = ", ".join(f"{name}={value}" for name, value in setup.overrides.items())
    lines = {
        "Traces": f"{_traces(setup)}.",
        "Deployment": (
            f"{', '.join(map(setup.model_label, setup.models))} on {scenario.hardware} at "
            f"{numbers.parallelism(scenario)}, with {weights} weights, {scenario.kv_dtype} KV, "
            f"chunks of {scenario.chunk_size} and batches of {scenario.max_batch_size}."
            + (f" Overrides: {changed}." if changed else "")
        ),
        "Assumed figures": f"{', '.join(deployments[0].assumed) or 'none'}.",
        "Operating point": "The load has no effect on this page.",
    }
    if recipe.has_operating_point:
        own = recipe.own_clusters(setup)
        lines |= {
            "Operating point": "It has no effect on this page." if own else _operating_point(setup, recipe),
            "Instances and loads": own or _instances(setup),
            "Runs": f"{_runs(setup, recipe)}.",
            **coverage.in_full(setup, recipe),
        }
    if setup.is_on_vidur:
        lines["Backend"] = (
            "Vidur, which is slow, and so plays only a window of each trace, with cold caches. "
            "The operating point was found on the same window by the native engine."
        )
    return {name: printable(text) for name, text in lines.items()}


def _subtitle(setup: Setup, recipe: Recipe) -> list[str]:
    """Enough for a picture to stand alone."""
    scenario = setup.scenario(setup.models[0], setup.traces[0])
    model = f"{setup.model_label(setup.models[0])} on " if len(setup.models) == 1 else ""
    traces = recipe.use_of_traces + _traces(setup, most_named=2)
    first = printable(f"{traces}. Simulated: {model}{scenario.hardware}")
    assumed = deploy(scenario).assumed
    example = ", such as the NVMe speed," if "nvme_gb_per_s" in assumed else ""
    caveat = f"Some hardware figures{example} are assumed." if assumed else ""
    if not recipe.has_operating_point:
        return [f"{first}.", caveat]
    load, runs = recipe.own_load or _load_in_words(setup), _runs(setup, recipe)
    return [f"{first}, {load}.", f"{runs}. {caveat}", coverage.in_brief(setup, recipe)]


def _load_in_words(setup: Setup) -> str:
    factors = span(pl.Series([cluster.load for cluster in clusters(setup).values()]), "{:.3g}×".format)
    return f"{_LOAD_OF_POINT[setup.operating_point]} (load factor {factors})"


def _traces(setup: Setup, most_named: int = 100) -> str:
    by_kind: dict[str, list[str]] = {}
    for trace in setup.traces:
        by_kind.setdefault(_kind(setup, trace), []).append(setup.trace_label(trace))
    return "; ".join(
        f"{', '.join(names) if len(names) <= most_named else f'{len(names)} traces'} ({kind}{'s' * (len(names) > 1)})"
        for kind, names in by_kind.items()
    )


def _kind(setup: Setup, trace: str) -> str:
    if setup.is_synthetic(trace):
        return STAND_IN
    if trace not in catalog.trace_names():
        return "recorded trace" if trace in catalog.public_trace_names() else "trace file"
    return "recorded Qwen-Bailian trace" if setup.paper_traces == catalog.BAILIAN else "file-based workload"


def _operating_point(setup: Setup, recipe: Recipe) -> str:
    if recipe.own_load:
        return f"It only sizes the clusters and gives each search its first load. The runs are {recipe.own_load}."
    found = "; ".join(
        f"{setup.model_label(model)} {load.factor:g}× "
        f"({numbers.percent(load.fcfs_violation_rate)} of {setup.trace_label(trace)})"
        for (model, trace), load in loads(setup).items()
    )
    if setup.operating_point == "as-stated":
        return f"as-stated: every trace at its own rate. The load factors, with FCFS's violation rates, are: {found}."
    return (
        f"matched: the load is calibrated to the paper's FCFS violation rate of about {paper_violation_rate():.0%}. "
        f"The load factors, with FCFS's violation rates, are: {found}. "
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


def _runs(setup: Setup, recipe: Recipe) -> str:
    duration_s = setup.scenario(setup.models[0], setup.traces[0]).duration_s
    window = recipe.own_window(setup) or (
        "Whole traces"
        if duration_s is None
        else f"{'Quick: the' if setup.quick else 'The'} first {duration_s:,g} s of each trace"
    )
    window += ", on Vidur" if setup.is_on_vidur else ""
    seeds = max(map(setup.seeds_for, setup.traces), key=len)
    if len(seeds) == 1:
        return f"{window}; one run for each point, so no intervals"
    if min(seeds) < 0:
        return f"{window}; 95% intervals from {len(seeds) - 1} resamples of each recorded trace"
    return f"{window}; means of {len(seeds)} seeds, with 95% intervals"
