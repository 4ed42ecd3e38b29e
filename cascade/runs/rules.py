"""The rules by which a run passes or fails."""

from typing import Any, Literal, NamedTuple

from cascade.result import LENGTH_BINS

RuleName = Literal["service", "fair"]

MOST_LOST = 0.01
LEAST_GROUP = 50  # requests; under the service rule, a smaller group does not decide
LOST = "lost requests"

_ROUNDING = 1e-12


class Rule(NamedTuple):
    name: RuleName
    attainment: float = 0.9  # in each class; under the fair rule, of all requests
    bin_attainment: float = 0.8


SERVICE, FAIR = Rule("service"), Rule("fair")


class Group(NamedTuple):
    name: str
    requests: int
    attainment: float
    needed: float


def shortfall(summary: dict[str, Any], rule: Rule) -> str | None:
    """The name of what fails, if anything does."""
    failing = failing_group(summary, rule)
    return failing and failing.name


def failing_group(summary: dict[str, Any], rule: Rule) -> Group | None:
    """The worst class, or else the worst bin of length, or else the requests that are lost."""
    requests, is_service = summary["requests"], rule.name == "service"
    whole = Group("all requests", requests, 1 - summary["violation_rate"], rule.attainment)
    bins = [
        Group(f"lengths {name}", count, 1 - rate, rule.bin_attainment)
        for name, count, rate in zip(
            LENGTH_BINS, summary["requests_by_length"], summary["violation_rate_by_length"], strict=True
        )
        if count >= (LEAST_GROUP if is_service else 1)
    ]
    lost = Group(LOST, requests, 1 - summary["lost_rate"], 1 - MOST_LOST)
    for groups in (_classes(summary, whole), bins, [lost]) if is_service else ([whole], bins):
        worst = min(reversed(groups), key=lambda group: group.attainment, default=None)
        if worst and worst.attainment < worst.needed - _ROUNDING:
            return worst
    return None


def _classes(summary: dict[str, Any], whole: Group) -> list[Group]:
    """Small classes count together, or else a trace of many small ones could not fail."""
    classes = [
        Group(f"class {name}", count, 1 - summary["violation_rate_by_class"][name], whole.needed)
        for name, count in summary["requests_by_class"].items()
    ]
    large = [group for group in classes if group.requests >= LEAST_GROUP]
    if not large or len(classes) == 1:
        return [whole]
    if (others := whole.requests - sum(group.requests for group in large)) < LEAST_GROUP:
        return large
    met = sum(group.requests * group.attainment for group in classes if group.requests < LEAST_GROUP)
    return [*large, Group("the small classes", others, met / others, whole.needed)]
