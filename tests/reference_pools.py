"""The reference simulator with two pools: each is the plain one, and a request's KV is pulled between them."""

import math

from reference import Reference
from reference_cache import Link, Transfer
from reference_policy import Fcfs, tpot_slack_s


class AsReceived(Fcfs):
    def order(self, job):
        return (not job.admitted, job.queued_s)


class PrefillPool(Reference):
    def __init__(self, decode, scenario, deployment):
        self.decode, self.seen, self.run_ends = decode, decode.seen, decode.run_ends
        self.build(scenario, deployment)
        self.believed.only_prefills = True
        self.policy.by_load = self.policy.by_prefix

    def end_prefill(self, job):
        job.phase, job.is_handed_off, job.admitted, job.tier = "prefilled", True, False, 1
        job.machine.awaiting_pull.append(job)
        self.hops[job] = Transfer(None, self.now, self.now + self.overheads.request_s)

    def end_hop(self, job):
        if job.phase != "prefilled":
            super().end_hop(job)
            return
        del self.hops[job]
        job.machine.jobs.remove(job)
        self.decode.receive(job)

    def let_go(self, job):
        if job in job.sender.awaiting_pull:
            self.seen["prefill held up by a pull"] += job.sender.due_s == math.inf and bool(
                job.sender.having("waiting")
            )
            job.sender.awaiting_pull.remove(job)
            self.unpin(job.sender.hbm, job, job.path, job.input_tokens)
            self.wake(job.sender)


class TwoPools(Reference):
    """The decode pool, which also takes the clients' calls."""

    def __init__(self, rows, scenario, deployment):
        own = {"policy": "fcfs", "router": scenario.decode_router}
        super().__init__(rows, scenario.model_copy(update=own), deployment)
        self.policy = AsReceived(self.believed, self.seen)
        self.prefill = PrefillPool(self, scenario.prefill_pool, deployment.prefill)
        self.pools, self.pulls, self.pull_links = [self.prefill, self], {}, {}
        for pool in self.pools:
            for machine in pool.machines:
                bytes_per_s = 1e9 * scenario.kv_transfer_gb_per_s / machine.ranks
                sizes = (self.kv.state_bytes, self.kv.bytes_per_token, 0, 0)
                self.pull_links[machine] = Link(*(size / bytes_per_s for size in sizes))

    def more_columns(self, tries):
        job = tries[-1] if tries and tries[-1].token_times else None
        return {
            "decode_wait_s": job and job.parts["decode_wait"],
            "transferred_tokens": job and job.transferred,
            "prefill_instance": job.sender.index // job.sender.ranks if job and job.transferred else None,
        }

    def offer(self, job):
        job.sender, job.queued_s = job.machine, self.now
        hits = {machine: self.held(machine.hbm, job) for machine in self.machines}
        local = self.policy.by_prefix(job, hits)
        tokens = job.input_tokens - hits[local] * self.scenario.decode_router.endswith("aware")
        links = (self.pull_links[job.sender], self.pull_links[local])
        handoff_s = max(link.overhead_s + tokens * link.seconds_per_token for link in links)
        handoff_s += self.overheads.request_s + self.believed.step([job.input_tokens - 1], [])
        if self.prefills_locally(job, local, hits[local], handoff_s):
            self.seen[f"prefilled locally by {self.scenario.local_prefill}"] += 1
            job.machine = local
            super().offer(job)
        else:
            job.handoff_s = handoff_s
            self.prefill.offer(job)

    def prefills_locally(self, job, local, hit, handoff_s):
        new, timing, target_s = job.input_tokens - hit, self.believed, job.deadline_s - self.now
        if self.scenario.local_prefill != "budget":
            return self.scenario.local_prefill == "threshold" and new < min(2048, 0.7 * job.input_tokens)
        remote_hit, restore_s = self.prefill.hit_and_its_time(job)
        ahead = job.sender.backlog(leaving_out=[other for other in job.sender.jobs if other.tier == 2])
        remote_s = max(self.prefill.believed.backlog(ahead, []), restore_s) + handoff_s
        remote_s += self.prefill.believed.guarded(job.input_tokens, remote_hit, [])
        local_s = timing.backlog(local.backlog(), local.contexts)
        local_s += self.scenario.guardband * timing.actual(job.input_tokens, hit, local.contexts)
        steps = (local.backlog() + new) // max(1, self.scenario.chunk_size - len(local.decodes) * timing.width)
        slack_s = tpot_slack_s(local, self.now) + steps * self.scenario.tokens_a_step * job.tpot_target_s
        has_room = len(local.jobs) < self.scenario.max_batch_size and new <= local.hbm.free() * self.size
        is_wanted = local_s <= target_s and (remote_s > target_s or remote_s > 2 * local_s)
        self.seen["kept remote for the decodes' sake"] += is_wanted and has_room and local_s > slack_s
        return is_wanted and has_room and local_s <= slack_s

    def receive(self, job):
        machine = job.machine = self.route(job)
        machine.routed += 1
        machine.jobs.append(job)
        job.queued_s, job.computed, job.protected = self.now, job.input_tokens - 1, False
        self.rank(job)
        self.join(job)
        self.wake(machine)

    def admit(self, job):
        job.queued_s = self.now
        if not job.is_handed_off:
            super().admit(job)
            return
        self.reserve(job)
        job.phase, job.junction = "loading", 0
        job.transferred = self.blocks_for(job.input_tokens) * self.size - job.hbm_tokens
        self.rank(job)
        self.pulls[job] = [self.pull_links[end].carry(self.now, job.transferred) for end in (job.sender, job.machine)]
        self.seen["pulled only what was missing"] += job.hbm_tokens > 0
        for side, leg in zip(("sender", "receiver"), self.pulls[job], strict=True):
            self.seen[f"queued at the {side}"] += leg.starts_s > self.now
        self.time_pulls()

    def time_pulls(self):
        for job, legs in self.pulls.items():
            self.hops[job] = Transfer(None, self.now, max(leg.ends_s for leg in legs))

    def end_hop(self, job):
        if self.pulls.pop(job, None):
            self.prefill.let_go(job)
        super().end_hop(job)

    def abort(self, job):
        if job.is_handed_off:
            self.seen[f"hand-off aborted while {job.phase}"] += 1
        for leg in self.pulls.pop(job, []):
            if leg.ends_s > self.now:
                others = [other for legs in self.pulls.values() for other in legs]
                self.seen["pull moved up"] += leg.link.give_back(leg, self.now, others)
        self.time_pulls()
        self.prefill.let_go(job)
        for block in job.own_blocks if job.is_handed_off else ():
            job.sender.hbm.blocks.pop(block, None)
        Reference.abort(self.prefill if job.machine is job.sender else self, job)

    def note_end(self, job):
        """The policy hears of it on the prefill instance."""
        machine, job.machine = job.machine, job.sender
        self.prefill.policy.note_end(job)
        job.machine = machine
