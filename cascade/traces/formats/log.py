"""What the logs of servers and gateways have in common: calls that failed, and fields at any depth."""

import re
from functools import lru_cache

import polars as pl

from cascade.traces.formats.roles import COUNTS, OUTCOMES, TIMES, USUAL_NAMES, plain_name, stem_and_unit
from cascade.traces.formats.table import Column, Table, ranked

# Under any other key, a `status` or a `created_at` may be that of something else, such as a user.
_ENVELOPES = {
    *("request", "response", "result", "body", "message", "data", "payload", "metadata", "source"),
    *("attributes", "spanattributes", "context", "status", "req", "res", "meta", "extra", "labels", "properties"),
}
_LEVEL = re.compile(r"\.|_(?=usage_|gen_ai)|(?:(?<=usage)|(?<=response)|(?<=body)|(?<=result)|(?<=message))_")
_OTHER_COUNTS = re.compile("cache|reasoning|detail|cost|price|limit|max|total|config|tool")
_NESTED_ROLES = ("arrival", "end", "latency", "session", "model", *OUTCOMES)


class Log(Table):
    """Its own names are ranked, and may be the end of a longer path, as `usage.input` is of `body.usage.input`."""

    may_lack_counts = True
    reuse_pattern = "cache.*token"

    def find(self, role: str, names: list[str]) -> Column | None:
        if own := at_any_depth(self.own_names.get(role, ""), role, names):
            return ranked(role, own)
        if role in self.absent_roles or role not in USUAL_NAMES:
            return None
        outer = super().find(role, names)
        if role not in (*COUNTS, *_NESTED_ROLES) or (outer and role in TIMES):
            return outer
        sure = list(outer.names) if outer and not outer.is_guess else []
        inner = [name for name in at_any_depth(USUAL_NAMES[role], role, names) if name not in sure]
        return ranked(role, sure + inner) if inner else outer


def at_any_depth(known: str, role: str, names: list[str]) -> list[str]:
    """The names that end with one of the known ones: the outermost first, and then in the order of `known`."""
    rank = {name: at for at, name in enumerate(known.split())}
    paths = (name.lower().partition("usage")[0] for name in names if "usage" in name.lower())
    holders = {plain_name(part) for path in paths for part in _parts(path)}
    found = []
    for name in names if rank else ():
        for parents, tail in _splits(name, role in TIMES):
            if role in COUNTS:
                fits = not any(map(_OTHER_COUNTS.search, parents))
            else:
                fits = all(parent in _ENVELOPES or parent in holders for parent in parents)
            if fits and tail in rank:
                found.append((len(parents), rank[tail], name))
    return list(dict.fromkeys(name for _, _, name in sorted(found)))


def _parts(name: str) -> list[str]:
    """A usage record that was flattened with underscores, as in `response_usage_prompt_tokens`, is nested too."""
    return _LEVEL.split(name)


@lru_cache(maxsize=32768)
def _splits(name: str, is_time: bool) -> list[tuple[list[str], str]]:
    parts = _parts(name)
    tails = [".".join(parts[at:]) for at in range(len(parts))]
    spellings = (plain_name, lambda tail: stem_and_unit(tail)[0]) if is_time else (plain_name,)
    return [([*map(plain_name, parts[:at])], spell(tail)) for at, tail in enumerate(tails) for spell in spellings]


def without_repeats(table: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    """Exports that overlap hold a call twice, with one `call_id` and one time. The later row is the newer."""
    if "call_id" not in table or "arrival" not in table:
        return table
    unique = table.filter(pl.col("call_id").is_null() | pl.struct("call_id", "arrival").is_last_distinct())
    if len(unique) < len(table):
        notes.append(f"left out {len(table) - len(unique):,} rows that repeat another's id and time")
    return unique


def without_idle_sessions(table: pl.DataFrame) -> pl.DataFrame:
    """For tools that give every request a session of its own, unless the client names one."""
    return (
        table.drop("session")
        if "session" in table and not table["session"].drop_nulls().is_duplicated().any()
        else table
    )


def only_calls(table: pl.DataFrame, is_call: pl.Expr, others: str, notes: list[str]) -> pl.DataFrame:
    calls = table.filter(is_call)
    if len(calls) < len(table):
        notes.append(f"left out {len(table) - len(calls):,} {others}")
    return calls
