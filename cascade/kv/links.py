"""Shared links, and the time that a restore takes over them (Eq. 6 and 7)."""

from cascade.compiler import Table, compiled, new_table
from cascade.kv.state import Link
from cascade.profiles.deployment import Deployment
from cascade.records import FROM_NVME, LEGS, Offer


@compiled
def occupy(link: Link, now_s: float, tokens: int) -> float:
    """Queue a read behind the transfers already on the link, and return when it ends."""
    return _queue(link, now_s, transfer_s(tokens, link.overhead_s, link.seconds_per_token)) if tokens > 0 else now_s


@compiled
def write(link: Link, now_s: float, tokens: int) -> None:
    if tokens > 0:
        _queue(
            link, now_s, transfer_s(tokens * link.write_factor, link.overhead_s - link.state_s, link.seconds_per_token)
        )


@compiled
def _queue(link: Link, now_s: float, seconds: float) -> float:
    link.free_at_s = max(link.free_at_s, now_s) + seconds
    link.busy_s += seconds
    return link.free_at_s


@compiled
def delay_s(link: Link, now_s: float) -> float:
    """The wait for the link, and its fixed overhead δ."""
    return max(0.0, link.free_at_s - now_s) + link.overhead_s


@compiled
def transfer_s(size: float, overhead_s: float, seconds_per_unit: float) -> float:
    """The time to move KV along a path, given the sums over its links (Eq. 6). Bytes or tokens alike."""
    return overhead_s + size * seconds_per_unit


@compiled
def restorable(budget_s: float, overhead_s: float, seconds_per_unit: float) -> float:
    """The most that a path can deliver within the budget (Eq. 7)."""
    return max(0.0, budget_s - overhead_s) / seconds_per_unit


@compiled
def restore_s(offer: Offer, tokens: int) -> float:
    """Eq. 6 over every source needed to have this long a prefix in HBM."""
    seconds, reached = 0.0, offer.hbm_tokens
    for source in range(LEGS):
        end = min(tokens, offer.end_tokens[source])
        if end > reached:
            seconds += transfer_s(end - reached, offer.overhead_s[source], offer.seconds_per_token[source])
            reached = end
    return seconds


@compiled
def restorable_tokens(offer: Offer, budget_s: float, block_size: int) -> int:
    """Eq. 7 source by source: the longest block-aligned prefix that can be in HBM within the budget."""
    reached = offer.hbm_tokens
    for source in range(LEGS):
        tokens = offer.end_tokens[source] - reached
        if tokens > 0:
            affordable = restorable(budget_s, offer.overhead_s[source], offer.seconds_per_token[source])
            if affordable < tokens:
                return reached + int(affordable) // block_size * block_size
            budget_s -= transfer_s(tokens, offer.overhead_s[source], offer.seconds_per_token[source])
            reached += tokens
    return reached


def idle_links(deployment: Deployment, kv_bytes_per_token: float) -> Table[Link]:
    """From DRAM, and from NVMe."""
    speeds = (deployment.dram_link, deployment.nvme_link)
    links: Table[Link] = new_table(
        Link,
        len(speeds),
        overhead_s=[speed.overhead_s for speed in speeds],
        seconds_per_token=[speed.seconds_per_byte * kv_bytes_per_token for speed in speeds],
    )
    return links


def price(offer: Offer, ends_tokens: tuple[int, int, int], links: Table[Link], now_s: float) -> None:
    """Fill in the offer of a prefix that ends at these places in HBM, in DRAM and on NVMe."""
    (hbm_end, dram_end, nvme_end), dram, nvme = ends_tokens, links[0], links[1]
    offer.hbm_tokens, offer.hit_tokens = hbm_end, nvme_end
    offer.end_tokens[:] = dram_end, dram_end, nvme_end
    offer.overhead_s[:] = dram.overhead_s
    offer.seconds_per_token[:] = dram.seconds_per_token
    offer.overhead_s[FROM_NVME] = delay_s(nvme, now_s) + (0.0 if dram_end > hbm_end else dram.overhead_s)
    offer.seconds_per_token[FROM_NVME] += nvme.seconds_per_token
