"""The bisection behind `capacity`: from a scenario's load, size or concurrency to the edge of its SLO."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

from cascade.errors import CascadeError
from cascade.result import LENGTH_BINS, Find
from cascade.runs.batch import run_batch
from cascade.runs.rules import FAIR, Rule, shortfall
from cascade.scenario import Scenario

Key = TypeVar("Key", bound=Hashable)

_PRECISION = 1.02  # of a load or a concurrency
_RANGES = {"load": (1 / 1024, 4096), "instances": (1, 1024), "concurrency": (1, 65_536)}
_NOTHING_TO_GAIN = 0.001
_WIDE_SPAN = 1.9  # of what was tried, before giving up


class Trial(NamedTuple):
    scenario: Scenario
    summary: dict[str, Any]
    provenance: dict[str, Any]
    shortfall: str | None  # the threshold that it missed


Trials = dict[float, Trial]  # by load, instances or concurrency


def search(
    starts: Mapping[Key, Scenario],
    find: Find = "load",
    rule: Rule = FAIR,
    *,
    field: str | None = None,
    highest: float = math.inf,
    stride: float = 2,
    upwards_only: bool = False,
    scheduler: Any = None,
    progress: bool = True,
) -> dict[Key, Trials]:
    """From each scenario's own value of the field, which by default is the thing to find, up to at most `highest`.

    A start that is known to be near can take a small first `stride`. With `upwards_only`, a search whose start fails
    ends there.
    """
    searches: dict[Key, Trials] = {key: {} for key in starts}
    # The searches advance together, to keep the cores busy.
    field = field or find
    trying = {key: getattr(start, field) or 1.0 for key, start in starts.items()}
    while trying:
        batch = [starts[key].replace(**{field: value}) for key, value in trying.items()]
        outcomes = run_batch(batch, scheduler=scheduler, progress=progress)
        for (key, value), scenario, outcome in zip(trying.items(), batch, outcomes, strict=True):
            if "error" in outcome:
                raise CascadeError(outcome["error"])
            summary = outcome["summary"]
            searches[key][value] = Trial(scenario, summary, outcome["provenance"], shortfall(summary, rule))
        going_on = (key for key in trying if not upwards_only or bracket(searches[key], find)[0])
        guesses = {key: _next_guess(searches[key], find, rule, stride, highest) for key in going_on}
        trying = {key: guess for key, guess in guesses.items() if guess}
    return searches


def attainments(summary: dict[str, Any]) -> dict[str, Any]:
    rates = zip(summary["violation_rate_by_length"], LENGTH_BINS, strict=True)
    rate, name = max((rate, name) for rate, name in rates if rate is not None)
    return {"attainment": 1 - summary["violation_rate"], "worst_bin_attainment": 1 - rate, "worst_bin": name}


def bracket(trials: Trials, find: Find) -> tuple[float | None, float | None]:
    """The most demanding value that passed, and the least demanding one beyond it that failed."""
    by_demand = sorted(trials, reverse=find == "instances")
    passed = [at for at, value in enumerate(by_demand) if not trials[value].shortfall]
    beyond = passed[-1] + 1 if passed else 0
    return by_demand[passed[-1]] if passed else None, by_demand[beyond] if beyond < len(by_demand) else None


def _next_guess(trials: Trials, find: Find, rule: Rule, stride: float, highest: float) -> float | None:
    """Go in growing strides until one run passes and another fails, and then bisect. None when done."""
    passed, failed = bracket(trials, find)
    by_size, factor = find == "instances", min(2, stride ** len(trials))
    if passed is None:
        failed = max(trials) if by_size else min(trials)
        if max(trials) / min(trials) > _WIDE_SPAN and _is_hopeless(trials[failed].summary, rule):
            return None
        guess = failed * 2 if by_size else failed / factor
    elif failed is None:
        guess = passed / 2 if by_size else passed * factor
    elif not by_size and failed / passed <= _PRECISION:
        return None
    else:
        guess = math.sqrt(passed * failed) if find == "load" else (passed + failed) / 2
    low, high = _RANGES[find]
    guess = min(max(float(f"{guess:.4g}") if find == "load" else int(guess), low), high, highest)
    return None if guess in trials else guess


def root_causes(summary: dict[str, Any]) -> dict[str, float]:
    """The violations by cause, with rejections given their share of the unsent turns, and shed requests apart."""
    causes = dict(summary["violations_by_cause"])
    too_long, lost_when_sent = causes["rejected"] - summary["shed"], summary["lost_rate"] * summary["requests"]
    lost_when_sent -= causes["unsent"]
    in_their_wake = causes["unsent"] * too_long / lost_when_sent if too_long else 0
    unsent = causes["unsent"] - in_their_wake
    return {**causes, "rejected": too_long + in_their_wake, "shed": summary["shed"], "unsent": unsent}


def _is_hopeless(summary: dict[str, Any], rule: Rule) -> bool:
    """Neither a lighter load nor more instances help a request that fails even alone.

    A lighter load can still cure an infeasible request by keeping its prefix cached, so wait until it is light.
    """
    causes = root_causes(summary)
    incurable = (causes["infeasible"] + causes["rejected"]) / summary["requests"]
    curable = summary["violation_rate"] - incurable
    return bool(incurable and curable < _NOTHING_TO_GAIN) or (
        incurable > 1 - rule.attainment and curable < incurable / 10
    )
