"""One figure of the paper, regenerated; or one study that goes beyond it."""

import platform
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import polars as pl

import cascade
from cascade import storage
from cascade.charts import marks as plotting
from cascade.charts import rendering
from cascade.charts.listing import Listing, as_csv, list_numbers
from cascade.figures import claims, setting
from cascade.figures.recipe import STUDY, Recipe, load_recipe
from cascade.figures.setup import Setup

FORMAT_VERSION = 1

_LIBRARIES = ("numba", "numpy", "polars", "altair")
_QUICK_STUDY_DURATION_S = 300  # a study has many times the runs of a figure


class Figure:
    """Runs what the named figure needs, or finds it in the cache. The parameters are those of its notebook."""

    def __init__(self, name: str, **parameters: Any) -> None:
        self.name = name
        self._recipe = load_recipe(name)
        self._setup = _fitted(Setup.checked(parameters), name, self._recipe)
        self._numbers = self._recipe.tabulate(self._setup)

    def __repr__(self) -> str:
        return repr(Listing((), list(self._setting.items())))

    def _repr_html_(self) -> str:
        return Listing((), list(self._setting.items()))._repr_html_()

    @property
    def table(self) -> pl.DataFrame:
        """Means over the seeds. The columns that end in `_low` and `_high` bound their 95% intervals."""
        return self._numbers.table

    @property
    def numbers(self) -> Listing:
        """The table, to read."""
        return list_numbers(self.table)

    @cached_property
    def chart(self) -> plotting.Chart:
        subtitle = setting.subtitle(self._setup, self._recipe)
        return plotting.finished(self._recipe.draw(self._numbers, self._setup), self._recipe.TITLE, subtitle)

    @property
    def conclusion(self) -> str:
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
            header, list(map(row, self._entries)), "The paper's text has no number of its own for these runs."
        )

    def save(self, folder: storage.PathLike) -> None:
        """Write the chart as PNG and SVG, the numbers as CSV, and the rest as JSON, all named after the figure."""
        spec = rendering.specification(self.chart)
        files = {".png": rendering.as_png(spec), ".svg": rendering.as_svg(spec), ".csv": self._csv(self.table)}
        if self._numbers.points is not None:
            files["_points.csv"] = self._csv(self._numbers.points)
        versions = {"cascade": cascade.__version__, **{name: metadata.version(name) for name in _LIBRARIES}}
        manifest = {
            "format_version": FORMAT_VERSION,
            "figure": self.name,
            "title": self._recipe.TITLE,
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
        return setting.describe(self._setup, self._recipe)

    @cached_property
    def _entries(self) -> list[dict[str, Any]]:
        return claims.judge(self.name, self._recipe, self._setup)

    def _csv(self, table: pl.DataFrame) -> bytes:
        """Each row says what it rests on, since a table travels without its page."""
        stand_ins = [self._setup.trace_label(trace) for trace in self._setup.traces if self._setup.is_stand_in(trace)]
        origin = {"stand_in": pl.col("trace").is_in(stand_ins) if "trace" in table else pl.lit(bool(stand_ins))}
        if self._recipe.HAS_OPERATING_POINT:
            point = (
                {} if hasattr(self._recipe, "OWN_LOAD") else {"operating_point": pl.lit(self._setup.operating_point)}
            )
            origin |= {**point, "quick": pl.lit(self._setup.quick)}
        if self._setup.is_on_vidur:
            origin["backend"] = pl.lit(self._setup.backend)
        rounded = table.with_columns(pl.col(pl.Float64).round_sig_figs(5), **origin)
        return as_csv(rounded)


def _fitted(setup: Setup, name: str, recipe: Recipe) -> Setup:
    if not recipe.HAS_OPERATING_POINT:  # it simulates next to nothing, so it needs no short window
        return setup.model_copy(update={"backend": "native"})
    if name.startswith(STUDY) and setup.quick and not setup.is_on_vidur:
        setup = setup.model_copy(update={"overrides": {"duration_s": _QUICK_STUDY_DURATION_S, **setup.overrides}})
    return recipe.adapt(setup) if hasattr(recipe, "adapt") else setup
