"""OpenTelemetry's GenAI spans, under their present or their earlier names: as OTLP JSON, or a span to a row."""

from collections.abc import Iterator

import polars as pl

from cascade.traces.formats.log import Log, only_calls, without_repeats
from cascade.traces.formats.roles import plain_name
from cascade.traces.formats.table import objects_in, with_roles
from cascade.traces.text import Record

_INPUT = "genaiusageinputtokens genaiusageprompttokens llmtokencountprompt"
GEN_AI_NAMES = {
    "input": _INPUT,
    "whole_input": _INPUT,
    "output": "genaiusageoutputtokens genaiusagecompletiontokens llmtokencountcompletion",
    "cache_read": "genaiusagecachereadinputtokens genaiusagecachedinputtokens genaiusageinputtokenscached "
    "genaiusagecachedtokens llmtokencountpromptdetailscacheread",
    "cache_write": "genaiusagecachecreationinputtokens genaiusagecachewriteinputtokens",
    "model": "genairequestmodel genairesponsemodel llmmodelname",
    "session": "genaiconversationid sessionid",
}

_GENERATING = "chat|completion|generate_content|llm"
_OTHER_WORK = "agent|tool|embed|retriev|rerank|workflow|chain|guardrail|evaluat"
_LEVELS = (("resourcespans",), ("scopespans", "instrumentationlibraryspans"), ("spans",))


class OpenTelemetry(Log):
    name = "opentelemetry"
    own_names = {
        **GEN_AI_NAMES,
        "kind": "genaioperationname llmrequesttype openinferencespankind",
        "call_id": "spanid",
        "parent_id": "parentspanid parentid",
        "trace_id": "traceid",
    }
    absent_roles = ("cached_tokens",)
    failed_statuses = ("2",)
    comes_in_parts = True

    def matches(self, names: set[str], is_json: bool) -> bool:
        return any(name.endswith(tuple(_INPUT.split())) for name in names)

    def claims(self, record: Record) -> bool:
        return any(key in record for key in ("resourceSpans", "resource_spans")) or (
            isinstance(record.get("attributes"), list) and ("spanId" in record or "span_id" in record)
        )

    def requests_in(self, record: Record) -> list[Record]:
        spans = _spans(record, _LEVELS, {}) if "attributes" not in record else [_with_attributes(record)]
        return [span for span in spans if any(key.startswith(("gen_ai", "llm", "session")) for key in span)]

    def settle(self, table: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
        table = with_roles(table, **dict.fromkeys(("kind", "call_id", "parent_id", "trace_id"), pl.String))
        if "session" in table:  # which only an agent's span may name
            session = pl.col("session")
            is_clear = pl.col("trace_id").is_not_null() & (session.drop_nulls().n_unique().over("trace_id") == 1)
            table = table.with_columns(session.fill_null(pl.when(is_clear).then(session.max().over("trace_id"))))
        table = table.with_columns(
            pl.concat_str(pl.col("trace_id").fill_null(""), role).alias(role) for role in ("call_id", "parent_id")
        )
        table = with_roles(without_repeats(table, notes), model=pl.String)
        seems_call = pl.any_horizontal(pl.col("input", "output", "model").is_not_null())
        kind = pl.col("kind").str.to_lowercase().fill_null("")
        is_call = ~kind.str.contains(_OTHER_WORK) & (kind.str.contains(_GENERATING) | seems_call)
        # A framework's span around a client's span counts the same tokens again.
        inner = (
            table.filter(is_call, pl.col("input").is_not_null())
            .group_by(call_id="parent_id")
            .agg(inner=pl.sum("input"))
        )
        table = table.join(inner, "call_id", how="left", maintain_order="left")
        repeats = pl.col("inner").is_not_null() & (
            pl.col("kind").is_null() | (pl.col("input") == pl.col("inner")).fill_null(True)
        )
        return only_calls(table, is_call & ~repeats, "spans of agents, tools and the like", notes)


def _spans(holder: Record, levels: tuple[tuple[str, ...], ...], shared: Record) -> Iterator[Record]:
    if not levels:
        yield shared | _with_attributes(holder)
        return
    if isinstance(resource := holder.get("resource"), dict):
        shared = _with_attributes(resource)
    for key in (key for key in holder if plain_name(key) in levels[0]):
        for inner in objects_in(holder, key):
            yield from _spans(inner, levels[1:], shared)


def _with_attributes(holder: Record) -> Record:
    """OTLP lists them as keys and values, and wraps each value in its type."""
    flat = {key: value for key, value in holder.items() if not isinstance(value, list)}
    for pair in objects_in(holder, "attributes"):
        value = pair.get("value")
        value = next((each for each in value.values() if each is not None), None) if isinstance(value, dict) else value
        flat[str(pair.get("key"))] = None if isinstance(value, dict) else value
    return flat
