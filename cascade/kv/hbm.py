"""Paged HBM. An admitted request pins the blocks of its prompt that others share, and owns the rest."""

from cascade.compiler import compiled, inlined
from cascade.kv.cache import copy_of, join_ring, leave_ring, store, trim
from cascade.kv.checkpoints import take_up_state
from cascade.kv.index import held_tokens
from cascade.kv.state import HBM, Cache, Claim, KvManager
from cascade.traces.prefix_tree import NO_RUN


@compiled
def hbm_of(kv: KvManager, claim: Claim) -> Cache:
    return kv.caches[HBM, claim.instance]


@compiled
def free_blocks(hbm: Cache) -> int:
    """Blocks that nobody has pinned. Cached prefixes give way to whoever needs them."""
    return hbm.capacity_blocks - hbm.pinned_blocks


@compiled
def free_tokens(kv: KvManager, instance: int) -> int:
    return free_blocks(kv.caches[HBM, instance]) * kv.settings.block_size


@inlined
def _own_blocks(kv: KvManager, claim: Claim, tokens: int) -> int:
    beside_kv = claim.state_blocks + kv.settings.draft_blocks
    return -(-tokens // kv.settings.block_size) - kv.runs[claim.own_run].start + beside_kv


@compiled
def count_pins(kv: KvManager, claim: Claim, tokens: int, change: int) -> None:
    """Count a request of this length in (+1) or out (−1), and change nothing else.

    `free_blocks` then tells what would happen, and the opposite call undoes it.
    """
    hbm = hbm_of(kv, claim)
    hbm.pinned_blocks += change * _own_blocks(kv, claim, tokens)
    run_index = claim.shared_run
    while run_index != NO_RUN:
        run, copy = kv.runs[run_index], kv.copies[copy_of(kv, hbm, run_index)]
        if copy.pins == 0 or copy.pins + change == 0:
            hbm.pinned_blocks += change * (run.end - run.start)
        copy.pins += change
        run_index = run.parent


@compiled
def reserve(kv: KvManager, claim: Claim, tokens: int) -> None:
    """Take room for a whole prefill, which must be free, and note how much of it is already there."""
    hbm = hbm_of(kv, claim)
    claim.hbm_tokens = held_tokens(kv, hbm, claim, tokens)
    if kv.settings.to_state:
        take_up_state(kv, hbm, claim)
    run_index = claim.own_run
    while run_index != NO_RUN:
        index = copy_of(kv, hbm, run_index)
        if not kv.copies[index].pins:
            leave_ring(kv.copies, hbm, index)
        run_index = kv.runs[run_index].parent
    kv.copies[copy_of(kv, hbm, claim.own_run)].blocks = 0  # these become its own blocks again
    count_pins(kv, claim, tokens, +1)
    trim(kv, hbm)


@compiled
def mark_computed(kv: KvManager, claim: Claim, tokens: int) -> None:
    """Make the first tokens of a reserved prompt a hit for other requests."""
    hbm, blocks = hbm_of(kv, claim), tokens // kv.settings.block_size
    run_index = claim.shared_run
    while run_index != NO_RUN:
        run = kv.runs[run_index]
        wanted = min(blocks, run.end) - run.start
        if wanted > 0:
            copy = kv.copies[copy_of(kv, hbm, run_index)]
            if copy.blocks >= wanted:
                return  # and so is everything before it
            copy.blocks = wanted
        run_index = run.parent


@compiled
def release(kv: KvManager, claim: Claim, reserved_tokens: int, last_run: int, computed_tokens: int) -> None:
    """Give back a request's room. What it computed stays cached, along the path that ends in `last_run`."""
    hbm = hbm_of(kv, claim)
    count_pins(kv, claim, reserved_tokens, -1)
    run_index = claim.shared_run
    while run_index != NO_RUN:
        index = copy_of(kv, hbm, run_index)
        if not kv.copies[index].pins:
            join_ring(kv.copies, hbm, index)
        run_index = kv.runs[run_index].parent
    store(kv, hbm, last_run, computed_tokens // kv.settings.block_size)
    trim(kv, hbm)


@compiled
def drop_own_blocks(kv: KvManager, claim: Claim) -> None:
    """For a request that holds no room: of what it left cached, keep only the part that other requests share."""
    hbm = hbm_of(kv, claim)
    index = copy_of(kv, hbm, claim.own_run)
    leave_ring(kv.copies, hbm, index)
    kv.copies[index].blocks = 0
