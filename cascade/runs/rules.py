"""The rules by which a run passes or fails."""

from typing import Any, NamedTuple

from cascade.result import ATTAINMENT, BIN_ATTAINMENT, LEAST_GROUP, LENGTH_BINS, MOST_LOST, RuleName

LOST = "lost requests"

_ROUNDING = 1e-12


class Rule(NamedTuple):
    name: RuleName
    attainment: float = ATTAINMENT  # in each class; under the fair rule, of all requests
    bin_attainment: float = BIN_ATTAINMENT


SERVICE, FAIR = Rule("service"), Rule("fair")


class Group(NamedTuple):
    name: str
    requests: int
    attainment: float
    needed: float

    def __str__(self) -> str:
        if self.name == LOST:
            return f"{1 - self.attainment:.1%} of requests are lost, and at most {1 - self.needed:.0%} may be"
        return f"{self.attainment:.1%} of {self.name} meet the SLO, and {100 * self.needed:.4g}% must"


def shortfall(summary: dict[str, Any], rule: Rule) -> str | None:
    """The name of what fails, if anything does."""
    failing = failing_group(summary, rule)
    return failing and failing.name


def failing_group(summary: dict[str, Any], rule: Rule) -> Group | None:
    """The worst class, or else the worst bin of length, or else the requests that are lost."""
    return next((group for group in worst_groups(summary, rule) if group.attainment < group.needed - _ROUNDING), None)


def strain(summary: dict[str, Any], rule: Rule) -> float:
    """The most that a group misses, as a multiple of what it may. It tells a near miss from a far one."""
    return max((1 - group.attainment) / max(1 - group.needed, _ROUNDING) for group in worst_groups(summary, rule))


def worst_groups(summary: dict[str, Any], rule: Rule) -> list[Group]:
    requests, is_service = summary["requests"], rule.name == "service"
    whole = Group("all requests", requests, 1 - summary["violation_rate"], rule.attainment)
    bins = [each for each in _each_bin(summary, rule.bin_attainment) if each.requests >= LEAST_GROUP or not is_service]
    lost = Group(LOST, requests, 1 - summary["lost_rate"], 1 - MOST_LOST)
    kinds = (_classes(summary, whole), bins, [lost]) if is_service else ([whole], bins)
    return [min(reversed(groups), key=lambda group: group.attainment) for groups in kinds if groups]


def small_failures(summary: dict[str, Any], rule: Rule) -> list[Group]:
    """The groups that would fail the rule, if they were large enough to decide."""
    groups = [*_each_class(summary, rule.attainment), *_each_bin(summary, rule.bin_attainment)]
    return [group for group in groups if group.requests < LEAST_GROUP and group.attainment < group.needed - _ROUNDING]


def _each_class(summary: dict[str, Any], needed: float) -> list[Group]:
    rates = summary["violation_rate_by_class"]
    return [
        Group(f"class {name}", count, 1 - rates[name], needed) for name, count in summary["requests_by_class"].items()
    ]


def _each_bin(summary: dict[str, Any], needed: float) -> list[Group]:
    bins = zip(LENGTH_BINS, summary["requests_by_length"], summary["violation_rate_by_length"], strict=True)
    return [Group(f"lengths {name}", count, 1 - rate, needed) for name, count, rate in bins if count]


def _classes(summary: dict[str, Any], whole: Group) -> list[Group]:
    """Small classes count together, or else a trace of many small ones could not fail."""
    classes = _each_class(summary, whole.needed)
    large = [group for group in classes if group.requests >= LEAST_GROUP]
    if not large or len(classes) == 1:
        return [whole]
    if (others := whole.requests - sum(group.requests for group in large)) < LEAST_GROUP:
        return large
    met = sum(group.requests * group.attainment for group in classes if group.requests < LEAST_GROUP)
    return [*large, Group("the small classes", others, met / others, whole.needed)]
