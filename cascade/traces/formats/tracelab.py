"""TraceLab's rounds of coding agents, and the table that it exports for simulators."""

import polars as pl

from cascade.traces.formats.table import Table, check_is_filled, objects_in
from cascade.traces.text import Record

_INPUT_EVENTS = ("user_message", "tool_result")
_OUTPUT_EVENTS = ("reasoning", "text", "tool_call")


class TraceLabRounds(Table):
    name = "tracelab"
    own_names = {
        "arrival": "roundstart",
        "end": "roundend",
        "input": "inputtokenstotal",
        "output": "outputtokens",
        "cached_tokens": "prefixtokens",
    }
    usual_delay_s = 0.0
    may_lack_counts = mixes_models = comes_in_parts = True

    def claims(self, record: Record) -> bool:
        return isinstance(record.get("timing_events"), list) and "input_tokens_total" in record

    def requests_in(self, record: Record) -> list[Record]:
        """As TraceLab times a round: from the last input before its first output, to its last output."""
        events = [event for event in objects_in(record, "timing_events") if event.get("timestamp") is not None]
        if len({type(event["timestamp"]) for event in events}) == 1:
            events.sort(
                key=lambda event: (len(str(event["timestamp"]).partition(".")[0]), str(event["timestamp"]).rstrip("Z"))
            )
        outputs = [at for at, event in enumerate(events) if event.get("event_type") in _OUTPUT_EVENTS]
        before = events[: outputs[0]] if outputs else events
        inputs = [event for event in before if event.get("event_type") in _INPUT_EVENTS]
        start = next((event["timestamp"] for event in [*inputs[-1:], *events]), None)
        end = events[outputs[-1]]["timestamp"] if inputs and outputs else None
        return [record | {"round_start": start, "round_end": end}]


class TraceLabExport(Table):
    name = "tracelab-export"
    own_names = {
        "arrival": "arrivaltime",
        "input": "inputlen",
        "output": "outputlen",
        "cached_tokens": "prefixlen",
        "session": "id",
        "turn": "roundidx",
        "delay_after": "toolwaitafterms",
    }
    time_unit = "ms"
    usual_delay_s = 0.0

    def matches(self, names: set[str], is_json: bool) -> bool:
        return {"id", "inputlen", "outputlen", "roundidx", "prefixlen"} <= names

    def settle(self, table: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
        """Every round repeats its session's start."""
        if "cached_tokens" in table:
            check_is_filled(table, "cached_tokens", "prefix_len", pl.col("output") > 0)
            table = table.with_columns(pl.col("input") + pl.col("cached_tokens").fill_null(0))
            notes.append("added prefix_len to input_len, which counts only the tokens that were not cached")
        if not {"session", "turn", "arrival"} <= {*table.columns}:
            return table
        session = ["session", "file"] if "file" in table else ["session"]
        table = table.sort(pl.col("line").min().over(session), "turn", maintain_order=True)
        return table.with_columns(arrival=pl.when(pl.struct(session).is_first_distinct()).then("arrival"))
