"""Files that hold each request of a real run, with the times that it got."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cascade import storage
from cascade.errors import CascadeError
from cascade.traces.loading import load_trace
from cascade.traces.trace import Trace

_BENCH_ARRAYS = ("input_lens", "output_lens", "ttfts", "itls")


class Recording(NamedTuple):
    trace: Trace
    measured: pl.DataFrame  # `measured_ttft_s` and `measured_tpot_s`, in the trace's order
    fields: dict[str, Any]  # of a Scenario, as far as the file tells
    notes: list[str]


def read_recording(path: Path) -> Recording:
    text = storage.read_text(path)
    try:
        first = json.JSONDecoder().raw_decode(text.lstrip())[0]
    except (json.JSONDecodeError, RecursionError) as error:
        raise CascadeError(f"{path} is not valid JSON, and may be cut short: {error}.") from None
    if isinstance(first, dict) and "measured_ttft_ms" in first:
        return _annotated_trace(path, text)
    if isinstance(first, dict) and ("ttfts" in first or "mean_ttft_ms" in first):
        if text.strip().count('"ttfts"') > 1:
            raise CascadeError(f"{path} holds several runs. Save each in a file of its own, without --append-result.")
        return _vllm_bench(path, first)
    raise CascadeError(
        f"{path} holds no measured times. Give the JSON of `vllm bench serve --save-result --save-detailed`, "
        "or a Mooncake trace with measured_ttft_ms and measured_tpot_ms."
    )


def _annotated_trace(path: Path, text: str) -> Recording:
    trace = load_trace(path)  # first, because it names any line that is not a request
    lines = [(f"line {at}", json.loads(line)) for at, line in enumerate(text.splitlines(), start=1) if line.strip()]
    served = [(place, row) for place, row in lines if row.get("input_length") and row.get("output_length")]
    served.sort(key=lambda line: _number(line[1].get("timestamp"), "timestamp", path, line[0]))
    if [row["input_length"] for _, row in served] != trace.input_tokens.tolist():
        raise CascadeError(f"{path} needs a timestamp, an input_length and an output_length on every line.")

    def seconds(place: str, row: dict[str, Any], key: str) -> float:
        return _number(row.get(key), key, path, place) / 1000

    measured = {
        "measured_ttft_s": [seconds(place, row, "measured_ttft_ms") for place, row in served],
        "measured_tpot_s": [
            seconds(place, row, "measured_tpot_ms") if row["output_length"] > 1 else None for place, row in served
        ],
    }
    return Recording(trace, pl.DataFrame(measured, dict.fromkeys(measured, pl.Float64)), {}, _left_out(trace.skipped))


def _vllm_bench(path: Path, run: dict[str, Any]) -> Recording:
    for name in (*_BENCH_ARRAYS, *filter(run.get, ("start_times", "errors"))):
        if not isinstance(run.get(name), list):
            raise CascadeError(f"{path} has no list of {name}. Run `vllm bench serve` with --save-detailed.")
        if len(run[name]) != len(run["input_lens"]):
            raise CascadeError(
                f"{path} has {len(run[name]):,} {name} for {len(run['input_lens']):,} input_lens, "
                "but needs one for each request. Save the benchmark again."
            )
    errors = run.get("errors") or [""] * len(run["ttfts"])
    rows = [_bench_request(run, at, path) for at, error in enumerate(errors) if not error and run["output_lens"][at]]
    if not rows:
        raise CascadeError(f"No request in {path} succeeded, so there is nothing to compare. Check its errors.")
    table = pl.DataFrame(rows, schema_overrides={"measured_tpot_s": pl.Float64}).sort("arrival_s", maintain_order=True)

    fields, notes = {}, _left_out(len(errors) - len(rows))
    rate = float(_number(run.get("request_rate", "inf"), "request_rate", path, "its settings", may_be_infinite=True))
    if run.get("max_concurrency") and (rate == math.inf or not run.get("start_times")):
        # Each request was sent when another ended, so its time of sending is an outcome and not an input.
        fields["concurrency"] = run["max_concurrency"]
        if rate < math.inf:
            notes.append("The file has no start_times, so its clients are taken never to have been idle.")
    elif not run.get("start_times") and rate < math.inf:
        shape = _number(run.get("burstiness", 1), "burstiness", path, "its settings", may_be_infinite=True)
        shape = min(shape, 1e6) or 1.0
        gaps_s = np.random.default_rng(0).gamma(shape, 1 / (shape * max(rate, 1e-6)), len(table))
        table = table.with_columns(arrival_s=pl.Series(gaps_s.cumsum()))
        notes.append(
            f"The file has no start_times, so arrivals are drawn at {rate:g} a second. "
            "Compare the means, and not single requests."
        )
    notes.append("The file has no prompts, so no request is taken to share a prefix.")
    trace = load_trace(table.select("arrival_s", "input_tokens", "output_tokens"))
    return Recording(trace, table.select("measured_ttft_s", "measured_tpot_s"), fields, notes)


def _bench_request(run: dict[str, Any], at: int, path: Path) -> dict[str, float | None]:
    def number(value: object, name: str) -> float:
        return _number(value, name, path, f"request {at + 1}")

    inputs, outputs = (number(run[name][at], name) for name in ("input_lens", "output_lens"))
    gaps = run["itls"][at]
    if not isinstance(gaps, list) or inputs < 1 or outputs < 1:
        raise CascadeError(f"{path}, request {at + 1}: its lengths must be at least 1, and its itls must be a list.")
    return {
        "arrival_s": number(run["start_times"][at], "start_times") if run.get("start_times") else 0.0,
        "input_tokens": inputs,
        "output_tokens": outputs,
        "measured_ttft_s": number(run["ttfts"][at], "ttfts"),
        # A streamed message may hold several tokens, so there can be fewer gaps than tokens.
        "measured_tpot_s": sum(number(gap, "itls") for gap in gaps) / (outputs - 1) if outputs > 1 else None,
    }


def _number(value: Any, name: str, path: Path, place: str, *, may_be_infinite: bool = False) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not number >= 0 or (number == math.inf and not may_be_infinite):
        raise CascadeError(f"{path}, {place}: {name} must be a number, zero or more, not {value!r:.40}.")
    return number


def _left_out(count: int) -> list[str]:
    return [f"Requests left out, for having failed or produced nothing: {count:,}."] if count else []
