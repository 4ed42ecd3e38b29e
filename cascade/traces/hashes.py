"""From block ids, or named prefixes, to a prefix tree."""

from typing import NamedTuple

import numpy as np

from cascade.traces import limits
from cascade.traces.limits import TraceError
from cascade.traces.prefix_tree import ID_BYTES, NO_RUN, Integers, PrefixTree
from cascade.traces.sessions import NO_TURN


class Hashed(NamedTuple):
    """By request."""

    block_ids: list[bytes]  # packed, ID_BYTES each
    input_tokens: Integers
    output_tokens: Integers
    lines: Integers


class Blocks(NamedTuple):
    size: int
    cover_output: bool
    may_stop_short: bool = False  # of a request's end, as lists of token ids do


def settle_blocks(rows: Hashed, stated: int | None, may_cover_output: bool, notes: list[str]) -> Blocks:
    """The stated size or else the smallest power of two, provided that it fits every row that has ids."""
    counts = np.fromiter(map(len, rows.block_ids), np.int64) // ID_BYTES
    hashed = np.flatnonzero(counts)
    counts, inputs = counts[hashed], rows.input_tokens[hashed]
    covered = {True: inputs + rows.output_tokens[hashed], False: inputs} if may_cover_output else {False: inputs}
    sizes = [stated] if stated else [2**power for power in range(limits.MAX_TOKENS.bit_length() + 1)]

    nearest, nearest_fits = 0, np.zeros(len(hashed), bool)
    for hashes_partial_block in (True, False):
        for cover_output, tokens in covered.items():
            for size in sizes:
                fits = (tokens + hashes_partial_block * (size - 1)) // size == counts
                if fits.all():
                    notes += [] if stated else [f"inferred a block size of {size} tokens"]
                    if unhashed := np.count_nonzero(np.delete(rows.input_tokens, hashed) >= size):
                        notes.append(f"found no block ids for {unhashed:,} requests, so they share no prefix")
                    return Blocks(size, cover_output)
                if fits.sum() > nearest_fits.sum():
                    nearest, nearest_fits = size, fits
    odd = int(nearest_fits.argmin())
    expected = f"blocks of {stated or nearest} tokens" if stated or nearest else "any power-of-two block size"
    raise TraceError(
        f"{counts[odd]} hash_ids for {inputs[odd]} input tokens do not fit {expected}. "
        "Correct the line, or give the file's block size as trace_block_size.",
        int(rows.lines[hashed[odd]]),
    )


def fold_hashes(rows: Hashed, blocks: Blocks, next_turn: Integers) -> PrefixTree:
    """Cuts `rows.block_ids` down to the prompts in place, since a copy may take gigabytes."""
    prompts, inputs, outputs = rows.block_ids, rows.input_tokens.tolist(), rows.output_tokens.tolist()

    def whole_blocks(request: int, tokens: int) -> bytes:
        return prompts[request][: tokens // blocks.size * ID_BYTES]

    def repeats(follow_up: int, request: int) -> bool:
        if follow_up == NO_TURN or inputs[follow_up] < inputs[request] + outputs[request]:
            return False
        return prompts[follow_up].startswith(whole_blocks(request, inputs[request]))

    def answer(request: int, follow_up: int) -> bytes:
        """The ids of the prompt and output, where the file has them or the next turn reveals them."""
        has_own = not blocks.may_stop_short or len(prompts[request]) > inputs[request] * ID_BYTES
        if blocks.cover_output and has_own:
            follow_up = request
        elif not repeats(follow_up, request):
            return b""
        return whole_blocks(follow_up, inputs[request] + outputs[request] - 1)  # the last token gets no KV

    answers = [answer(request, follow_up) for request, follow_up in enumerate(next_turn.tolist())]
    for request, tokens in enumerate(inputs):
        prompts[request] = whole_blocks(request, tokens)
    return PrefixTree.fold(prompts, answers, blocks.size)


def keep_apart(block_ids: list[bytes], scopes: Integers) -> None:
    """Make ids match only within one scope. Renumbering each request's first is enough, and is done in place."""
    numbers: dict[tuple[int, bytes], int] = {}
    for request, scope in enumerate(scopes.tolist()):
        if ids := block_ids[request]:
            number = numbers.setdefault((scope, ids[:ID_BYTES]), len(numbers))
            block_ids[request] = number.to_bytes(ID_BYTES) + memoryview(ids)[ID_BYTES:]


def fold_named_prefixes(names: Integers, tokens: Integers) -> PrefixTree:
    """Requests with one prefix's name share its first tokens, as many as the shorter has. 0 tokens is no prefix."""
    has_prefix, span = tokens > 0, limits.MAX_TOKENS + 1
    runs, run_of = np.unique((names * span + tokens)[has_prefix], return_inverse=True)
    is_root = np.diff(runs // span, prepend=-1) != 0
    prompt_run = np.full(len(tokens), NO_RUN)
    prompt_run[has_prefix] = run_of
    parent = np.where(is_root, NO_RUN, np.arange(len(runs)) - 1)
    return PrefixTree(parent, runs % span, prompt_run, np.full(len(tokens), NO_RUN))
