"""Which rows of a log become requests: the calls that gave a reply, of the models that the user chose."""

from collections import Counter
from fnmatch import fnmatchcase

import polars as pl

from cascade.traces.files import Places
from cascade.traces.gathering import Rows
from cascade.traces.limits import TraceError

ALL_MODELS = "all"

_MOST_LISTED = 8


def with_served(rows: Rows, table: pl.DataFrame) -> pl.DataFrame:
    failed = pl.col("failed").fill_null(False) if "failed" in table else pl.lit(False)
    has_reply = (pl.col("output") > 0) & ~failed
    if not rows.layout.format.may_lack_counts and len(faulty := table.filter(has_reply & pl.col("input").is_null())):
        raise rows.missing("input", faulty["line"][0])
    return table.with_columns(served=(has_reply & (pl.col("input") > 0)).fill_null(False))


def of_models(kinds: list[Rows], tables: list[pl.DataFrame], wanted: str | None) -> dict[Rows, pl.DataFrame]:
    """The tables that have any request left. `kept` marks those, and `counted` all the rows of the chosen models."""
    counts: Counter[str] = Counter()
    for table in (each for each in tables if "model" in each):
        counts.update(dict(table.filter("served")["model"].drop_nulls().value_counts().sort("model").iter_rows()))
    names = _chosen(counts, wanted, may_mix=all(rows.layout.format.mixes_models for rows in kinds))
    chosen = {}
    for rows, table in zip(kinds, tables, strict=True):
        is_counted = pl.lit(names is None)
        if names is not None and "model" in table:  # a call that failed may name no model
            is_counted = pl.col("model").is_in(names).fill_null(~pl.col("served"))
        marked = table.with_columns(counted=is_counted, kept=is_counted & pl.col("served"))
        if marked["kept"].any():
            chosen[rows] = marked
    if kinds and not chosen:
        raise TraceError("holds no request with both input and output tokens.")
    for rows in list(chosen)[:1]:
        if names is not None and len(names) < len(counts):
            kept = Counter({name: counts[name] for name in names})
            rows.notes.append(
                f"kept {_listed(kept)}, and left out {(counts - kept).total():,} requests of other models"
            )
        elif len(counts) > 1:
            rows.notes.append(f"plays the requests of {len(counts):,} models on one: {_listed(counts)}")
    return chosen


def _chosen(counts: Counter[str], wanted: str | None, may_mix: bool) -> list[str] | None:
    """None for all."""
    if wanted is None and len(counts) > 1 and not may_mix:
        raise TraceError(
            f"holds requests for {len(counts):,} models: {_listed(counts)}. Choose with trace_model, as in "
            f"--trace-model {counts.most_common(1)[0][0]!r:.80}; or play them all on one model, with --trace-model all."
        )
    if wanted in (None, ALL_MODELS):
        return None
    if not counts:
        raise TraceError("names no model for trace_model to choose. Name its column, as in --trace-columns model=NAME.")
    names = (
        [wanted] if wanted in counts else [name for name in counts if fnmatchcase(name.lower(), str(wanted).lower())]
    )
    if not names:
        raise TraceError(f"has no request for the model {wanted!r}, only for {_listed(counts)}. Correct trace_model.")
    return [str(name) for name in names]


def _listed(counts: Counter[str]) -> str:
    shown = [f"{name!r:.80} ({count:,})" for name, count in counts.most_common(_MOST_LISTED)]
    return ", ".join([*shown, "…"] if len(counts) > _MOST_LISTED else shown)


def count_skipped(table: pl.DataFrame, places: Places, cautions: list[str]) -> int:
    lines = table["line"].filter(table["counted"] & ~table["kept"])
    if len(lines):
        cautions.append(
            f"skipped {len(lines):,} of {table['counted'].sum():,} rows that are failed calls, repeat the header, "
            f"or have no input or no output tokens, the first on {places.describe(lines[0])}."
        )
    return len(lines)
