"""The KV tiers of the reference simulator: plain dictionaries of single blocks."""

from collections import Counter, OrderedDict
from dataclasses import dataclass


class Tier:
    """An LRU cache. A block is named by its whole prefix, and a path is a sequence's list of blocks."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.blocks = OrderedDict()  # oldest first; each block's value is the path that leads to it

    def held(self, path):
        count = 0
        while count < len(path) and path[count] in self.blocks:
            count += 1
        return count

    def store(self, path, count):
        """Add the first blocks, and refresh all that are here, from last to first. Returns how many were new."""
        added = 0
        for position in reversed(range(len(path))):
            block = path[position]
            if position < count and block not in self.blocks:
                self.blocks[block] = path[: position + 1]
                added += 1
            if block in self.blocks:
                self.blocks.move_to_end(block)
        return added


class Hbm(Tier):
    def __init__(self, capacity):
        super().__init__(capacity)
        self.pins = Counter()  # hashed prompt blocks of admitted requests, computed or not
        self.owned = Counter()  # by request: its other blocks
        self.had_states = set()

    def has_state(self, block):
        return ("state", block, 0) in self.blocks

    def parts_of_state(self, block):
        return [part for part in self.blocks if part[:2] == ("state", block)]

    def keep_state(self, block, size):
        """As it is at the end of this block."""
        self.had_states.add(block)
        parts = self.parts_of_state(block) or [("state", block, at) for at in range(size)]
        self.store(parts, len(parts))

    def free(self):
        return self.capacity - len(self.pins) - self.owned.total()

    def trim(self):
        unpinned = [block for block in self.blocks if block not in self.pins]
        for block in unpinned[: max(0, len(unpinned) - self.free())]:
            for part in self.parts_of_state(block[1]) if block[0] == "state" else [block]:
                del self.blocks[part]


@dataclass
class Transfer:
    link: object
    starts_s: float
    ends_s: float


@dataclass
class Link:
    overhead_s: float
    seconds_per_token: float
    write_overhead_s: float
    write_s_per_token: float
    free_at_s: float = 0.0

    def write(self, now, tokens):
        if tokens > 0:
            self.free_at_s = max(self.free_at_s, now) + (self.write_overhead_s + tokens * self.write_s_per_token)

    def carry(self, now, tokens):
        if tokens <= 0:
            return Transfer(self, now, now)
        starts_s = max(self.free_at_s, now)
        self.free_at_s = starts_s + (self.overhead_s + tokens * self.seconds_per_token)
        return Transfer(self, starts_s, self.free_at_s)

    def give_back(self, transfer, now, awaited):
        """Returns how many of the awaited transfers move up."""
        unspent_s = transfer.ends_s - max(now, transfer.starts_s)
        behind = [other for other in awaited if other.link is self and other.ends_s > transfer.ends_s]
        self.free_at_s -= unspent_s
        for other in behind:
            other.starts_s, other.ends_s = other.starts_s - unspent_s, other.ends_s - unspent_s
        return len(behind)


def transfer_s(sources, tokens, block_size, now):
    """The time to restore this long a prefix. `sources` has the links that each block must cross, by its end."""
    crossings = [link for end, links in sources.items() if end <= tokens for link in links]
    used = {id(link): link for link in crossings}.values()
    delays_s = sum(max(0, link.free_at_s - now) + link.overhead_s for link in used)
    return delays_s + sum(link.seconds_per_token * block_size for link in crossings)


@dataclass
class Node:
    dram: Tier
    nvme: Tier
    nvme_link: Link
    remote_link: Link

    def keep(self, path, count, block_size, now):
        """Write to the first tier that is on, and spill. Returns the number of new tokens."""
        added = spilled = 0
        if self.dram.capacity:
            self.nvme.store(path, 0)
            added = self.dram.store(path, count)
        elif self.nvme.capacity:
            added = spilled = self.nvme.store(path, count)
        while len(self.dram.blocks) > self.dram.capacity:
            block, prefix = self.dram.blocks.popitem(last=False)
            if self.nvme.capacity and block not in self.nvme.blocks:
                spilled += self.nvme.store(prefix, len(prefix))
        while len(self.nvme.blocks) > self.nvme.capacity:
            self.nvme.blocks.popitem(last=False)
        self.nvme_link.write(now, spilled * block_size)
        return added * block_size
