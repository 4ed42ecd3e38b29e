"""95% intervals from a few seeds or resamples."""

import math
import statistics
from collections.abc import Sequence

import numpy as np


def interval(values: Sequence[float], *, are_resamples: bool, precision: float = 1) -> tuple[float, float]:
    """Of the mean over seeds; or of the first value, a recorded trace's, which the others are resamples of.

    More resamples show that one trace's spread better, but do not shrink it. Logarithms keep both ends above zero.
    Searches often end on the very same value, so the margin is at least the factor within which they find it.
    """
    logs = list(map(math.log, values))
    margin = t_quantile(len(logs) - 1) * statistics.stdev(logs) / (1 if are_resamples else math.sqrt(len(logs)))
    margin = max(margin, math.log(precision))
    centre = values[0] if are_resamples else statistics.fmean(values)
    return centre / math.exp(margin), centre * math.exp(margin)


def t_quantile(degrees: int) -> float:
    """The t within which 95% of Student's distribution lies. For t = √n tan θ, its density is cosⁿ⁻¹ θ."""
    angles = np.linspace(0, np.pi / 2, 20_001)
    mass = np.concatenate([[0], np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1))])
    return float(np.sqrt(degrees) * np.tan(np.interp(0.95, mass / mass[-1], angles)))
