"""The paper's numeric claims, judged by one rule."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import polars as pl

from cascade import catalog
from cascade.charts import labels as numbers
from cascade.figures.operating_point import loads, paper_violation_rate
from cascade.figures.recipe import Recipe, span
from cascade.figures.setup import OPERATING_POINTS, Setup

_LITERAL = "cascade-literal"
_VERDICTS = ("holds", "partly", "differs")

Entry = dict[str, Any]


class _Unit(NamedTuple):
    show: Callable[[float], str]
    close: float  # the margins around the paper's value
    wide: float
    is_factor: bool  # else they are differences


_UNITS = {
    "rate": _Unit(numbers.percent, 0.05, 0.15, is_factor=False),
    "index": _Unit(numbers.index, 0.01, 0.05, is_factor=False),
    "ratio": _Unit(numbers.ratio, 1.2, 1.5, is_factor=True),
    "seconds": _Unit(numbers.duration, 2, 5, is_factor=True),
    "count": _Unit(numbers.count, 2, 5, is_factor=True),
    "of_target": _Unit(lambda value: f"{numbers.ratio(value)} SLO", 1, 1.5, is_factor=True),
}

RULE = (
    "A claim has one or more values of ours, one for each model, trace or bin that it speaks of, each a mean over the "
    "seeds. It holds if every value is within the close margin of the paper's. It holds partly if half of them are, or "
    "if all are within the wide margin. Otherwise it differs. A claim of Cascade's benefit also holds if we do better. "
    "The margins, close and wide, are {rate.close:.0%} and {rate.wide:.0%} (as points) for rates; {index.close} and "
    "{index.wide} for Jain's index; factors of {ratio.close} and {ratio.wide} for ratios; factors of {seconds.close} "
    "and {seconds.wide} for times and counts, which the paper draws on logarithmic axes; and none and a factor of "
    "{of_target.wide} for which side of an SLO a time falls on."
).format(**_UNITS)


def judge(recipe: Recipe, setup: Setup) -> list[Entry]:
    """An entry for each of the figure's claims at each operating point, but for those that the setup does not touch."""
    claims, policies = catalog.shipped("claims").get(recipe.name, {}), (*catalog.PAPER_POLICIES, _LITERAL)
    setups = {
        point: setup.model_copy(update={"operating_point": point, "policies": policies}) for point in OPERATING_POINTS
    }
    ours, literal = {}, {}
    for point, at_point in setups.items() if claims else ():
        table = recipe.tabulate(at_point).table
        ours[point], literal[point] = recipe.measure(table, "cascade"), recipe.measure(table, _LITERAL)

    entries = []
    for (key, claim), point in itertools.product(claims.items(), OPERATING_POINTS):
        values, as_printed = _known(ours[point][key]), _known(literal[point][key])
        if not values.is_empty():
            entries.append(
                {
                    "id": key,
                    "figure": recipe.name,
                    "operating_point": point,
                    "claim": claim["claim"],
                    "paper": _describe_paper(claim),
                    **_score(values, claim),
                    "cascade_literal": _score(as_printed, claim)
                    if claim.get("of_cascade") and len(as_printed)
                    else None,
                    "why": _why(claim, values, _known(ours["matched"][key]), setups[point]),
                    "stand_in": setup.has_synthetic_traces,
                    "quick": setup.quick or setup.is_on_vidur,
                }
            )
    return entries


def verdict(values: Sequence[float], claim: Entry) -> str:
    unit = _UNITS[claim["unit"]]
    misses = [_miss(value, claim) for value in values]
    close = sum(miss <= unit.close + 1e-9 for miss in misses)
    if close == len(misses):
        return "holds"
    return "partly" if 2 * close >= len(misses) or max(misses) <= unit.wide + 1e-9 else "differs"


def _bounds(claim: Entry) -> tuple[float, float]:
    least, most = claim.get("between") or [claim.get("about")] * 2
    return claim.get("at_least", least or -math.inf), claim.get("at_most", most or math.inf)


def _miss(value: float, claim: Entry) -> float:
    """How far the value is from the nearest that the claim allows, as a factor or as a difference."""
    least, most = _bounds(claim)
    smaller, larger = sorted([value, min(max(value, least), most)])
    if not _UNITS[claim["unit"]].is_factor:
        return larger - smaller
    return 1.0 if smaller == larger else larger / smaller if smaller > 0 else math.inf


def _known(values: pl.DataFrame) -> pl.DataFrame:
    return values.filter(pl.col("value").cast(pl.Float64).is_finite())


def _describe_paper(claim: Entry) -> str:
    bounds = pl.Series([bound for bound in _bounds(claim) if math.isfinite(bound)], dtype=pl.Float64)
    side = " or more" if "at_least" in claim else " or less" if "at_most" in claim else ""
    is_everything = claim["unit"] == "rate" and claim.get("at_least") == 1
    return "all" if is_everything else span(bounds, _UNITS[claim["unit"]].show).replace(".0%", "%") + side


def _score(values: pl.DataFrame, claim: Entry) -> Entry:
    numbers = sorted(values["value"].to_list())
    return {
        "ours": span(values["value"], _UNITS[claim["unit"]].show),
        "ours_range": [float(f"{value:.4g}") for value in (numbers[0], numbers[-1])],
        "verdict": verdict(numbers, claim),
    }


def _why(claim: Entry, values: pl.DataFrame, matched: pl.DataFrame, setup: Setup) -> str | None:
    """Where the claim misses most; whether the load explains it; and else what was found."""
    here, at_matched = (verdict(table["value"].to_list(), claim) for table in (values, matched))
    if here == "holds":
        return None
    sentences = [_farthest(values, claim)] if len(values) > 1 else []
    is_worse_here = _VERDICTS.index(here) > _VERDICTS.index(at_matched)
    if is_worse_here and (light_load := _light_load(setup)):
        sentences.append(light_load)
    elif setup.quick or setup.is_on_vidur:
        run = "run on Vidur" if setup.is_on_vidur else "quick run"
        sentences.append(f"A {run} sees only a short window, with cold caches.")
    elif setup.operating_point == "as-stated" and at_matched != "holds" and not values.equals(matched):
        sentences.append(_also_when_matched(setup))
    elif "because" in claim and {*setup.traces} <= {*catalog.trace_names()} and not setup.overrides:
        sentences.append(claim["because"])
    else:
        sentences.append("The cause has not been investigated for these parameters.")
    return " ".join(sentences)


def _farthest(values: pl.DataFrame, claim: Entry) -> str:
    rows = values.to_dicts()
    farthest = max(rows, key=lambda row: _miss(row["value"], claim))
    place = ", ".join(farthest[name] for name in values.columns if name != "value" and values[name].n_unique() > 1)
    close = sum(verdict([row["value"]], claim) == "holds" for row in rows)
    value = _UNITS[claim["unit"]].show(farthest["value"])
    return f"Values close to the paper's: {close} of {len(rows)}. The farthest is {value} ({place})."


def _light_load(setup: Setup) -> str | None:
    rates = pl.Series([load.fcfs_violation_rate for load in loads(setup).values()])
    if rates.to_numpy().max() >= paper_violation_rate() - _UNITS["rate"].wide:
        return None
    return f"The load is lighter than the paper's: FCFS violates {span(rates)}, not about {paper_violation_rate():.0%}."


def _also_when_matched(setup: Setup) -> str:
    return f"{_light_load(setup) or ''} It does not hold at the matched load either.".lstrip()
