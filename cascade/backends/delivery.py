"""How fast a run really delivered tokens, so that goodput is never a rate that the cluster did not reach."""

import math

import numpy as np
import polars as pl

from cascade.records import Floats

_STEPS = 2048  # of the grid on which the run is looked at
_INSTANT = 0.01  # of a step, for a reply of one token


class Delivery:
    """Takes each request's tokens as evenly spaced, from its first to its last."""

    def __init__(self, requests: pl.DataFrame) -> None:
        columns = ("arrival_s", "ttft_s", "end_s", "generated_tokens", "warmup")
        served = requests.select(columns).drop_nulls("ttft_s")
        self._arrival_s, ttft_s, self._end_s, self._tokens, self._is_warmup = (each.to_numpy() for each in served)
        start_s = self._arrival_s.min(initial=math.inf)
        self._step_s = max(self._end_s.max(initial=0) - start_s, 1e-9) / _STEPS
        first, last = ((time_s - start_s) / self._step_s for time_s in (self._arrival_s + ttft_s, self._end_s))
        first = np.minimum(first, last - _INSTANT).clip(0)
        last = np.maximum(last, first + _INSTANT)
        rates = self._tokens / (last - first)
        self._delivered = _ramps(first, rates) - _ramps(last, rates)

    def best_tokens_per_s(self, for_s: float) -> float:
        """The highest rate that was kept up for about that long."""
        steps = min(max(1, math.ceil(for_s / self._step_s)), _STEPS)
        return float((self._delivered[steps:] - self._delivered[:-steps]).max() / (steps * self._step_s))

    def needed_s(self, warmup_s: float) -> float:
        """For the measured requests' tokens, at the best rate that lasted as long as a mean request."""
        if self._is_warmup.all():
            return 0.0
        best_per_s = self.best_tokens_per_s((self._end_s - self._arrival_s).mean())
        is_measured = ~self._is_warmup
        return float(min(self._tokens[is_measured].sum() / best_per_s, self._end_s[is_measured].max() - warmup_s))


def _ramps(starts: Floats, rates: Floats) -> Floats:
    """At each point of the grid, the sum of lines that rise at these rates from these starts."""
    points, grid = np.ceil(starts).astype(np.int64), np.arange(_STEPS + 1)
    slope, offset = (np.bincount(points, each, len(grid))[grid].cumsum() for each in (rates, rates * starts))
    heights: Floats = slope * grid - offset
    return heights
