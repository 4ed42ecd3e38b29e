"""LiteLLM's spend logs, and the payloads that it hands to loggers."""

import polars as pl

from cascade.traces.formats.log import Log, without_idle_sessions, without_repeats


class LiteLlm(Log):
    name = "litellm"
    own_names = {
        "arrival": "starttime",
        "end": "endtime",
        "model": "modelgroup model",
        "status": "status",
        "error": "cachehit",  # such a request got a stored reply, and never reached a model
        "call_id": "requestid id",
    }
    comes_in_parts = True

    def matches(self, names: set[str], is_json: bool) -> bool:
        is_marked = "calltype" in names or {"spend", "cachehit"} <= names
        return is_marked and {"starttime", "prompttokens"} <= names

    def settle(self, table: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
        if "failed" in table and table["failed"].any():
            notes.append("counts a reply from LiteLLM's own cache with the failed calls, since it reached no model")
        return without_idle_sessions(without_repeats(table, notes))
