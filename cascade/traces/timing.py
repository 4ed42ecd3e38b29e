"""When each row of a log was sent: from its own time, or from its session's delays."""

import numpy as np
import polars as pl

from cascade.traces import sessions, waits
from cascade.traces.formats.table import EPOCH_RANGE_S, PER_SECOND, arrival_unit
from cascade.traces.gathering import Rows, floats, integers
from cascade.traces.sessions import NO_TURN, Floats


def in_seconds(rows: Rows, table: pl.DataFrame, stated_unit: str | None) -> tuple[pl.DataFrame, float | None]:
    """`arrival` counts from the first request's, whose date comes too if the file tells. `end` becomes `latency`."""
    if "arrival" not in table:
        return table, None
    column, times = rows.layout.columns["arrival"], table["arrival"]
    if not times.count():
        raise rows.missing("arrival", table["line"].filter(table["kept"])[0])
    trusted = times if table["kept"].all() else times.filter(table["kept"])
    least, most = (
        (trusted if trusted.count() else times).to_frame().select(pl.min("arrival"), most=pl.max("arrival")).row(0)
    )
    noted = len(rows.notes)
    unit = "us" if rows.has_dates else arrival_unit(column, least, most, stated_unit, rows.notes)
    is_settled = rows.has_dates or stated_unit or column.unit or len(rows.notes) > noted
    note = rows.layout.format.note_on_time_unit(column.names[0], rows.is_json and any(rows.block_ids))
    if note and column.usual_unit and not is_settled:
        rows.notes.append(note)
    is_dated = abs(least) / PER_SECOND[unit] > EPOCH_RANGE_S[0]

    def seconds(moments: Floats) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):  # the check of the duration speaks of that
            elapsed: Floats = moments - least
            elapsed /= PER_SECOND[unit]
            # To the digits that the file can have meant, so that every way to write a time gives the same float.
            return np.round(elapsed, 6 if is_dated else 9, out=elapsed)

    table = table.with_columns(arrival=pl.Series(seconds(times.to_numpy()), nan_to_null=True))
    if "end" in table:
        end = rows.layout.columns.get("end")
        end_unit = end.unit if end and end.unit and not rows.has_dates else unit
        ends_s = seconds(floats(table, "end") * (PER_SECOND[unit] / PER_SECOND[end_unit]))
        taken_s = pl.lit(pl.Series(ends_s, nan_to_null=True)) - pl.col("arrival")
        is_likely = taken_s.is_between(0, EPOCH_RANGE_S[0] / 2)  # and not on another clock
        table = table.with_columns(latency=pl.coalesce(pl.col("^latency$"), pl.when(is_likely).then(taken_s.round(9))))
    return table, least / PER_SECOND[unit] if is_dated else None


def files_overlap(table: pl.DataFrame) -> bool:
    """Whether any file starts before the one before it has ended, or the files have no times to tell."""
    if "arrival" not in table:
        return table["file"].n_unique() > 1
    spans = table.group_by("file").agg(start=pl.min("arrival"), end=pl.max("arrival")).drop_nulls().sort("start")
    return bool(((spans["start"] < spans["end"].shift()) | (spans["start"] == spans["start"].shift())).any())


def with_arrivals(rows: Rows, table: pl.DataFrame) -> pl.DataFrame:
    """Every row gets an `arrival`. Where those do not share a clock, `clock` is equal for the rows that do."""
    if "conversation" not in table:
        if "arrival" not in table:
            return table.with_columns(arrival=0.0, clock=pl.int_range(pl.len()))
        return _timed_only(rows, table, table["arrival"].is_null())
    if "delay_after" in table:
        earlier_s = pl.col("delay_after").shift().over("thread")
        total_s = pl.when(earlier_s.is_not_null()).then(earlier_s + pl.coalesce(pl.col("^delay$"), 0.0))
        table = table.with_columns(delay=pl.coalesce(total_s, pl.col("^delay$")))
    if not rows.layout.format.has_start_times:
        return _timed_only(rows, table, table["arrival"].is_null()).with_columns(clock="conversation")
    if "wait_for" in table:
        return _timed_by_waits(rows, table)
    if "arrival" in table and not table["arrival"].has_nulls():
        return table
    return _timed_by_delays(rows, table)


def _timed_only(rows: Rows, table: pl.DataFrame, is_untimed: pl.Series) -> pl.DataFrame:
    """A row that is skipped anyway need not have a time."""
    if not is_untimed.any():
        return table
    if len(lines := table["line"].filter(is_untimed & table["kept"])):
        raise rows.missing("arrival", lines[0])
    return table.with_columns(arrival=pl.when(is_untimed).then(0.0).otherwise("arrival"))


def _latencies_s(table: pl.DataFrame) -> Floats:
    lengths = (integers(table[role].fill_null(0)) for role in ("input", "output"))
    logged_s = floats(table, "latency")
    return np.where(np.isnan(logged_s), sessions.assumed_latency_s(*lengths), logged_s)


def _timed_by_delays(rows: Rows, table: pl.DataFrame) -> pl.DataFrame:
    stated_s, thread = floats(table, "arrival"), integers(table["thread"])
    delay_s, is_untimed = floats(table, "delay"), np.isnan(stated_s)
    previous = sessions.previous_turns(thread, np.arange(len(table)))
    is_later = previous != NO_TURN
    delay_s = np.where(np.isnan(delay_s) & is_untimed & is_later, rows.layout.format.usual_delay_s, delay_s)
    gaps_s = np.where(is_later, _latencies_s(table)[previous] + delay_s, np.nan)
    _note_delayed(rows, int(np.count_nonzero(is_untimed & ~np.isnan(gaps_s))))
    starts_afresh = is_untimed & np.isnan(gaps_s)
    table = table.with_columns(delay=pl.Series(delay_s, nan_to_null=True), afresh=starts_afresh)
    if "arrival" in table:
        # A turn that is timed from one without a time has none either.
        is_adrift = pl.when(pl.col("afresh") | pl.col("arrival").is_not_null()).then("afresh").forward_fill()
        _timed_only(rows, table, table.select(is_adrift.over("thread")).to_series())
    else:
        table = table.with_columns(clock=pl.when("afresh").then(pl.int_range(pl.len())))
        table = table.with_columns(pl.col("clock").forward_fill().over("thread"))
    return table.with_columns(arrival=sessions.with_delayed_turns(np.where(starts_afresh, 0, stated_s), gaps_s, thread))


def _timed_by_waits(rows: Rows, table: pl.DataFrame) -> pl.DataFrame:
    """Only a request that waits for none is sent at its own time, or else at the start."""
    sent_s, latency_s = np.nan_to_num(floats(table, "arrival")).tolist(), _latencies_s(table).tolist()
    delay_s = np.nan_to_num(floats(table, "delay"))
    awaited = waits.in_order(waits.edges(table), table["line"])
    for request, earlier in awaited.items():
        sent_s[request] = max(sent_s[each] + latency_s[each] for each in earlier) + float(delay_s[request])
    _note_delayed(rows, len(awaited))
    clock = {} if "arrival" in table else {"clock": pl.col("conversation")}
    return table.with_columns(arrival=pl.Series(sent_s), delay=delay_s, **clock)


def _note_delayed(rows: Rows, count: int) -> None:
    if count:
        rows.notes.append(
            f"timed later turns by their delays ({count:,} of them), assuming that the turn before is served at "
            f"{sessions.PREFILL_TOKENS_PER_S:,} prompt tokens and {sessions.DECODE_TOKENS_PER_S} output tokens a second"
        )


def with_gaps(rows: Rows, table: pl.DataFrame) -> pl.DataFrame:
    """Without one clock, all arrivals are 0, and `gap` keeps the times within sessions until a rate is given."""
    if "clock" not in table or ("conversation" in table and table["clock"].n_unique() == 1):
        return table
    lacking = "start times of sessions" if "conversation" in table else "arrivals"
    rows.notes.append(f"found no {lacking}, so a rate draws them as a Poisson process")
    if "conversation" not in table:
        return table.with_columns(gap=pl.lit(None, pl.Float64))
    # Each session keeps its places in the file, and fills them in the order of time.
    clock = integers(table["clock"])
    order = np.empty(len(table), np.int64)
    order[np.argsort(clock, kind="stable")] = np.lexsort((floats(table, "arrival"), clock))
    return table[order].with_columns(arrival=0.0, gap=pl.col("arrival").diff().over("clock"))
