"""The paper's numeric claims, judged by one rule."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import polars as pl

from cascade import catalog
from cascade.charts import labels as numbers
from cascade.figures.operating_point import loads, paper_violation_rate
from cascade.figures.recipe import Recipe, span
from cascade.figures.setup import OPERATING_POINTS, Setup

_LITERAL = "cascade-literal"
VERDICTS = ("holds", "near", "partly", "differs")

_NEAR = 0.05  # of the paper's value
_WHOLE = 0.001  # how far a share may be from 1
_LIGHTER = 0.15  # in FCFS's violation rate, for a load to count as lighter than the paper's

Entry = dict[str, Any]

_UNITS: dict[str, Callable[[float], str]] = {
    "rate": numbers.percent,
    "index": numbers.index,
    "ratio": numbers.ratio,
    "seconds": numbers.duration,
    "count": numbers.count,
    "of_target": lambda value: f"{numbers.ratio(value)} SLO",
}

RULE = (
    "A claim has one or more values of ours, one for each model, trace or bin that it speaks of, each a mean over the "
    "seeds. It holds if every value meets the paper's, to the digits shown, or has a 95% interval that does. A claim "
    f"of Cascade's benefit also holds if we do better. It is near if every other value is within {_NEAR:.0%} of the "
    "paper's. It holds partly if at least half of its values meet it. Otherwise it differs."
)


def judge(recipe: Recipe, setup: Setup) -> list[Entry]:
    """An entry for each of the figure's claims at each operating point, but for those that the setup does not touch."""
    claims, policies = catalog.shipped("claims").get(recipe.name, {}), (*catalog.PAPER_POLICIES, _LITERAL)
    setups = {
        point: setup.model_copy(update={"operating_point": point, "policies": policies}) for point in OPERATING_POINTS
    }
    ours, literal, shares = {}, {}, {}
    for point, at_point in setups.items() if claims else ():
        table = recipe.tabulate(at_point).table
        ours[point], literal[point] = recipe.measure(table, "cascade"), recipe.measure(table, _LITERAL)
        shares[point] = recipe.share_played(table)

    entries = []
    for (key, stated), point in itertools.product(claims.items(), OPERATING_POINTS):
        claim = _scaled(stated, shares[point])
        values, as_printed = _known(ours[point][key]), _known(literal[point][key])
        if not values.is_empty():
            entries.append(
                {
                    "id": key,
                    "figure": recipe.name,
                    "operating_point": point,
                    "claim": claim["claim"],
                    "paper": _describe_paper(claim) + claim.get("scaling", ""),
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


def _scaled(claim: Entry, share: float) -> Entry:
    """The paper's count is scaled to a window, so that ours stays the one in the figure's table."""
    if claim["unit"] != "count" or abs(share - 1) < _WHOLE:
        return claim
    bounds = {key: share * claim[key] for key in claim.keys() & {"about", "at_least", "at_most"}}
    scaling = f" ({_describe_paper(claim)}, scaled to the {numbers.percent(share)} of the requests that were played)"
    return claim | bounds | {"scaling": scaling}


def verdict(values: pl.DataFrame, claim: Entry) -> str:
    rows = values.to_dicts()
    misses = [_miss(row["value"], claim) for row in rows if not _meets(row, claim)]
    if not misses:
        return "holds"
    if max(misses) <= _NEAR + 1e-9:
        return "near"
    return "partly" if 2 * len(misses) <= len(rows) else "differs"


def _bounds(claim: Entry) -> tuple[float, float]:
    least, most = claim.get("between") or [claim.get("about")] * 2
    return claim.get("at_least", least or -math.inf), claim.get("at_most", most or math.inf)


def _nearest(value: float, claim: Entry) -> float:
    least, most = _bounds(claim)
    return min(max(value, least), most)


def _meets(row: Entry, claim: Entry) -> bool:
    show, nearest = _UNITS[claim["unit"]], _nearest(row["value"], claim)
    low, high = row.get("low"), row.get("high")
    return show(row["value"]) == show(nearest) or (low is not None and high is not None and low <= nearest <= high)


def _miss(value: float, claim: Entry) -> float:
    """How far the value is from the nearest that the claim allows, as a share of that."""
    return abs(value / _nearest(value, claim) - 1) if value != _nearest(value, claim) else 0.0


def _known(values: pl.DataFrame) -> pl.DataFrame:
    return values.filter(pl.col("value").cast(pl.Float64).is_finite())


def _describe_paper(claim: Entry) -> str:
    bounds = pl.Series([bound for bound in _bounds(claim) if math.isfinite(bound)], dtype=pl.Float64)
    side = " or more" if "at_least" in claim else " or less" if "at_most" in claim else ""
    is_everything = claim["unit"] == "rate" and claim.get("at_least") == 1
    return "all" if is_everything else span(bounds, _UNITS[claim["unit"]]).replace(".0%", "%") + side


def _score(values: pl.DataFrame, claim: Entry) -> Entry:
    numbers = sorted(values["value"].to_list())
    return {
        "ours": span(values["value"], _UNITS[claim["unit"]]),
        "ours_range": [float(f"{value:.4g}") for value in (numbers[0], numbers[-1])],
        "verdict": verdict(values, claim),
    }


def _why(claim: Entry, values: pl.DataFrame, matched: pl.DataFrame, setup: Setup) -> str | None:
    """Where the claim misses most; whether the load explains it; and else what was found."""
    here, at_matched = (verdict(table, claim) for table in (values, matched))
    if here == "holds":
        is_by_interval = verdict(values.select("value"), claim) != here
        return "It holds only within the interval over the seeds." if is_by_interval else None
    sentences = [_farthest(values, claim)] if len(values) > 1 else []
    is_worse_here = VERDICTS.index(here) > VERDICTS.index(at_matched)
    if here == "near":
        return " ".join(sentences) or None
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
    farthest = max((row for row in rows if not _meets(row, claim)), key=lambda row: _miss(row["value"], claim))
    place = ", ".join(
        farthest[name] for name in values.select(pl.col(pl.String)).columns if values[name].n_unique() > 1
    )
    meeting, value = sum(_meets(row, claim) for row in rows), _UNITS[claim["unit"]](farthest["value"])
    return f"Values that meet it: {meeting} of {len(rows)}. The farthest is {value} ({place})."


def _light_load(setup: Setup) -> str | None:
    rates = pl.Series([load.fcfs_violation_rate for load in loads(setup).values()])
    if rates.to_numpy().max() >= paper_violation_rate() - _LIGHTER:
        return None
    return f"The load is lighter than the paper's: FCFS violates {span(rates)}, not about {paper_violation_rate():.0%}."


def _also_when_matched(setup: Setup) -> str:
    return f"{_light_load(setup) or ''} It does not hold at the matched load either.".lstrip()
