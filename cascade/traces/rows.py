"""The rows that every reader produces, the checks on their values, and their assembly into a Trace."""

import math
import re
import warnings
from typing import NamedTuple

import numpy as np

from cascade.errors import CascadeError, CascadeWarning
from cascade.traces.prefix_tree import ID_BYTES, PrefixTree
from cascade.traces.trace import DEFAULT_CLASS, Trace, in_arrival_order

MAX_TOKENS = 100_000_000
# Much later than this, a float can no longer tell the steps of a simulation apart.
MAX_DURATION_S = 1e9

_THOUSANDS_OR_FRACTION = re.compile(r"\d{1,3}[.,]\d{3}")


class Row(NamedTuple):
    line: int
    arrival_s: float
    input_tokens: int
    output_tokens: int
    class_name: str = DEFAULT_CLASS
    block_ids: bytes = b""  # packed, ID_BYTES each
    turn_id: str | None = None
    previous_turn_id: str | None = None


class RowError(Exception):
    """A fault in one line of a trace; `load_trace` adds the file's name."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def parse_number(value: object, field: str, line: int) -> float:
    try:
        number = float(value) if type(value) in (int, float, str) else math.nan  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise RowError(line, f"{field} must be a finite number, not {value!r:.40}.")
    return number


def parse_tokens(value: object, field: str, line: int) -> int:
    if isinstance(value, str) and _THOUSANDS_OR_FRACTION.fullmatch(value.strip()):
        raise RowError(line, f"{field} is {value!r}, which is ambiguous. Write it without separators.")
    tokens = parse_number(value, field, line)
    if not tokens.is_integer() or not 0 <= tokens <= MAX_TOKENS:
        raise RowError(line, f"{field} must be a whole number from 0 to {MAX_TOKENS:,}, not {value!r:.40}.")
    return int(tokens)


def assemble(rows: list[Row], name: str, trace_format: str, block_size: int | None, sha256: str) -> Trace:
    block_size, notes = _settle_block_size([row for row in rows if row.block_ids], block_size)
    kept = _without_empty_requests(rows, name)
    arrival_s = np.array([row.arrival_s for row in kept], np.float64)
    if float(arrival_s.max()) - float(arrival_s.min()) > MAX_DURATION_S:
        raise CascadeError(
            f"{name} spans over 30 years, from line {kept[arrival_s.argmin()].line} to line "
            f"{kept[arrival_s.argmax()].line}. Check those arrivals, and their unit."
        )
    class_names = tuple(sorted({row.class_name for row in kept}))
    class_index = {class_name: index for index, class_name in enumerate(class_names)}
    trace = Trace(
        name=name,
        format=trace_format,
        arrival_s=arrival_s,
        input_tokens=np.array([row.input_tokens for row in kept], np.int64),
        output_tokens=np.array([row.output_tokens for row in kept], np.int64),
        class_index=np.array([class_index[row.class_name] for row in kept], np.int64),
        class_names=class_names,
        prefixes=_prefix_tree(kept, block_size or 1),
        block_size=block_size,
        skipped=len(rows) - len(kept),
        notes=notes,
        file_sha256=sha256,
    )
    return in_arrival_order(trace)


def _without_empty_requests(rows: list[Row], name: str) -> list[Row]:
    kept = [row for row in rows if row.input_tokens and row.output_tokens]
    if not kept:
        raise CascadeError(f"{name} holds no request with both input and output tokens.")
    if len(kept) < len(rows):
        first = next(row for row in rows if not (row.input_tokens and row.output_tokens))
        message = (
            f"{name}: skipped {len(rows) - len(kept):,} of {len(rows):,} requests that have no input or "
            f"no output tokens, the first on line {first.line}."
        )
        warnings.warn(message, CascadeWarning, stacklevel=2)
    return kept


def _settle_block_size(hashed: list[Row], stated: int | None) -> tuple[int | None, tuple[str, ...]]:
    """The stated size or else the smallest power of two, provided that it fits every row."""
    if not hashed:
        return None, ()
    tokens = np.array([row.input_tokens for row in hashed])
    ids = np.array([len(row.block_ids) // ID_BYTES for row in hashed])
    candidates = [stated] if stated else [2**power for power in range(MAX_TOKENS.bit_length() + 1)]
    fits = {size: -(-tokens // size) == ids for size in candidates}
    best = max(fits, key=lambda size: int(fits[size].sum()))
    if not fits[best].all():
        odd = int(fits[best].argmin())
        expected = f"blocks of {best} tokens" if stated or fits[best].any() else "any power-of-two block size"
        raise RowError(
            hashed[odd].line,
            f"{ids[odd]} hash_ids for {tokens[odd]} input tokens do not fit {expected}. "
            "Mend the line, or give the file's block size as trace_block_size.",
        )
    return best, () if stated else (f"inferred a block size of {best} tokens",)


def _prefix_tree(rows: list[Row], block_size: int) -> PrefixTree:
    def whole_blocks(row: Row, tokens: int) -> bytes:
        return row.block_ids[: tokens // block_size * ID_BYTES]

    follow_ups: dict[str | None, Row] = {}
    for row in sorted(rows, key=lambda row: row.arrival_s):
        if row.previous_turn_id is not None:
            follow_ups.setdefault(row.previous_turn_id, row)

    def answer(row: Row, prompt: bytes) -> bytes:
        """The ids of the prompt and output, as the next turn reveals them."""
        follow_up = follow_ups.get(row.turn_id)
        total_tokens = row.input_tokens + row.output_tokens
        if follow_up is None or follow_up.input_tokens < total_tokens:
            return b""
        if not follow_up.block_ids.startswith(prompt):
            return b""
        return whole_blocks(follow_up, total_tokens - 1)  # the last token's KV is never computed

    prompts = [whole_blocks(row, row.input_tokens) for row in rows]
    return PrefixTree.fold(prompts, list(map(answer, rows, prompts)), block_size)
