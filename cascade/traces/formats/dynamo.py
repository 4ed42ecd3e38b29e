"""Dynamo's agentic traces: whole prompts, each of which names the requests that it waits for."""

import polars as pl

from cascade.traces.formats.aiperf import AIPerf
from cascade.traces.limits import TraceError
from cascade.traces.text import Record


class Dynamo(AIPerf):
    name = "dynamo"
    own_names = {**AIPerf.own_names, "wait_for": "waitfor", "tool_wait": "toolwaitms"}
    may_hold_new_text = False

    def matches(self, names: set[str], is_json: bool) -> bool:
        return "requestid" in names and bool(names & {"waitfor", "toolwaitms"}) and super().matches(names, is_json)

    def claims(self, record: Record) -> bool:
        return record.get("schema") == "dynamo.agentic_mooncake"

    def requests_in(self, record: Record) -> list[Record]:
        raise TraceError(
            "is in version 2 of Dynamo's agentic format, where a request can wait for another's dispatch, and Cascade "
            "cannot play that. Give the trace that it was made from."
        )

    def settle(self, table: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
        notes.append("took the input lengths to count whole prompts, as Dynamo does")
        if "tool_wait" not in table:
            return table
        return table.with_columns(delay=pl.sum_horizontal("tool_wait", pl.col("^delay$")))
