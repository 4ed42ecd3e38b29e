"""The bisection behind `capacity`: from a scenario's load, size or concurrency to the edge of its SLO."""

import math
from typing import Any, NamedTuple

from cascade.result import LENGTH_BINS, Find
from cascade.runs.rules import Rule
from cascade.runs.trials import Steps, Trial, tried
from cascade.scenario import Scenario

NEAR = 1.04  # the first stride from a start that is known to be close

PRECISION = 1.02  # of a load or a concurrency
_RANGES = {"load": (1 / 1024, 4096), "instances": (1, 1024), "concurrency": (1, 65_536)}
_NOTHING_TO_GAIN = 0.001
_WIDE_SPAN = 1.9  # of what was tried, before giving up

Trials = dict[float, Trial]  # by load, instances or concurrency


class Question(NamedTuple):
    find: Find
    rule: Rule
    is_by_qps: bool = False  # for a trace with no rate to multiply
    highest: float = math.inf

    @property
    def field(self) -> str:
        return "qps" if self.is_by_qps else self.find


def edge(start: Scenario, question: Question, stride: float = 2) -> Steps[Trials]:
    """From the scenario's own value of the field."""
    trials: Trials = {}
    value = getattr(start, question.field) or 1.0
    while value:
        (trials[value],) = yield from tried([start.replace(**{question.field: value})], question.rule)
        value = _next_guess(trials, question, stride)
    return trials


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


def _next_guess(trials: Trials, question: Question, stride: float) -> float | None:
    """Go in growing strides until one run passes and another fails, and then bisect. None when done."""
    find, rule, _, highest = question
    passed, failed = bracket(trials, find)
    by_size, factor = find == "instances", min(2, stride ** len(trials))
    if passed is None:
        failed = max(trials) if by_size else min(trials)
        if max(trials) / min(trials) > _WIDE_SPAN and is_hopeless(trials[failed].summary, rule):
            return None
        guess = math.ceil(failed * factor) if by_size else failed / factor
    elif failed is None:
        guess = passed / factor if by_size else max(passed * factor, passed + (find != "load"))
    elif not by_size and failed / passed <= PRECISION:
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


def is_hopeless(summary: dict[str, Any], rule: Rule) -> bool:
    """Neither a lighter load nor more instances help a request that fails even alone.

    A lighter load can still cure an infeasible request by keeping its prefix cached, so wait until it is light.
    """
    causes = root_causes(summary)
    incurable = (causes["infeasible"] + causes["rejected"]) / summary["requests"]
    curable = summary["violation_rate"] - incurable
    return bool(incurable and curable < _NOTHING_TO_GAIN) or (
        incurable > 1 - rule.attainment and curable < incurable / 10
    )
