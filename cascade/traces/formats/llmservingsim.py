"""LLMServingSim's workloads: single requests, and sessions whose calls are nested. Both may list their token ids."""

import polars as pl

from cascade.traces.formats.table import Table, objects_in
from cascade.traces.text import Record


class LlmServingSim(Table):
    name = "llmservingsim"
    own_names = {
        "arrival": "arrivaltimens",
        "input": "inputtoks",
        "output": "outputtoks",
        "hash_ids": "inputtokids",
        "delay_after": "tooldurationns",
        "turn": "subrequest",
    }
    time_unit = "ns"
    ids_are_tokens = True
    usual_delay_s = 0.0

    def claims(self, record: Record) -> bool:
        return isinstance(record.get("sub_requests"), list) or isinstance(record.get("input_tok_ids"), list)

    def requests_in(self, record: Record) -> list[Record]:
        if record.get("sub_requests") is None:
            return [_with_reply(record)]
        session = {"session_id": None, **record, "sub_requests": None}
        later = session | {"arrival_time_ns": None} if "arrival_time_ns" in record else session
        calls = enumerate(objects_in(record, "sub_requests"))
        return [(later if at else session) | _with_reply(call) | {"sub_request": at} for at, call in calls]

    def settle(self, table: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
        """Every line of calls is a session of its own, even if its id repeats."""
        if "turn" not in table:
            return table
        number = (pl.col("turn") == 0).fill_null(False).cum_sum()
        return table.with_columns(session=pl.when(pl.col("turn").is_not_null()).then(number))


def _with_reply(call: Record) -> Record:
    """The reply's ids follow the prompt's, where those are all there."""
    prompt, reply, length = call.get("input_tok_ids"), call.get("output_tok_ids"), call.get("input_toks")
    if not isinstance(prompt, list) or not isinstance(length, int) or len(prompt) < length:
        return call
    return call | {"input_tok_ids": prompt[:length] + (reply if isinstance(reply, list) else [])}
