"""Anthropic's usage records, at any depth. Their `input_tokens` leaves out the cache's reads and writes."""

import polars as pl

from cascade.traces.formats.openai import OpenAI
from cascade.traces.formats.roles import USUAL_NAMES, plain_name
from cascade.traces.formats.table import Column, ranked, with_roles

_CACHE_COUNTS = (*USUAL_NAMES["cache_read"].split(), *USUAL_NAMES["cache_write"].split())


class Anthropic(OpenAI):
    name = "anthropic"
    own_names = {**OpenAI.own_names, "whole_input": ""}

    def matches(self, names: set[str], is_json: bool) -> bool:
        return any(name.endswith(_CACHE_COUNTS) and "details" not in name for name in names)

    def find(self, role: str, names: list[str]) -> Column | None:
        """A gateway may log both vendors' records, and `prompt_tokens` always counts the whole prompt."""
        if role != "whole_input":
            return super().find(role, names)
        inputs = super().find("input", names) or Column(())
        return ranked(role, [name for name in inputs.names if plain_name(name).endswith("prompttokens")])

    def settle(self, table: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
        """In a stream, `message_start` counts the prompt, and the last `message_delta` after it counts the reply."""
        table = with_roles(table, kind=pl.String)
        is_start, is_delta = pl.col("kind") == "message_start", pl.col("kind") == "message_delta"
        if table.select(is_start.any()).item():
            message = is_start.fill_null(False).cum_sum()
            reply = pl.when(is_start | is_delta).then("output").max().over(message)
            table = table.with_columns(
                output=pl.when(is_start).then(reply).when(is_delta).then(None).otherwise("output")
            )
        return super().settle(table, notes)
