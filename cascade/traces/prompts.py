"""Whole prompts, from counts that leave a part out; and the prefixes that they share, from whatever a file tells."""

import re

import numpy as np
import polars as pl

from cascade.traces import limits, reuse, sessions, waits
from cascade.traces.formats.roles import plain_name
from cascade.traces.formats.table import with_roles
from cascade.traces.gathering import Rows, floats, has_values, integers
from cascade.traces.hashes import Blocks, Hashed, fold_hashes, fold_named_prefixes, keep_apart, settle_blocks
from cascade.traces.limits import TraceError
from cascade.traces.prefix_tree import ID_BYTES, Integers, PrefixTree
from cascade.traces.sessions import NO_TURN

WHOLE, NEW, GROWING = "whole", "new", "growing"

_NEW_WITH_REPLIES = "new, with the replies"
_CONTEXT_MODES = {
    "deltas_without_responses": NEW,
    "deltas_with_responses": _NEW_WITH_REPLIES,
    "message_array_with_responses": WHOLE,
}
_MEANINGS = {
    WHOLE: "whole prompts",
    NEW: "only each turn's new text, and added the earlier turns and replies",
    _NEW_WITH_REPLIES: "only each turn's new text with the last reply, and added the earlier turns",
    GROWING: "whole prompts that each start with the turn before and its reply",
}
_APART = ("cache_read", "cache_write")
_ANTHROPICS_INPUT = re.compile("(?<!total)inputtokens$")
_MOST_TURNS = 0.8  # since contexts are also compacted
_ENOUGH_TURNS = 10  # to rule out that they all grew by chance


def with_cached_parts(rows: Rows, table: pl.DataFrame) -> pl.DataFrame:
    """`cache_read` and `cache_write` count apart from `input`, unless `whole_input` shows that it has them."""
    column = rows.layout.columns["input"]
    name = column.names[0]
    if "cache_read" in table or "cache_write" in table:
        is_said_apart = any(each.is_chosen for role, each in rows.layout.columns.items() if role in _APART)
        if not is_said_apart and not any(_ANTHROPICS_INPUT.search(plain_name(each)) for each in column.names):
            table = table.with_columns(whole_input="input")
        counts = dict.fromkeys(("cache_read", "cache_write", "whole_input", "cached_tokens"), pl.Int32)
        full, read = with_roles(table, model=pl.String, **counts), pl.col("cache_read")
        is_whole = pl.col("whole_input").is_not_null() & ~(read > pl.col("whole_input")).any().over("model")
        is_whole |= pl.col("cached_tokens").is_between(1, pl.col("input")).fill_null(False)
        apart = pl.when(~is_whole).then(pl.sum_horizontal(read, "cache_write")).otherwise(0)
        if full.select(apart.max()).item():
            rows.notes.append(f"added the tokens read from and written to the cache to {name}, which leaves them out")
        cached = pl.max_horizontal(read, "cached_tokens")
        table = table.with_columns(full.select(input=pl.col("input") + apart, cached_tokens=cached))
    is_served = ~pl.col("failed").fill_null(False) if "failed" in table else pl.lit(True)
    if "cached_tokens" in table and len(odd := table.filter(is_served, pl.col("cached_tokens") > pl.col("input"))):
        raise TraceError(
            f"more tokens are cached than {name} counts. If it leaves the cached ones out, name their column as in "
            "--trace-columns cache_read=NAME.",
            odd["line"][0],
        )
    return table


def with_history(rows: Rows, table: pl.DataFrame, stated: str | None) -> pl.DataFrame:
    """Where rows hold only new text, `input` becomes the whole prompt, and `own_input` keeps what the row said.

    `inherits` is the most that a turn takes over from the one before it. It is null where only hashes can tell.
    """
    if "thread" in table and table["thread"].is_duplicated().any():
        table = _with_meanings(rows, table, stated)
    elif stated in (NEW, GROWING) and "thread" not in table:
        raise TraceError(
            "names no sessions, which trace_prompts needs. Name their column, as in --trace-columns session=NAME."
        )
    if "meaning" in table and (table["meaning"] != WHOLE).any():
        meaning, is_timed = pl.col("meaning"), "arrival" in table and not table["arrival"].has_nulls()
        added = pl.col("input").cast(pl.Int64) + pl.when(meaning == NEW).then("output").otherwise(0).fill_null(0)
        added = (
            pl.when(pl.col("failed").fill_null(False) if "failed" in table else False)
            .then(0)
            .otherwise(added.fill_null(0))
        )
        earlier = (added.cum_sum() - added).over("thread", order_by="arrival" if is_timed else None)
        table = table.with_columns(
            own_input="input",
            input=pl.col("input") + pl.when(meaning.is_in([WHOLE, GROWING])).then(0).otherwise(earlier),
            inherits=pl.when(meaning == GROWING).then("input").when(meaning != WHOLE).then(earlier),
        )
    if len(lines := table["line"].filter(table["kept"] & (table["input"] > limits.MAX_TOKENS))):
        raise TraceError(f"the whole prompt has over {limits.MAX_TOKENS:,} tokens, which is the limit.", lines[0])
    return table


def _with_meanings(rows: Rows, table: pl.DataFrame, stated: str | None) -> pl.DataFrame:
    if stated is None and not rows.layout.format.may_hold_new_text:
        return table
    modes = with_roles(table, context_mode=pl.String)["context_mode"].str.to_lowercase()
    if stated is None and len(lines := table["line"].filter(~modes.is_in(list(_CONTEXT_MODES)))):
        raise TraceError(f"context_mode must be one of {', '.join(_CONTEXT_MODES)}.", lines[0])
    declared = pl.lit(modes.replace_strict(_CONTEXT_MODES, default=None, return_dtype=pl.String))
    table = table.with_columns(meaning=pl.lit(stated) if stated else declared)
    table = table.with_columns(pl.col("meaning").drop_nulls().first().over("thread"))
    reasons = dict.fromkeys(
        table["meaning"].drop_nulls().unique().sort(), "as asked" if stated else "as context_mode says"
    )
    if table["meaning"].has_nulls():
        meaning, evidence = _likely_meaning(rows, table.filter(pl.col("meaning").is_null()))
        reasons[meaning] = f"{evidence}; --trace-prompts {WHOLE if meaning == NEW else NEW} says otherwise"
        table = table.with_columns(pl.col("meaning").fill_null(meaning))
    name = rows.layout.columns["input"].names[0]
    rows.notes += [f"took {name} to count {_MEANINGS[meaning]}, {reason}" for meaning, reason in reasons.items()]
    return table


def _likely_meaning(rows: Rows, table: pl.DataFrame) -> tuple[str, str]:
    """AIPerf takes its rows for new text, and Dynamo takes the same rows for whole prompts."""
    if "cached_tokens" in table:
        return WHOLE, "since the rows have cache counts"
    is_timed = "arrival" in table and not table["arrival"].has_nulls()
    order = np.argsort(floats(table, "arrival"), kind="stable") if is_timed else np.arange(len(table))
    previous = sessions.previous_turns(integers(table["thread"]), order)
    later = np.flatnonzero(previous != NO_TURN)
    earlier, ids = previous[later], _block_ids(rows, table)
    pairs = [(ids[one], ids[other]) for one, other in zip(earlier, later, strict=True) if ids[one] and ids[other]]
    repeats = sum(one[:ID_BYTES] == other[:ID_BYTES] for one, other in pairs)
    # A lone id may be of a partial block, which changes as it fills.
    departs = sum(one[:ID_BYTES] != other[:ID_BYTES] and len(one) > ID_BYTES for one, other in pairs)
    if repeats >= max(departs, 1):
        return WHOLE, "since later turns repeat their session's first block"
    inputs, outputs = floats(table, "input"), floats(table, "output")
    least = inputs[earlier] + (1 if len(later) >= _ENOUGH_TURNS else outputs[earlier])
    if not departs and np.count_nonzero(inputs[later] >= least) >= _MOST_TURNS * len(later):
        return WHOLE, "since they grow from turn to turn"
    return NEW, "as AIPerf does"


def _block_ids(rows: Rows, table: pl.DataFrame) -> list[bytes]:
    positions = table["hash_ids"].to_list() if "hash_ids" in table else [None] * len(table)
    return [b"" if at is None else rows.block_ids[at] for at in positions]


def prefixes_of(rows: Rows, table: pl.DataFrame, block_size: int | None) -> tuple[PrefixTree, int | None]:
    """With the block size, which is 1 where the prefixes do not come from hashes."""
    tree, size = _stated_prefixes(rows, table, block_size)
    if "inherits" in table:
        return _grown(tree, table, "inherits"), size or 1
    if size is None and has_values(table, "cached_tokens"):
        tree = _grown(tree, table, "cached_tokens")
        logged, built = int(table["cached_tokens"].cast(pl.Int64).sum()), tree.repeated_tokens(of_answers=True)
        shortfall = (
            f", but {1 - built / logged:.0%} of those were cached before the log began" if built < 0.99 * logged else ""
        )
        rows.notes.append(f"built prefixes that reuse the {logged:,} tokens which the log counts as cached{shortfall}")
        return tree, 1
    if size is None and "thread" in table and table["thread"].is_duplicated().any():
        rows.notes.append(
            "found sessions, but no hashes or cache counts, so their turns share nothing; "
            f"--trace-prompts {GROWING} takes each to start with the one before"
        )
    return tree, size


def _grown(base: PrefixTree, table: pl.DataFrame, role: str) -> PrefixTree:
    order = np.argsort(floats(table, "arrival"), kind="stable")
    requests = np.arange(len(table))
    thread = integers(table["thread"])[order] if "thread" in table else requests
    shared, inputs, outputs = (integers(table[name].fill_null(0))[order] for name in (role, "input", "output"))
    if role == "cached_tokens":
        source = reuse.likely_sources(shared, thread, inputs, outputs)
    else:
        inputs[table[role].is_null().to_numpy()[order]] = 0
        source = sessions.previous_turns(thread, requests)
        source[inputs < np.maximum(1, inputs[source])] = NO_TURN  # a context that shrank was written anew
    return reuse.grown(base.select(order), source, shared, inputs, outputs).select(np.argsort(order))


def _stated_prefixes(rows: Rows, table: pl.DataFrame, block_size: int | None) -> tuple[PrefixTree, int | None]:
    trace_format, inputs = rows.layout.format, table["own_input" if "own_input" in table else "input"]
    if "prefix_id" in table and "prefix_tokens" in table:
        size, tokens = block_size or 1, table["prefix_tokens"].fill_null(0)
        if len(longer := table.filter(tokens > inputs)):
            raise TraceError("the prefix is longer than the whole input, which must include it.", longer["line"][0])
        names = integers(table["prefix_id"].rank("dense").fill_null(0))
        return fold_named_prefixes(names, np.where(names > 0, integers(tokens) // size * size, 0)), size
    if not rows.block_ids or not any(ids := _block_ids(rows, table)):
        return PrefixTree.without_runs(len(table)), None
    rows.block_ids.clear()  # so that an id list which is cut or renumbered is freed
    if (scopes := _id_scopes(table)) is not None:
        keep_apart(ids, scopes)
    hashed = Hashed(ids, integers(inputs), integers(table["output"]), integers(table["line"]))
    if trace_format.ids_are_tokens:
        blocks = Blocks(1, cover_output=True, may_stop_short=True)
    else:
        stated = block_size or _recorded_block_size(table) or trace_format.block_size
        blocks = settle_blocks(hashed, stated, trace_format.hashes_may_cover_output, rows.notes)
    return fold_hashes(hashed, blocks, _next_turns(table)), blocks.size


def _id_scopes(table: pl.DataFrame) -> Integers | None:
    """Equal for the rows whose block ids can match: those of a session, of a file, or all."""
    if "hash_scope" not in table and "id_scope" not in table:
        return None
    stated = with_roles(table, hash_scope=pl.String)["hash_scope"].str.to_lowercase()
    if len(lines := table["line"].filter(~stated.is_in(["local", "global"]))):
        raise TraceError("hash_id_scope must be local, for ids that hold within one session, or global.", lines[0])
    by_file = pl.col("file") + 1 if "id_scope" in table else pl.lit(0)
    local = -pl.col("conversation").rank("dense").cast(pl.Int64) if "conversation" in table else by_file
    scope = pl.when(stated == "local").then(local).when(stated == "global").then(0).otherwise(by_file)
    return integers(table.select(scope).to_series())


def _recorded_block_size(table: pl.DataFrame) -> int | None:
    if "block_size" not in table or (recorded := table.select("line", "block_size").drop_nulls()).is_empty():
        return None
    size: int = recorded["block_size"][0]
    if len(others := recorded.filter(pl.col("block_size") != size)):
        raise TraceError(f"the block size changes from {size} to {others['block_size'][0]}.", others["line"][0])
    return size


def _next_turns(table: pl.DataFrame) -> Integers:
    order = np.argsort(table["arrival"].to_numpy(), kind="stable")
    if "awaits" in table and ("wait_for" not in table or "session" not in table):
        previous = waits.first_awaited(table)
    elif "thread" in table:
        previous = sessions.previous_turns(integers(table["thread"]), order)
    else:
        previous = np.full(len(table), NO_TURN)
    return sessions.next_turns(previous, order)
