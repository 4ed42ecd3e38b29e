"""Usage records of OpenAI's Chat Completions, Responses and Batch APIs, and of servers like them, at any depth."""

import polars as pl

from cascade.traces.formats.log import Log, at_any_depth, only_calls
from cascade.traces.formats.roles import USUAL_NAMES, plain_name
from cascade.traces.formats.table import Column, ranked, with_roles

_CREATED = "created createdat"
_STREAM_EVENTS = r"chunk$|delta|^ping$|^content_block|^message_stop$|^response\."


class OpenAI(Log):
    name = "openai"
    family = "table"
    own_names = {"kind": "object type", "call_id": "id responseid", "parent_id": "previousresponseid"}

    def matches(self, names: set[str], is_json: bool) -> bool:
        counts = {name for name in names if name.endswith(("prompttokens", "inputtokens"))}
        return any("usage" in name for name in counts) or bool(
            counts and names.isdisjoint(USUAL_NAMES["input"].split())
        )

    def find(self, role: str, names: list[str]) -> Column | None:
        """The log's own clock comes before the server's, which has only whole seconds."""
        if role != "arrival":
            return super().find(role, names)
        created = at_any_depth(_CREATED, role, names)
        others = [name for name in names if name not in created]
        outer = super().find(role, [name for name in others if "." not in name])
        if outer and not (created and outer.is_guess and plain_name(outer.names[0]) == "date"):
            return outer
        return super().find(role, [name for name in others if "." in name]) or ranked(role, created)

    def settle(self, table: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
        table = with_roles(table, kind=pl.String, call_id=pl.String, parent_id=pl.String, failed=pl.Boolean)
        is_event = pl.col("kind").str.contains(_STREAM_EVENTS).fill_null(False) & ~pl.col("failed").fill_null(False)
        is_last = pl.col("output").is_not_null() & (
            pl.col("call_id").is_null() | pl.when(pl.col("output").is_not_null()).then("call_id").is_last_distinct()
        )
        table = only_calls(table, ~is_event | is_last, "earlier events of streamed replies", notes)
        if table["parent_id"].count() and "session" not in table and "turn_id" not in table:
            return table.rename({"call_id": "turn_id", "parent_id": "previous_turn_id"})
        return table
