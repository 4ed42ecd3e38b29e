"""The data file of a BLIS trace, from version 2 on."""

import polars as pl

from cascade.traces.formats.table import Table, check_is_filled, with_roles


class Blis(Table):
    name = "blis"
    own_names = {
        "arrival": "arrivaltimeus",
        "sent": "sendtimeus",
        "end": "lastchunktimeus",
        "whole_input": "serverinputtokens",
        "target": "slotargetus",
    }
    time_unit = "us"
    may_lack_counts = True

    def matches(self, names: set[str], is_json: bool) -> bool:
        return {"arrivaltimeus", "prefixgroup", "inputtokens"} <= names and bool(
            names & {"roundindex", "serverinputtokens"}
        )

    def settle(self, table: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
        """As BLIS replays it. A 0 stands for a value that was not recorded."""
        table = with_roles(table, prefix_id=pl.String, prefix_tokens=pl.Int32, whole_input=pl.Int32)
        table = with_roles(table, **dict.fromkeys(("sent", "end", "target", "ttft_slo"), pl.Float64))

        def recorded(role: str) -> pl.Expr:
            return pl.when(pl.col(role) > 0).then(role)

        has_prefix = pl.col("prefix_id").is_not_null()
        check_is_filled(table, "prefix_tokens", "prefix_length", has_prefix & (pl.col("output") > 0))
        if table.select(has_prefix.any()).item():
            notes.append("added prefix_length to input_tokens, which leaves the prefix out")
        with_prefix = pl.col("input") + pl.col("prefix_tokens").fill_null(0)
        table = table.with_columns(
            input=pl.when(has_prefix).then(with_prefix).otherwise(pl.coalesce(recorded("whole_input"), "input")),
            prefix_tokens=pl.when(has_prefix).then("prefix_tokens"),
            end=recorded("end"),
            ttft_slo=pl.coalesce("ttft_slo", recorded("target")),
        )
        return table.with_columns(arrival=pl.coalesce(recorded("sent"), "arrival")) if "arrival" in table else table
