"""The plain table, which finds each column's role by its name. Every other format is a table with rules of its own."""

import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import polars as pl

from cascade.traces.cells import Cells
from cascade.traces.formats.roles import (
    RANKED,
    TIMES,
    USUAL_NAMES,
    VAGUE_NAMES,
    plain_name,
    role_and_unit,
    stem_and_unit,
)
from cascade.traces.limits import ColumnsNotFoundError, TraceError
from cascade.traces.text import Record

PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
EPOCH_RANGE_S = (1.4e9, 2.2e9)  # the years 2014 to 2039

_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_MOST_LISTED = 12


class Column(NamedTuple):
    names: tuple[str, ...]  # several, where rows spell it differently
    unit: str | None = None  # that its name states
    usual_unit: str | None = None  # that its format implies
    is_guess: bool = False
    is_chosen: bool = False  # by the user
    merge: Literal["agree", "first", "sum"] = "agree"  # where a row has a value under several of the names


class Caution(str):
    """Among a reader's notes, one that the user is warned of."""


class Layout(NamedTuple):
    """Which of a file's columns has which role."""

    format: "Table"
    columns: dict[str, Column]  # by role
    unread: tuple[str, ...]  # those that seem to say which prefixes are shared


class Table:
    """A trace format. The defaults are the plain table's, and a subclass states only where it differs."""

    name = "table"
    family: str | None = None  # the name of a format whose files are read together with this one's
    # By role, spelt as by `plain_name`, with spaces between alternatives. These come before the usual names.
    own_names: ClassVar[Mapping[str, str]] = {"input": "inputtokens", "output": "outputtokens"}
    absent_roles: tuple[str, ...] = ()  # which the usual names must not fill
    time_unit: str | None = None  # of its own columns
    block_size: int | None = None  # where neither the user nor the file states one
    hashes_may_cover_output = False
    ids_are_tokens = False  # and not hashes of blocks
    usual_delay_s = math.nan  # before a later turn that has neither an arrival nor a delay; NaN makes that a fault
    has_start_times = True  # if not, each session's times count from its own start
    may_hold_new_text = False  # in place of whole prompts, without saying so
    may_lack_counts = False  # in a row that does not say that its call failed
    mixes_models = False  # as a matter of course, so that the user need not choose one
    comes_in_parts = False  # so that several files on a command line are one log, whatever their times
    is_one_record = False  # to a file
    failed_statuses: tuple[str, ...] = ()  # besides the usual ones
    side_files: str | None = None  # a pattern for the paths that lie beside its logs and hold no requests
    reuse_pattern = "hash|prefix|cache.*token"  # for the names of columns that seem to tell of reuse

    def matches(self, names: set[str], is_json: bool) -> bool:
        """Whether columns with these plain names are in this format."""
        return {self.own_names["input"], self.own_names["output"]} <= names

    def claims(self, record: Record) -> bool:
        """Whether a JSON object shows that its file is for `requests_in` to take apart."""
        return False

    def requests_in(self, record: Record) -> list[Record]:
        """The rows that a JSON object stands for."""
        return [record]

    def settle(self, table: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
        """Give the columns, which go by their roles, the plain table's meanings; and drop rows that are no calls."""
        return table

    def class_of_file(self, file_name: str) -> str | None:
        """The class of the requests that name none, if the file's name gives it."""
        return None

    def check_rows(self, cells: dict[str, Cells], earlier: "Table") -> None:
        """Refuse rows that break this format's rules. `cells` is by role; `earlier` is the rows above's format."""

    def note_on_time_unit(self, column: str, is_json_with_hashes: bool) -> str | None:
        """What to tell the user when nothing but the format gives the unit of the arrivals."""
        return None

    def find(self, role: str, names: list[str]) -> Column | None:
        """The column that has this role, if any has."""
        own = [name for name in names if plain_name(name) in self.own_names.get(role, "").split()]
        ours = [name for name in names if role == "arrival" and stem_and_unit(name) == ("arrival", "s")]
        usual = [] if role in self.absent_roles else _among(USUAL_NAMES, role, names)
        if not (found := own or ours or usual or _among(VAGUE_NAMES, role, names)):
            return None
        if role in RANKED:
            return ranked(role, found)
        units = {stem_and_unit(name)[1] or (self.time_unit if own else None) for name in found}
        if role in TIMES and len(units) > 1:
            raise TraceError(f"has several columns for the {role}: {listed(found)}. {how_to_choose(role, found[0])}")
        return Column(tuple(found), stem_and_unit(found[0])[1], is_guess=not (own or ours or usual))

    def layout(self, names: list[str], mapped: Mapping[str, str]) -> Layout:
        """`mapped` holds the user's choices: from a name that Cascade knows to the column's own, or to "" for none."""
        chosen = {role_and_unit(ours)[0]: _chosen_column(ours, theirs, names) for ours, theirs in mapped.items()}
        taken = {name for role, column in chosen.items() if not role.startswith("extra") for name in column.names}
        free = [name for name in names if name not in taken]
        own_names = " ".join(self.own_names.values()).split()

        columns = {}
        for role in {**USUAL_NAMES, **self.own_names}:
            column = chosen.get(role) or self.find(role, free)
            if column and column.names:
                is_own = plain_name(column.names[0]) in own_names
                columns[role] = column._replace(usual_unit=self.time_unit if is_own else None)
        for role in ("input", "output"):
            if role not in columns:
                raise ColumnsNotFoundError(
                    f"is in no known trace format: no column of {role} tokens is among {listed(names)}. "
                    f"Name it with trace_columns, as in --trace-columns {role}=NAME."
                )
        columns = {role: column for role, column in columns.items() if _is_meant(role, columns)}
        shows_reuse = {"hash_ids", "prefix_id", "cached_tokens", "cache_read"} & {*columns, *chosen}
        unread = () if shows_reuse else tuple(name for name in free if re.search(self.reuse_pattern, name.lower()))
        return Layout(self, columns, unread)


def _is_meant(role: str, columns: dict[str, Column]) -> bool:
    """Whether the other columns bear out the role that a column's name suggests."""
    column = columns[role]
    has_unit = bool(column.unit or column.usual_unit or column.is_chosen)
    if role.startswith("prefix"):
        return "hash_ids" not in columns and {"prefix_id", "prefix_tokens"} <= columns.keys()
    if role in ("delay", "delay_after"):  # or else it is some other delay, such as a queue's
        return bool({"session", "wait_for"} & columns.keys()) and (has_unit or "arrival" not in columns)
    return {"latency": has_unit, "end": "arrival" in columns}.get(role, True)


def _among(known: Mapping[str, str], role: str, names: list[str]) -> list[str]:
    stems = known.get(role, "").split()
    return [name for name in names if (stem_and_unit(name)[0] if role in TIMES else plain_name(name)) in stems]


def ranked(role: str, names: list[str]) -> Column | None:
    """One column of these, in which the earlier names win. Times in another unit than the first's are left out."""
    if not names:
        return None
    unit = stem_and_unit(names[0])[1]
    alike = (name for name in dict.fromkeys(names) if role not in TIMES or stem_and_unit(name)[1] == unit)
    return Column(tuple(alike), unit, merge="first")


def objects_in(record: Record, key: str) -> list[Record]:
    """For `requests_in`: the list of objects under a key, which may be missing."""
    objects: Any = record.get(key) or []
    if not isinstance(objects, list) or not all(isinstance(each, dict) for each in objects):
        raise TraceError(f"{key} must be a list of JSON objects.")
    return objects


def check_is_filled(table: pl.DataFrame, role: str, name: str, where: pl.Expr) -> None:
    """For `settle`, of a count that is part of the prompt."""
    if len(lines := table.filter(where, pl.col(role).is_null())["line"]):
        raise TraceError(f"{name} is empty, and the prompt's length depends on it.", lines[0])


def with_roles(table: pl.DataFrame, **types: type[pl.DataType]) -> pl.DataFrame:
    """For `settle`: the table, with an empty column for each of these roles that it lacks."""
    return table.with_columns(**{role: pl.lit(None, dtype) for role, dtype in types.items() if role not in table})


def arrival_unit(column: Column, least: float, most: float, stated: str | None, notes: list[str]) -> str:
    """The user's; else what the column's name says; else what makes its numbers recent dates; else its format's."""
    name = column.names[0]
    earliest_s, latest_s = EPOCH_RANGE_S
    since_1970 = [unit for unit, scale in PER_SECOND.items() if earliest_s * scale <= least <= most <= latest_s * scale]
    if stated:
        return stated
    if column.unit and column.unit != column.usual_unit and since_1970 not in ([], [column.unit]):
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
        raise ColumnsNotFoundError(f"has no column {theirs!r} for trace_columns, only {listed(names)}.")
    return Column(tuple(matches), role_and_unit(ours)[1] or stem_and_unit(theirs)[1], is_chosen=True)


def how_to_choose(role: str, name: str) -> str:
    return f"Choose one with trace_columns, as in --trace-columns '{role}={name}'."


def listed(names: list[str]) -> str:
    shown = [f"{name!r:.40}" for name in names[:_MOST_LISTED]]
    return ", ".join([*shown, "…"] if len(names) > _MOST_LISTED else shown) or "its columns"
