"""The plain table: the usual names for each column's role. Every other format is a table with rules of its own."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

from cascade.errors import unknown_name
from cascade.traces.cells import Cells
from cascade.traces.limits import ColumnsNotFoundError, TraceError
from cascade.traces.text import Record

PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
EPOCH_RANGE_S = (1.4e9, 2.2e9)  # the years 2014 to 2039

# Names are compared without their case, spaces and punctuation, and without the unit that a time's name ends with.
_USUAL_NAMES = {
    "arrival": "arrival arrivals arrivaltime arrivedat timestamp timestamps createdtime createdat starttime "
    "starttimes startedat requesttime sendtime sentat submittime receivedat timestampstart",
    "input": "inputtokens inputlength inputlen inputlens inputtokencount numinputtokens inputsequencelength isl "
    "prompttokens promptlength promptlen numprompttokens usageprompttokens usageinputtokens tokensin "
    "contexttokens requesttokens prefilltokens numprefilltokens",
    "output": "outputtokens outputlength outputlen outputlens outputtokencount numoutputtokens "
    "outputsequencelength osl completiontokens usagecompletiontokens usageoutputtokens tokensout generatedtokens "
    "responsetokens responselength decodetokens numdecodetokens",
    "class": "class classname requestclass sloclass serviceclass",
    "tenant": "tenant tenantid tenantname customer customerid",
    "ttft_slo": "ttftslo slottft ttfttarget targetttft slo",
    "tpot_slo": "tpotslo slotpot tpottarget targettpot",
    "hash_ids": "hashids blockhashids blockhashes prefixhashes",
    "block_size": "blocksize",
    "prefix_id": "prefixid prefixgroup",
    "prefix_tokens": "prefixtokens prefixlength prefixlen",
    "session": "session sessionid conversationid chatid",
    "delay": "delay thinktime",
    "turn_id": "",
    "previous_turn_id": "",
}
# These count only where no usual name is there, and the reader says that it took them.
_VAGUE_NAMES = {
    "arrival": "time ts t start created datetime date offset",
    "input": "input in prompt",
    "output": "output out completion",
}
_TIMES = ("arrival", "ttft_slo", "tpot_slo", "delay")
_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), "s"),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), "ms"),
    **dict.fromkeys(("us", "µs", "μs", "micros", "microseconds"), "us"),
    **dict.fromkeys(("ns", "nanos", "nanoseconds"), "ns"),
}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_CLOCK_WORDS = ("unix", "epoch", "utc")
_MOST_LISTED = 12


class Column(NamedTuple):
    names: tuple[str, ...]  # several, where rows spell it differently
    unit: str | None = None  # that its name states
    usual_unit: str | None = None  # that its format implies
    is_guess: bool = False


class Layout(NamedTuple):
    """Which of a file's columns has which role."""

    format: "Table"
    columns: dict[str, Column]  # by role
    unread: tuple[str, ...]  # those that seem to say which prefixes are shared


class Table:
    """A trace format. The defaults are the plain table's, and a subclass states only where it differs."""

    name = "table"
    # By role, spelt as by `plain_name`, with spaces between alternatives. These come before the usual names.
    own_names: ClassVar[Mapping[str, str]] = {"input": "inputtokens", "output": "outputtokens"}
    absent_roles: tuple[str, ...] = ()  # which the usual names must not fill
    time_unit: str | None = None  # of its own columns
    block_size: int | None = None  # where neither the user nor the file states one
    hashes_may_cover_output = False
    usual_delay_s = math.nan  # before a later turn that has neither an arrival nor a delay; NaN makes that a fault
    document_keys: tuple[str, ...] = ()  # any of which marks a JSON object as one for `requests_in` to take apart

    def matches(self, names: set[str], is_json: bool) -> bool:
        """Whether columns with these plain names are in this format."""
        return {self.own_names["input"], self.own_names["output"]} <= names

    def requests_in(self, document: Record) -> list[Any]:
        """The requests of a file that is one JSON object."""
        lists = [each for each in document.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
        return lists[0] if len(lists) == 1 else [document]

    def class_of_file(self, file_name: str) -> str | None:
        """The class of the requests that name none, if the file's name gives it."""
        return None

    def check_rows(self, cells: dict[str, Cells], earlier: "Table") -> None:
        """Refuse rows that break this format's rules. `cells` is by role; `earlier` is the rows above's format."""

    def note_on_time_unit(self, column: str, is_json_with_hashes: bool) -> str | None:
        """What to tell the user when nothing but the format gives the unit of the arrivals."""
        return None

    def layout(self, names: list[str], mapped: Mapping[str, str]) -> Layout:
        """`mapped` holds the user's choices: from a name that Cascade knows to the column's own, or to "" for none."""
        chosen = {role_and_unit(ours)[0]: _chosen_column(ours, theirs, names) for ours, theirs in mapped.items()}
        free = [name for name in names if not any(name in column.names for column in chosen.values())]
        own_names = " ".join(self.own_names.values()).split()

        columns = {}
        for role in _USUAL_NAMES:
            column = chosen.get(role) or _find(role, free, self)
            if column and column.names:
                is_own = plain_name(column.names[0]) in own_names
                columns[role] = column._replace(usual_unit=self.time_unit if is_own else None)
        for role in ("input", "output"):
            if role not in columns:
                raise ColumnsNotFoundError(
                    f"is in no known trace format: no column of {role} tokens is among {_listed(names)}. "
                    f"Name it with trace_columns, as in --trace-columns {role}=NAME."
                )
        if "hash_ids" in columns or not {"prefix_id", "prefix_tokens"} <= columns.keys():
            columns = {role: column for role, column in columns.items() if not role.startswith("prefix")}
        delay = columns.get("delay", Column(()))
        is_think_time = "arrival" not in columns or delay.unit or delay.usual_unit or "delay" in chosen
        if "session" not in columns or not is_think_time:
            columns.pop("delay", None)  # which is then some other delay, such as a queue's
        shows_reuse = bool({"hash_ids", "prefix_id"} & {*columns} or "hash_ids" in chosen)
        unread = () if shows_reuse else tuple(name for name in free if re.search("hash|prefix", name.lower()))
        return Layout(self, columns, unread)


def role_and_unit(name: str) -> tuple[str, str | None]:
    """What a key of `trace_columns` stands for."""
    stem, unit = _stem_and_unit(name)
    for role, usual in _USUAL_NAMES.items():
        known = [plain_name(role), *usual.split()]
        if (stem if role in _TIMES else plain_name(name)) in known:
            return role, unit if role in _TIMES else None
    raise unknown_name("key in trace_columns", name, _USUAL_NAMES)


def arrival_unit(column: Column, least: float, most: float, stated: str | None, notes: list[str]) -> str:
    """The user's; else what the column's name says; else what makes its numbers recent dates; else its format's."""
    name = column.names[0]
    earliest_s, latest_s = EPOCH_RANGE_S
    since_1970 = [unit for unit, scale in PER_SECOND.items() if earliest_s * scale <= least <= most <= latest_s * scale]
    if stated:
        return stated
    if column.unit and since_1970 not in ([], [column.unit]):
        raise TraceError(
            f"has {name} in {_UNIT_NAMES[column.unit]} by its name, but in {_UNIT_NAMES[since_1970[0]]} since 1970 "
            f"by its values. Say which with trace_time_unit, as in --trace-time-unit {since_1970[0]}."
        )
    if column.unit:
        return column.unit
    if since_1970:
        notes.append(f"inferred that {name} is in {_UNIT_NAMES[since_1970[0]]} since 1970")
        return since_1970[0]
    if column.usual_unit or least == most:
        return column.usual_unit or "s"
    raise TraceError(
        f"does not say what unit {name} is in: it runs from {least:.15g} to {most:.15g}. "
        "Give trace_time_unit as s, ms, us or ns, as in --trace-time-unit ms."
    )


def span_unit(role: str, column: Column) -> str:
    if unit := column.unit or column.usual_unit:
        return unit
    name = column.names[0]
    raise TraceError(
        f"does not say what unit {name} is in. Give it with trace_columns, as in --trace-columns '{role}_ms={name}' "
        f"or '{role}_s={name}'; or leave the column out with {role}=."
    )


def _chosen_column(ours: str, theirs: str, names: list[str]) -> Column:
    matches = [name for name in names if name == theirs] or [
        name for name in names if plain_name(name) == plain_name(theirs)
    ]
    if not theirs:
        return Column(())
    if not matches:
        raise ColumnsNotFoundError(f"has no column {theirs!r} for trace_columns, only {_listed(names)}.")
    return Column(tuple(matches), role_and_unit(ours)[1] or _stem_and_unit(theirs)[1])


def _find(role: str, names: list[str], trace_format: Table) -> Column | None:
    def stems_among(known: str) -> list[str]:
        stems = known.split()
        return [name for name in names if (_stem_and_unit(name)[0] if role in _TIMES else plain_name(name)) in stems]

    own = [name for name in names if plain_name(name) in trace_format.own_names.get(role, "").split()]
    ours = [name for name in names if role == "arrival" and _stem_and_unit(name) == ("arrival", "s")]
    usual = [] if role in trace_format.absent_roles else stems_among(_USUAL_NAMES[role])
    if not (found := own or ours or usual or stems_among(_VAGUE_NAMES.get(role, ""))):
        return None
    units = {_stem_and_unit(name)[1] or (trace_format.time_unit if own else None) for name in found}
    if role in _TIMES and len(units) > 1:
        raise TraceError(f"has several columns for the {role}: {_listed(found)}. {how_to_choose(role, found[0])}")
    return Column(tuple(found), _stem_and_unit(found[0])[1], is_guess=not (own or ours or usual))


def how_to_choose(role: str, name: str) -> str:
    return f"Choose one with trace_columns, as in --trace-columns '{role}={name}'."


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


@lru_cache(maxsize=4096)
def _stem_and_unit(name: str) -> tuple[str, str | None]:
    """By words, since `timestamp_s` is in seconds and `timestamps` need not be."""
    words = re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [word for word in words if word and word not in _CLOCK_WORDS]
    if len(words) > 1 and words[-1] in _UNITS:
        return "".join(words[:-1]), _UNITS[words[-1]]
    return "".join(words), None


def _listed(names: list[str]) -> str:
    shown = [f"{name!r:.40}" for name in names[:_MOST_LISTED]]
    return ", ".join([*shown, "…"] if len(names) > _MOST_LISTED else shown) or "its columns"
