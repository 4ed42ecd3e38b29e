"""Writing to a node's DRAM, and spilling from there to its NVMe."""

from cascade.compiler import compiled
from cascade.kv.cache import copy_of, evict_oldest, excess_blocks, held_blocks, store, trim
from cascade.kv.links import delay_s, occupy
from cascade.kv.state import DRAM, NVME, Claim, KvManager


@compiled
def has_dram(kv: KvManager) -> bool:
    return kv.caches[DRAM, 0].capacity_blocks > 0


@compiled
def keep_in_pool(kv: KvManager, node: int, last_run: int, tokens: int, now_s: float) -> int:
    """Put a path's first tokens in DRAM, or without DRAM on NVMe. Returns how many were new there."""
    block_size = kv.settings.block_size
    dram, nvme = kv.caches[DRAM, node], kv.caches[NVME, node]
    added = spilled = 0
    if nvme.capacity_blocks:
        # With DRAM this only refreshes what NVMe has, so that its order too is by last use.
        added = spilled = store(kv, nvme, last_run, 0 if dram.capacity_blocks else tokens // block_size)
    if dram.capacity_blocks:
        added = store(kv, dram, last_run, tokens // block_size)
    while excess_blocks(dram) > 0:
        run, blocks = evict_oldest(kv, dram)
        if nvme.capacity_blocks and kv.copies[copy_of(kv, nvme, run)].blocks < blocks:
            # A block is useless without its prefix, so whatever NVMe lacks of that goes along.
            spilled += store(kv, nvme, run, kv.runs[run].start + blocks)
    trim(kv, nvme)
    occupy(kv.links[NVME, node], now_s, spilled * block_size)
    return added * block_size


@compiled
def write_through(kv: KvManager, claim: Claim, last_run: int, tokens: int, now_s: float) -> None:
    """Copy computed blocks out of HBM. Nobody waits for this, but later transfers queue behind it."""
    occupy(kv.links[DRAM, claim.instance], now_s, keep_in_pool(kv, claim.node, last_run, tokens, now_s))


@compiled
def spill_round_trip_s(kv: KvManager, claim: Claim, tokens: int, now_s: float) -> float:
    """The time to write what DRAM lacks of a victim's KV, and to read all of it back."""
    block_size, link = kv.settings.block_size, kv.links[DRAM, claim.instance]
    blocks = tokens // block_size
    unwritten = max(0, blocks - held_blocks(kv, kv.caches[DRAM, claim.node], claim.own_run))
    moved_s = (unwritten + blocks) * block_size * link.seconds_per_token
    return delay_s(link, now_s) + link.overhead_s + moved_s
