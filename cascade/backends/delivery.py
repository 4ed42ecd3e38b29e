"""How long a run's good tokens took to deliver, so that goodput is never a rate that the cluster did not reach."""

import math

import numpy as np
import polars as pl

from cascade.records import Floats

_STEPS = 2048  # of the grid on which the run is looked at


def delivery_s(requests: pl.DataFrame, warmup_s: float) -> float:
    """The time for the measured good tokens, at the best rate that good tokens kept up for a mean request's length.

    Under steady traffic that is less than the window of arrivals. After a burst it is about the whole run.
    """
    good = requests.select("arrival_s", "ttft_s", "end_s", "output_tokens", "warmup", "met_slo").filter("met_slo")
    arrival_s, ttft_s, end_s, tokens, is_warmup, _ = (column.to_numpy() for column in good)
    if is_warmup.all() or not (step_s := (end_s.max() - arrival_s.min()) / _STEPS):
        return 0.0
    first, last = ((time_s - arrival_s.min()) / step_s for time_s in (arrival_s + ttft_s, end_s))
    delivered = _delivered(first, last, tokens)
    steps = int(np.clip(math.ceil((end_s - arrival_s).mean() / step_s), 1, _STEPS))
    best_per_s = (delivered[steps:] - delivered[:-steps]).max() / (steps * step_s)
    return float(min(tokens[~is_warmup].sum() / best_per_s, end_s[~is_warmup].max() - warmup_s))


def _delivered(first: Floats, last: Floats, tokens: Floats) -> Floats:
    """By each point of the grid, with a request's tokens spread evenly from its first to its last."""
    first = np.minimum(first, last - 0.01).clip(0)  # a single token takes no time
    last = np.maximum(last, first + 0.01)
    rates, grid = tokens / (last - first), np.arange(_STEPS + 1)

    def ramps(starts: Floats) -> Floats:
        points = np.ceil(starts).astype(np.int64)
        slope, offset = (np.bincount(points, each, len(grid))[grid].cumsum() for each in (rates, rates * starts))
        heights: Floats = slope * grid - offset
        return heights

    return ramps(first) - ramps(last)
