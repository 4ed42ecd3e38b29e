"""Claude Code's session logs. A reply takes a line for each of its blocks, and each line repeats its usage."""

from typing import Any

import polars as pl

from cascade.traces.formats.log import Log
from cascade.traces.formats.table import with_roles
from cascade.traces.sessions import roots
from cascade.traces.text import Record

_COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_BOOKKEEPING = ("summary", "file-history-snapshot", "queue-operation")


class ClaudeCode(Log):
    name = "claude-code"
    own_names = {
        "arrival": "timestamp",
        "subagent": "agentid parenttooluseid",
        "call_id": "claudemessage",
        "entry_id": "uuid",
        "parent_id": "parentuuid",
        "kind": "issidechain",
        "error": "isapierrormessage",
    }
    absent_roles = ("status", "success", "latency", "end")
    mixes_models = comes_in_parts = True
    side_files = r"(^|/)(tool-results/|sessions-index\.json$)|\.meta\.json$"

    def matches(self, names: set[str], is_json: bool) -> bool:
        return "claudemessage" in names

    def claims(self, record: Record) -> bool:
        has_message = record.get("type") in ("user", "assistant") and isinstance(record.get("message"), dict)
        is_bookkeeping = record.get("type") in _BOOKKEEPING and record.keys() & {"leafUuid", "snapshot", "operation"}
        return bool(is_bookkeeping or (has_message and record.keys() & {"sessionId", "session_id", "uuid"}))

    def requests_in(self, record: Record) -> list[Record]:
        """Other lines are kept only for their times. The usage in a tool's result is a subagent's, counted again."""
        message = _object(record.get("message"))
        message = message if record.get("type") == "assistant" or message.get("usage") else {}
        if not message and "uuid" not in record:
            return []
        usage = _object(message.get("usage"))
        return [
            {
                **{key: value for key, value in record.items() if not isinstance(value, list | dict)},
                **{name: usage.get(name) for name in _COUNTS},
                "model": message.get("model"),
                "claude_message": (message.get("id") or record.get("uuid") or "?") if message else None,
            }
        ]

    def settle(self, table: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
        """A request is sent at the time of the line that its reply follows, and ends with the reply's last line."""
        table = with_roles(table, **dict.fromkeys(("session", "subagent", "entry_id", "parent_id", "kind"), pl.String))
        table = table.filter(
            pl.col("entry_id").is_null() | pl.struct("entry_id", "call_id").is_first_distinct()
        )  # a resumed session copies its past
        entries = (
            table.with_row_index("parent").select("parent", parent_id="entry_id").unique("parent_id", keep="first")
        )
        parent = table.join(entries, "parent_id", how="left", maintain_order="left")["parent"]
        table = table.with_columns(subagent=_subagents(table, parent))
        is_last = (pl.col("call_id") == "?") | pl.col("call_id").is_last_distinct()
        if "arrival" in table:
            logged, reply = (
                pl.col("arrival"),
                pl.when(pl.col("call_id") == "?").then(pl.int_range(pl.len())).otherwise(-1),
            )
            above = pl.when(pl.col("parent_id").is_null()).then(logged.shift().over("session", "subagent"))
            table = table.with_columns(asked=pl.coalesce(logged.gather(parent), above), reply=reply)
            first, asked = (pl.col(role).first().over("call_id", "reply") for role in ("arrival", "asked"))
            table = table.with_columns(
                arrival=pl.min_horizontal(first, asked), end=pl.when(asked.is_not_null()).then(logged)
            )
            notes.append("took each request to be sent at the time of the line that its reply follows")
        return table.filter(pl.col("call_id").is_not_null() & is_last)


def _object(value: Any) -> Record:
    return value if isinstance(value, dict) else {}


def _subagents(table: pl.DataFrame, parent: pl.Series) -> pl.Series:
    """Older logs name none. A subagent is then a chain of lines that are marked as a side chain."""
    is_aside = (table["kind"].str.to_lowercase() == "true").fill_null(False)
    inside = pl.select(pl.when(is_aside.gather(parent)).then(parent.cast(pl.Int64)).otherwise(-1)).to_series()
    chain = pl.Series(roots(inside.to_numpy())).cast(pl.String)
    return pl.select(pl.coalesce(table["subagent"], pl.when(is_aside).then(chain))).to_series()
