"""Several traces as one workload: side by side as classes, or in the shares of the paper's mixtures."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cascade import catalog
from cascade.errors import CascadeError
from cascade.traces.prefix_tree import Integers, PrefixTree
from cascade.traces.sessions import draw_conversations
from cascade.traces.trace import DEFAULT_CLASS, Trace, between, conversations, in_arrival_order, random_stream, select
from cascade.traces.turns import link_turns

_MOST_COPIES = 1000
# The columns that only some traces have, and what stands in them for the others' requests.
_BLANKS = {
    **dict.fromkeys(("ttft_slo_s", "tpot_slo_s", "think_s", "latency_s", "cached_tokens", "extra"), np.nan),
    "agent": 0,
}


def merge(traces: Sequence[Trace], starts_s: Sequence[float]) -> Trace:
    """The traces' requests as one trace, described like the first. They share no prefix and no conversation."""
    class_index, class_names = _renumbered([(trace.class_index, trace.class_names) for trace in traces])
    optional: dict[str, Any] = {name: _joined(traces, name, blank) for name, blank in _BLANKS.items()}
    if any(trace.waits is not None for trace in traces):
        firsts = np.cumsum([0, *map(len, traces[:-1])])
        waits = (link_turns(trace).waits + first for trace, first in zip(traces, firsts, strict=True))
        optional["waits"] = np.concatenate(list(waits))
    if any(trace.tenant_names for trace in traces):
        optional["tenant_index"], optional["tenant_names"] = _renumbered([_tenants(trace) for trace in traces])
    if any(trace.conversation is not None for trace in traces):
        apart = [conversations(trace) * len(traces) + position for position, trace in enumerate(traces)]
        optional["conversation"] = np.concatenate(apart)
    merged = replace(
        traces[0],
        arrival_s=np.concatenate([trace.arrival_s + start_s for trace, start_s in zip(traces, starts_s, strict=True)]),
        input_tokens=np.concatenate([trace.input_tokens for trace in traces]),
        output_tokens=np.concatenate([trace.output_tokens for trace in traces]),
        class_index=class_index,
        class_names=class_names,
        prefixes=PrefixTree.side_by_side([trace.prefixes for trace in traces]),
        file_sha256=None,
        recipe=None,
        **optional,
    )
    return in_arrival_order(merged)


def as_classes(traces: Mapping[str, Trace]) -> Trace:
    """Each trace becomes one class, and starts at time 0."""
    _check_have_arrivals(traces)
    parts = [
        replace(trace, class_index=np.zeros(len(trace), np.int64), class_names=(name,))
        for name, trace in traces.items()
    ]
    return replace(
        merge(parts, [0.0] * len(parts)),
        name=" + ".join(Path(part.name).name for part in parts),
        format=" + ".join(dict.fromkeys(part.format for part in parts)),
        block_size=math.gcd(*(part.block_size or 0 for part in parts)) or None,
        skipped=sum(part.skipped for part in parts),
        notes=tuple(f"{note}, for {name}" for name, trace in traces.items() for note in trace.notes),
        cautions=(),
        seed=next((part.seed for part in parts if part.stand_in), None),
    )


def class_counts(name: str) -> dict[str, int]:
    """The requests of each class in one of the paper's traces (Table II, and section V-A)."""
    paper = catalog.shipped("paper")
    if name in paper["classes"]:
        return {name: paper["classes"][name]["requests"]}
    mixture = paper["mixtures"][name]
    # Rounding the running total keeps the sum exact.
    totals = np.cumsum([0, *mixture["shares"]]) * mixture["requests"] // sum(mixture["shares"])
    return dict(zip(paper["classes"], np.diff(totals).tolist(), strict=True))


def mixture(name: str, classes: Mapping[str, Trace], seed: int) -> Trace:
    """One of the paper's traces, made of these classes. It has Table II's rate, for as long as they all last."""
    if not catalog.is_resampled(name):
        return as_classes(classes)
    _check_have_arrivals(classes)
    paper_s = catalog.shipped("paper")["duration_s"]
    window_s = min(paper_s, *(trace.duration_s for trace in classes.values()))
    share = float(f"{window_s / paper_s:.2g}")  # so that a file that ends a moment early still gives Table II's total
    parts = {
        class_name: _resampled(classes[class_name], max(1, round(share * count)), window_s, seed, class_name)
        for class_name, count in class_counts(name).items()
    }
    return as_classes(parts)


def _resampled(trace: Trace, count: int, window_s: float, seed: int, class_name: str) -> Trace:
    """By conversation. A trace with too few is used again, with other prefixes and turned round in time."""
    rng, whole = random_stream(seed, class_name), between(trace, 0, math.nextafter(window_s, math.inf))
    whole = in_arrival_order(whole)
    copies, rest = divmod(count, len(whole))
    if copies > _MOST_COPIES:
        raise CascadeError(
            f"{trace.name} has {len(whole):,} requests in {window_s:g} s, too few to make the {count:,} that the "
            f"class {class_name} needs. Give a busier file for that class."
        )
    draws = [np.arange(len(whole))] * copies + [draw_conversations(conversations(whole), rest, rng)] * bool(rest)
    parts = []
    for position, requests in enumerate(draws):
        arrival_s = whole.arrival_s[requests]
        if position and window_s:
            arrival_s = (arrival_s + rng.uniform(0, window_s)) % window_s
        parts.append(replace(select(whole, requests), arrival_s=arrival_s))
    repeated = [f"drew {count:,} requests from {len(whole):,}, repeating some"] if count > len(whole) else []
    return replace(merge(parts, [0.0] * len(parts)), notes=(*trace.notes, *repeated))


def _check_have_arrivals(traces: Mapping[str, Trace]) -> None:
    for trace in traces.values():
        if not trace.has_arrivals:
            raise CascadeError(
                f"{trace.name} has no arrivals. Before it joins others, give it a rate: with `at_rate` in Python, "
                "or with `cascade trace convert --qps`."
            )


def _renumbered(parts: Sequence[tuple[Integers, tuple[str, ...]]]) -> tuple[Integers, tuple[str, ...]]:
    number = {name: at for at, name in enumerate(dict.fromkeys(name for _, names in parts for name in names))}
    return np.concatenate([np.array([number[name] for name in names])[index] for index, names in parts]), tuple(number)


def _tenants(trace: Trace) -> tuple[Integers, tuple[str, ...]]:
    if trace.tenant_index is None:
        return np.zeros(len(trace), np.int64), (DEFAULT_CLASS,)
    return trace.tenant_index, trace.tenant_names


def _joined(traces: Sequence[Trace], name: str, blank: float) -> Any:
    columns = [getattr(trace, name) for trace in traces]
    if (some := next((column for column in columns if column is not None), None)) is None:
        return None
    parts = zip(traces, columns, strict=True)
    return np.concatenate(
        [np.full((len(trace), *some.shape[1:]), blank) if column is None else column for trace, column in parts]
    )
