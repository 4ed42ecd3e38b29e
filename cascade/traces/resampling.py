"""Another trace like a recorded one: a bootstrap draw of its blocks of time, or of its sessions."""

from dataclasses import replace

import numpy as np

from cascade.traces.prefix_tree import Integers
from cascade.traces.trace import Trace, conversations, in_arrival_order, random_stream, select

BLOCKS = 20  # fewer would give few different draws, and more would cut up the bursts that set a capacity


def resampled(trace: Trace, seed: int, *, as_sessions: bool) -> Trace:
    """A session goes whole with the block in which it starts. If the trace has no times, each is a block of its own."""
    _, firsts, session = np.unique(conversations(trace), return_index=True, return_inverse=True)
    block_s = (trace.arrival_s[firsts].max() if as_sessions else trace.duration_s) / BLOCKS
    block = np.minimum(trace.arrival_s[firsts] // block_s, BLOCKS - 1).astype(np.int64)[session] if block_s else session
    count, rng = BLOCKS if block_s else len(firsts), random_stream(seed, "resample")
    sizes = np.bincount(block, minlength=count)
    while not sizes[drawn := rng.integers(count, size=count)].any():
        pass

    members = np.split(np.argsort(block, kind="stable"), np.cumsum(sizes)[:-1])
    rows, place = np.concatenate([members[each] for each in drawn]), np.repeat(np.arange(count), sizes[drawn])
    draw = replace(
        select(replace(trace, waits=None), rows),
        arrival_s=trace.arrival_s[rows],
        prefixes=trace.prefixes.redrawn(block, rows, place),
        conversation=None if trace.conversation is None else place * len(firsts) + session[rows],
        waits=None if trace.waits is None else _waits_within_places(trace.waits, rows, place),
    )
    arrival_s = draw.arrival_s + (place - drawn[place]) * block_s
    if as_sessions or not block_s:
        return in_arrival_order(replace(draw, arrival_s=arrival_s))
    # Turns that would come after the end take the place of those whose sessions began before the start.
    return in_arrival_order(replace(draw, arrival_s=arrival_s % np.nextafter(trace.duration_s, np.inf)))


def _waits_within_places(waits: Integers, rows: Integers, place: Integers) -> Integers:
    import polars as pl

    drawn = pl.DataFrame({"row": rows, "place": place}).with_row_index("new")
    pairs = pl.DataFrame(waits, ["row", "follower"], orient="row").join(drawn, "row")
    pairs = pairs.join(drawn, left_on=["follower", "place"], right_on=["row", "place"], suffix="_follower")
    return pairs.select("new", "new_follower").sort(pl.all()).to_numpy().astype(np.int64)
