"""A window of a run in Chrome's trace format, which ui.perfetto.dev opens."""

import json
import math
from collections.abc import Iterator
from typing import Any

import polars as pl

from cascade import storage
from cascade.backends.native.watchers import EventLog
from cascade.charts.labels import setting
from cascade.errors import CascadeError
from cascade.progress import Progress
from cascade.result import RunRecord
from cascade.runs.explanation import events_by_row, play_again, timelines
from cascade.scenario import Scenario

_MOST_SLICES = 2_000_000
_SHOWN = ("class", "input_tokens", "output_tokens", "ttft_s", "ttft_slo_s", "budget_s", "transfer_s", "cause")
_STEPS = 0  # the thread of an instance that shows its steps; a request's is its index plus one

Entry = dict[str, Any]


def export(result: RunRecord, path: storage.PathLike, start_s: float, end_s: float, report: Progress) -> None:
    last_s = float(result.requests["end_s"].to_numpy().max())
    if not (0 <= start_s < end_s <= math.inf and start_s < last_s):
        raise CascadeError(
            f"The window {start_s:g} to {end_s:g} s holds nothing of this run, which lasts {last_s:,.1f} s. "
            "Choose a start within the run, and a later end."
        )
    log = EventLog(from_s=start_s, until_s=end_s)
    requests = play_again(result, log, report).requests
    events = events_by_row(log, requests)

    def within(table: pl.DataFrame) -> pl.DataFrame:
        overlapping = table.filter(pl.col("end_s") > start_s, pl.col("start_s") < end_s)
        return overlapping.with_columns(
            pl.col("start_s", "end_s").clip(start_s, end_s),
            is_cut=(pl.col("start_s") < start_s) | (pl.col("end_s") > end_s),
        )

    stretches = within(timelines(events, requests))
    steps = within(
        events.filter(pl.col("chunk_tokens") > 0)
        .group_by("instance", start_s="from_s", end_s="until_s", maintain_order=True)
        .agg(pl.first("decodes"), prefill_tokens=pl.sum("chunk_tokens"), requests="request")
    )
    if (slices := len(stretches) + len(steps)) > _MOST_SLICES:
        raise CascadeError(f"The window has {slices:,} slices, more than Perfetto can show. Choose a shorter one.")
    window = f"{start_s:,.1f} to {min(end_s, last_s):,.1f} s of a run of {last_s:,.1f} s"
    trace = {
        "otherData": {"run": f"{result.scenario.policy}: {setting(result)}", "window": window},
        "traceEvents": [
            *_names(stretches, requests, result.summary["stand_in"], result.scenario),
            *_slices(stretches, steps, requests),
        ],
    }
    storage.write_atomically(path, json.dumps(trace, separators=(",", ":")).encode())


def _steps_thread(instance: int, stretches: pl.DataFrame, requests: pl.DataFrame) -> int:
    """Perfetto takes thread 0 for the one with its process's number, which may be a request's."""
    return _STEPS if stretches.filter(instance=instance, request=instance).is_empty() else len(requests) + 1


def _names(stretches: pl.DataFrame, requests: pl.DataFrame, is_stand_in: bool, scenario: Scenario) -> Iterator[Entry]:
    def name(kind: str, instance: int, thread: int, text: str) -> Entry:
        return {"ph": "M", "name": f"{kind}_name", "pid": instance + 1, "tid": thread, "args": {"name": text}}

    for instance in stretches["instance"].unique().sort():
        yield name("process", instance, _STEPS, f"{_place(instance, scenario)}{' (synthetic traffic)' * is_stand_in}")
        yield name("thread", instance, _steps_thread(instance, stretches, requests), "steps with a prefill")
    for index, instance in stretches.select("request", "instance").unique(maintain_order=True).iter_rows():
        cause = requests["cause"][index]
        yield name("thread", instance, index + 1, f"request {index}{f', missed: {cause}' * bool(cause)}")


def _place(number: int, scenario: Scenario) -> str:
    """The event log numbers a prefill pool's ranks after the decode pool's."""
    role, ranks = "decode " * (scenario.prefill_instances > 0), scenario.attention_dp
    if number >= scenario.instances * ranks:
        role, ranks, number = "prefill ", scenario.prefill_pool.attention_dp, number - scenario.instances * ranks
    return f"{role}instance {number // ranks}" + f", rank {number % ranks}" * (ranks > 1)


def _slices(stretches: pl.DataFrame, steps: pl.DataFrame, requests: pl.DataFrame) -> Iterator[Entry]:
    def entry(row: Entry, thread: int, name: str, details: Entry) -> Entry:
        # In whole microseconds, so that neighbours never overlap by a rounding.
        start, end = round(row["start_s"] * 1e6), round(row["end_s"] * 1e6)
        return {
            "ph": "X",
            "name": name,
            "pid": row["instance"] + 1,
            "tid": thread,
            "ts": start,
            "dur": end - start,
            "args": details | {"cut_off_by_the_window": True} if row["is_cut"] else details,
        }

    threads = {instance: _steps_thread(instance, stretches, requests) for instance in steps["instance"].unique()}
    for row in steps.iter_rows(named=True):
        yield entry(
            row, threads[row["instance"]], "step", {key: row[key] for key in ("decodes", "prefill_tokens", "requests")}
        )
    details = requests.select(_SHOWN)[stretches["request"]].iter_rows(named=True)
    for row, about in zip(stretches.iter_rows(named=True), details, strict=True):
        yield entry(row, row["request"] + 1, row["state"], about)
