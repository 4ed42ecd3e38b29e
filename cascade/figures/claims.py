"""The paper's numeric claims, judged by one rule."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import polars as pl

from cascade import catalog, display
from cascade.figures.operating_point import loads, paper_violation_rate
from cascade.figures.recipe import Recipe, span
from cascade.figures.setup import OPERATING_POINTS, Setup

_LITERAL = "cascade-literal"

Entry = dict[str, Any]


class _Unit(NamedTuple):
    show: Callable[[float], str]
    close: float  # the margins around the paper's value
    wide: float
    is_factor: bool  # else they are differences


_UNITS = {
    "rate": _Unit(display.percent, 0.05, 0.15, is_factor=False),
    "index": _Unit(display.index, 0.01, 0.05, is_factor=False),
    "ratio": _Unit(display.ratio, 1.2, 1.5, is_factor=True),
    "seconds": _Unit(display.duration, 2, 5, is_factor=True),
    "count": _Unit(display.count, 2, 5, is_factor=True),
    "of_target": _Unit(lambda value: f"{display.ratio(value)} the SLO", 1, 1.5, is_factor=True),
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


def judge(name: str, recipe: Recipe, setup: Setup) -> list[Entry]:
    """An entry for each of the figure's claims at each operating point, but for those that the setup does not touch."""
    claims = catalog.shipped("claims").get(name, {})
    entries = []
    for point in OPERATING_POINTS if claims else ():
        at_point = setup.model_copy(update={"operating_point": point, "policies": (*catalog.PAPER_POLICIES, _LITERAL)})
        table = recipe.tabulate(at_point).table
        ours, literal = (recipe.measure(table, subject) for subject in ("cascade", _LITERAL))
        for key, claim in claims.items():
            if (values := _known(ours[key])).is_empty():
                continue
            entry = {"id": key, "figure": name, "operating_point": point, "claim": claim["claim"]}
            entry |= {"paper": _describe_paper(claim), **_score(values, claim)}
            as_printed = _known(literal[key])
            entry["cascade_literal"] = (
                _score(as_printed, claim) if claim.get("of_cascade") and len(as_printed) else None
            )
            light_load = _light_load(at_point) if recipe.HAS_OPERATING_POINT and not claim.get("load_free") else None
            entry["why"] = None if entry["verdict"] == "holds" else _why(values, claim, light_load)
            entries.append(entry | {"stand_in": setup.has_stand_ins, "quick": setup.quick})
    return sorted(entries, key=lambda entry: list(claims).index(entry["id"]))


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
    return span(bounds, _UNITS[claim["unit"]].show) + side


def _score(values: pl.DataFrame, claim: Entry) -> Entry:
    numbers = sorted(values["value"].to_list())
    return {
        "ours": span(values["value"], _UNITS[claim["unit"]].show),
        "ours_range": [float(f"{value:.4g}") for value in (numbers[0], numbers[-1])],
        "verdict": verdict(numbers, claim),
    }


def _light_load(setup: Setup) -> str | None:
    """The first reason to look for: that the clusters are not as busy as the paper's."""
    rates = pl.Series([load.fcfs_violation_rate for load in loads(setup).values()])
    if rates.to_numpy().max() >= paper_violation_rate() - _UNITS["rate"].wide:
        return None
    return (
        f"The load is lighter than in the paper: FCFS violates {span(rates)}, not about {paper_violation_rate():.0%}."
    )


def _why(values: pl.DataFrame, claim: Entry, light_load: str | None) -> str:
    sentences = []
    if len(values) > 1:
        unit, rows = _UNITS[claim["unit"]], values.to_dicts()
        farthest = max(rows, key=lambda row: _miss(row["value"], claim))
        place = ", ".join(farthest[name] for name in values.columns if name != "value" and values[name].n_unique() > 1)
        close = sum(verdict([row["value"]], claim) == "holds" for row in rows)
        sentences.append(
            f"{close} of {len(rows)} values are close; the farthest is {unit.show(farthest['value'])} ({place})."
        )
    sentences.append(light_load or claim.get("because", "Our value is outside the close margin."))
    return " ".join(sentences)
