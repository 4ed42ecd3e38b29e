"""The cluster-wide index: where a request's prefix is, and what restoring it would cost."""

from cascade.compiler import Table, compiled, inlined, prefetch
from cascade.kv.cache import copy_index, held_blocks
from cascade.kv.checkpoints import resumable_blocks, resumable_run
from cascade.kv.links import delay_s
from cascade.kv.state import DRAM, HBM, NVME, REMOTE, TIERS, Cache, Claim, KvManager
from cascade.records import FROM_NVME, LOCAL_DRAM, NOBODY, REMOTE_DRAM, Instance, Offer
from cascade.traces.prefix_tree import NO_RUN

_PREFETCHED_COPIES = 24  # beyond those, the processor sees the pattern


@compiled
def assign(kv: KvManager, claim: Claim, instance: int) -> None:
    claim.instance, claim.node = instance, instance // kv.settings.instances_per_node


@compiled
def prefetch_arrivals(kv: KvManager, request: int) -> None:
    """Ask early for what routing will read: the next request's copies, and the runs of the one after."""
    if request + 2 < len(kv.claims):
        prefetch(kv.runs[kv.claims[request + 2].shared_run])
        prefetch(kv.runs[kv.claims[request + 2].own_run])
        own_run, run = kv.runs[kv.claims[request + 1].own_run], kv.runs[kv.claims[request + 1].shared_run]
        prefetch(kv.runs[run.parent])
        for tier in (HBM, NVME):
            prefetch(kv.copies[copy_index(own_run, 0, tier)])
        for copy in range(0, min(TIERS * run.holders, _PREFETCHED_COPIES), 2):
            prefetch(kv.copies[run.first_copy + copy])


@compiled
def find_hbm_hits(kv: KvManager, claim: Claim, tokens: int, instances: Table[Instance]) -> None:
    """Set every instance's `hbm_hit_tokens` for a request that is yet to be routed."""
    for index in range(len(instances)):
        instances[index].hbm_hit_tokens = 0
    block_size = kv.settings.block_size
    most = (tokens - 1) // block_size
    run_index = claim.shared_run
    while run_index != NO_RUN:
        run = kv.runs[run_index]
        for holder in range(run.holders):
            index = copy_index(run, holder, HBM)
            blocks, owner = resumable_blocks(kv, run, index), kv.copies[index].owner
            if blocks and not instances[owner].hbm_hit_tokens:
                instances[owner].hbm_hit_tokens = min(blocks, most) * block_size
        run_index = run.parent


@compiled
def hbm_hit_tokens(kv: KvManager, claim: Claim, tokens: int, instance: int) -> int:
    """The same for one instance."""
    block_size, run_index = kv.settings.block_size, claim.shared_run
    while run_index != NO_RUN:
        run = kv.runs[run_index]
        for holder in range(instance if run.holders == kv.settings.instances else 0, run.holders):
            index = copy_index(run, holder, HBM)
            blocks, owner = resumable_blocks(kv, run, index), kv.copies[index].owner
            if owner == instance and blocks:
                return min(blocks, (tokens - 1) // block_size) * block_size
            if owner in (instance, NOBODY):
                break
        run_index = run.parent
    return 0


@compiled
def _longest_anywhere(kv: KvManager, tier: int, run_index: int, above: int, most: int) -> tuple[int, int]:
    """The longest prefix in any node's tier, between `above` and `most` blocks, and the first node with it."""
    longest, node = above, NOBODY
    while kv.settings.crosses_nodes and run_index != NO_RUN and node == NOBODY and kv.runs[run_index].end > above:
        run = kv.runs[run_index]
        for holder in range(run.holders if run.start < most else 0):
            copy = kv.copies[copy_index(run, holder, tier)]
            blocks = min(run.start + copy.blocks, most)
            if copy.blocks and (blocks > longest or (blocks == longest and copy.owner < node)):
                longest, node = blocks, copy.owner
        run_index = run.parent
    return longest, node


@compiled
def held_tokens(kv: KvManager, cache: Cache, claim: Claim, tokens: int) -> int:
    """The prefix that one cache can supply of a prefill, whose last token is always computed."""
    block_size = kv.settings.block_size
    if cache.tier == HBM and not kv.settings.keeps_prefixes:
        return 0
    if cache.tier == HBM and kv.settings.to_state:
        run_index = resumable_run(kv, cache, claim)
        blocks = 0 if run_index == NO_RUN else kv.runs[run_index].end
    else:
        blocks = held_blocks(kv, cache, claim.own_run)
    return min(blocks, (tokens - 1) // block_size) * block_size


@compiled
def lookup(kv: KvManager, claim: Claim, tokens: int, now_s: float) -> Offer:
    """What is cached of a prefill, nearest tier first."""
    hbm_tokens = held_tokens(kv, kv.caches[HBM, claim.instance], claim, tokens)
    return lookup_beyond_hbm(kv, claim, tokens, hbm_tokens, now_s)


@compiled
def lookup_beyond_hbm(kv: KvManager, claim: Claim, tokens: int, hbm_tokens: int, now_s: float) -> Offer:
    block_size, offer = kv.settings.block_size, kv.offer
    in_hbm, most = hbm_tokens // block_size, (tokens - 1) // block_size
    if kv.settings.stages_in_dram:
        most = min(most, max(in_hbm, kv.caches[DRAM, claim.node].capacity_blocks))

    in_dram = max(in_hbm, min(most, held_blocks(kv, kv.caches[DRAM, claim.node], claim.own_run)))
    in_any_dram, _ = _longest_anywhere(kv, DRAM, claim.own_run, in_dram, most)
    on_nvme = max(in_any_dram, min(most, held_blocks(kv, kv.caches[NVME, claim.node], claim.own_run)))
    anywhere, node = _longest_anywhere(kv, NVME, claim.own_run, on_nvme, most)

    offer.hbm_tokens = in_hbm * block_size
    offer.end_tokens[LOCAL_DRAM] = in_dram * block_size
    offer.end_tokens[REMOTE_DRAM] = in_any_dram * block_size
    offer.end_tokens[FROM_NVME] = offer.hit_tokens = anywhere * block_size
    offer.nvme_node = claim.node if node == NOBODY else node
    _price_sources(kv, claim, offer, now_s)
    return offer


@inlined
def _price_sources(kv: KvManager, claim: Claim, offer: Offer, now_s: float) -> None:
    """A token pays for every link on its path; a link's delay is paid once, by the first source to use it."""
    dram, remote = kv.links[DRAM, claim.instance], kv.links[REMOTE, claim.node]
    nvme = kv.links[NVME, offer.nvme_node]
    dram_delay_s, remote_delay_s = delay_s(dram, now_s), delay_s(remote, now_s)

    offer.overhead_s[LOCAL_DRAM] = dram_delay_s
    offer.seconds_per_token[LOCAL_DRAM] = dram.seconds_per_token
    if offer.end_tokens[LOCAL_DRAM] > offer.hbm_tokens:
        dram_delay_s = 0.0

    offer.overhead_s[REMOTE_DRAM] = remote_delay_s + dram_delay_s
    offer.seconds_per_token[REMOTE_DRAM] = remote.seconds_per_token + dram.seconds_per_token
    if offer.end_tokens[REMOTE_DRAM] > offer.end_tokens[LOCAL_DRAM]:
        dram_delay_s = remote_delay_s = 0.0

    offer.overhead_s[FROM_NVME] = delay_s(nvme, now_s) + dram_delay_s
    offer.seconds_per_token[FROM_NVME] = nvme.seconds_per_token + dram.seconds_per_token
    if offer.nvme_node != claim.node:
        offer.overhead_s[FROM_NVME] += remote_delay_s
        offer.seconds_per_token[FROM_NVME] += remote.seconds_per_token
