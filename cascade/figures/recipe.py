"""What each figure provides, and the pieces from which the figures build their sentences and measures."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import polars as pl

from cascade.charts.labels import percent
from cascade.charts.marks import Chart
from cascade.figures.setup import Setup

QWEN, LLAMA_405B = "qwen2.5-72b-mha", "llama3-405b"
IS_BLIND = pl.col("policy").is_in(["fcfs", "edf"])  # to a prompt's length; the paper speaks of them together
IS_QWEN = pl.col("model") == QWEN

USUAL_TARGETS = "the paper's Table III, or derived where it has none"
STUDY = "study_"  # begins the name of a page that goes beyond the paper

Measures = dict[str, pl.DataFrame]  # by claim: a `value` column, and text columns that say where each is from


class Numbers(NamedTuple):
    table: pl.DataFrame
    points: pl.DataFrame | None = None  # what is drawn, where that is too long to read


class Recipe(ABC):
    """How one figure or study is computed, drawn and summed up."""

    name: str  # of its notebook, and of its files
    title: str
    has_operating_point = True
    use_of_traces = ""  # begins the subtitle, where the traces are not simply played
    own_load: str | None = None  # for the subtitle, where the runs are not at the operating point
    own_targets: str | None = None  # in words, where they are not those of the operating point's clusters

    def adapt(self, setup: Setup) -> Setup:
        """The setup to run, given the one that was asked for."""
        return setup

    def own_clusters(self, setup: Setup) -> str | None:
        """In words, if it does not take its sizes and loads from the operating point."""
        return None

    def own_window(self, setup: Setup) -> str | None:
        """In words, if `duration_s` does not say how much of each trace it plays."""
        return None

    @abstractmethod
    def tabulate(self, setup: Setup) -> Numbers: ...

    @abstractmethod
    def draw(self, numbers: Numbers, setup: Setup) -> Chart: ...

    @abstractmethod
    def conclude(self, table: pl.DataFrame, setup: Setup) -> str: ...

    def measure(self, table: pl.DataFrame, subject: str) -> Measures:
        """Our values for the claims that data/claims.yaml lists under `name`, with `subject` in Cascade's place."""
        return {}

    def share_played(self, table: pl.DataFrame) -> float:
        """Of the requests behind the paper's counts, for a figure that has claims of counts."""
        return 1.0


def each(table: pl.DataFrame, value: str | pl.Expr, *conditions: pl.Expr, **equal: object) -> pl.DataFrame:
    """One value for each of the chosen rows; and if it is a column's, its interval."""
    ends = {end: f"{value}_{end}" for end in ("low", "high") if isinstance(value, str) and f"{value}_{end}" in table}
    return table.filter(True, *conditions, **equal).select(pl.col(pl.String), value=value, **ends)


def overall(table: pl.DataFrame, value: pl.Expr, *conditions: pl.Expr, **equal: object) -> pl.DataFrame:
    """One value for all of them, or none if there are none."""
    rows = table.filter(True, *conditions, **equal)
    return rows.select(value=value).head(len(rows))


def leads(table: pl.DataFrame, subject: str, score: pl.Expr, *within: str) -> pl.DataFrame:
    """The share of groups in which none of the paper's other three policies scores higher."""
    rivals = pl.col("policy").is_in(["fcfs", "edf", "sjf", "cascade"]) & (pl.col("policy") != subject.split("-")[0])
    is_best = score >= score.filter(rivals).max().over(within)
    return overall(table.with_columns(is_best=is_best), pl.mean("is_best"), policy=subject)


def span(values: pl.Series, show: Callable[[float], str] = percent) -> str:
    known = values.drop_nulls().sort()
    return " to ".join(dict.fromkeys([show(known[0]), show(known[-1])])) if len(known) else "undefined"


def by_policy(table: pl.DataFrame, column: str | pl.Expr, show: Callable[[float], str] = percent) -> str:
    """As in "50% to 70% under fcfs; 3% under cascade"."""
    parts = table.select("policy", value=column).partition_by("policy", as_dict=True)
    return "; ".join(f"{span(part['value'], show)} under {policy}" for (policy,), part in parts.items())
