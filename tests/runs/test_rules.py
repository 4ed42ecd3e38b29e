"""The service rule and the fair rule, on summaries made by hand."""

import pytest

from cascade.runs.rules import FAIR, SERVICE, shortfall


def summary(classes, bins=(), lost=0):
    """Each class and bin is (requests, violations)."""
    requests, bins = sum(count for count, _ in classes.values()), [*bins, *[(0, 0)] * (6 - len(bins))]
    return {
        "requests": requests,
        "violation_rate": sum(missed for _, missed in classes.values()) / requests,
        "lost_rate": lost / requests,
        "requests_by_class": {name: count for name, (count, _) in classes.items()},
        "violation_rate_by_class": {name: missed / count for name, (count, missed) in classes.items()},
        "requests_by_length": [count for count, _ in bins],
        "violation_rate_by_length": [missed / count if count else None for count, missed in bins],
    }


@pytest.mark.parametrize(
    ("run", "service", "fair"),
    [
        (summary({"a": (1000, 100)}, [(100, 20)], lost=10), None, None),
        (summary({"a": (1000, 101)}), "all requests", "all requests"),
        (summary({"a": (1000, 0), "b": (50, 6)}), "class b", None),
        (summary({"a": (1000, 0), "b": (49, 49)}), None, None),
        (summary({"a": (1000, 0), "b": (49, 10), "c": (1, 0)}), "the small classes", None),
        (summary({"a": (10, 0), "b": (10, 3)}), "all requests", "all requests"),
        (summary({"a": (1000, 11)}, [(950, 0), (50, 11)]), "lengths p50-p75", "lengths p50-p75"),
        (summary({"a": (1000, 11)}, [(951, 0), (49, 11)]), None, "lengths p50-p75"),
        (summary({"a": (1000, 11)}, lost=11), "lost requests", None),
    ],
)
def test_what_fails_under_each_rule(run, service, fair):
    assert (shortfall(run, SERVICE), shortfall(run, FAIR)) == (service, fair)
