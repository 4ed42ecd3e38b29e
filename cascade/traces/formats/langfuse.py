"""Langfuse's observations, from an export or its API. Each key of their usage counts tokens that no other does."""

import re

import polars as pl

from cascade.traces.formats.log import Log, only_calls, without_repeats
from cascade.traces.formats.roles import plain_name
from cascade.traces.formats.table import Column, with_roles
from cascade.traces.text import Record

_USAGE = "usagedetails"
_PLAIN_COUNTS = r"(?!(input|output|total|prompt|completion)(tokens)?$)"
_SUMMED = {
    "more_input": re.compile(rf"{_USAGE}{_PLAIN_COUNTS}(?!output|completion|prompttokensdetails).*(input|cache)"),
    "more_output": re.compile(rf"{_USAGE}{_PLAIN_COUNTS}output"),
}
_CACHE_READS = re.compile(rf"{_USAGE}(?!.*(audio|output)).*(cached|cacheread)")


class Langfuse(Log):
    name = "langfuse"
    own_names = {
        "arrival": "starttime",
        "end": "endtime",
        "input": "usagedetailsinput usagedetailsinputtokens usagedetailsprompttokens usageinput prompttokens",
        "output": "usagedetailsoutput usagedetailsoutputtokens usagedetailscompletiontokens usageoutput "
        "completiontokens",
        "total": "usagedetailstotal usagedetailstotaltokens",
        "model": "providedmodelname model",
        "status": "level",
        "kind": "type",
        "call_id": "id",
        **dict.fromkeys(_SUMMED, ""),
    }
    absent_roles = ("input", "output", "cache_read", "cache_write", "latency", "error")
    comes_in_parts = True

    def matches(self, names: set[str], is_json: bool) -> bool:
        return any(name.startswith(_USAGE) for name in names) or {"traceid", "starttime", "usageinput"} <= names

    def claims(self, record: Record) -> bool:
        return "usage_details" in record or "usageDetails" in record

    def requests_in(self, record: Record) -> list[Record]:
        """Without the messages, whose keys would pass for columns."""
        return [{key: value for key, value in record.items() if key not in ("input", "output")}]

    def find(self, role: str, names: list[str]) -> Column | None:
        if role not in (*_SUMMED, "cached_tokens"):
            return super().find(role, names)
        found = tuple(name for name in names if _SUMMED.get(role, _CACHE_READS).match(plain_name(name)))
        return Column(found, merge="sum" if role in _SUMMED else "first")

    def settle(self, table: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
        table = with_roles(table, kind=pl.String, total=pl.Int32, more_input=pl.Int32, more_output=pl.Int32)
        is_call = (pl.col("kind").str.to_uppercase() == "GENERATION").fill_null(True)
        table = without_repeats(only_calls(table, is_call, "observations that are not generations", notes), notes)
        # A client may have stored a vendor's overlapping counts as they came. Its total then shows that.
        overlap = (pl.col("total") == pl.col("input") + pl.col("output")).fill_null(False)
        sums = {side: pl.sum_horizontal(side, f"more_{side}") for side in ("input", "output")}
        return table.with_columns(**{side: pl.when(overlap).then(side).otherwise(sums[side]) for side in sums})
