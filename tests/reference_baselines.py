"""The reference simulator's baselines from beyond the paper, and all its policies by name."""

import bisect
import math
import statistics
from collections import Counter, defaultdict

from reference_policy import Cascade, CascadeLiteral, CascadePlus, Edf, EdfDemote, Fcfs, Sjf, tpot_slack_s


class Shed(Fcfs):
    def route(self, job, hbm_hits):
        def prospects(machine):
            queue_s = self.timing.backlog(machine.backlog(), machine.contexts)
            ttft_s = queue_s + self.timing.actual(job.input_tokens, hbm_hits[machine], machine.contexts)
            return len(machine.jobs) >= 1.02 * self.scenario.max_batch_size, ttft_s

        chosen = min(hbm_hits, key=prospects)
        self.seen["routed unlike the paper"] += chosen is not self.by_prefix(job, hbm_hits)
        return chosen

    def accepts(self, job, hit, transfer_s):
        machine, contexts = job.machine, job.machine.contexts
        queue_s = self.timing.backlog(machine.backlog(), contexts)
        spare_s = job.due_s - job.arrival_s - self.timing.actual(job.input_tokens, hit, contexts)
        reasons = {
            "shed for the queue": queue_s > spare_s,
            "shed for the restore": transfer_s > spare_s,
            "shed for a slot": len(machine.jobs) >= 1.02 * self.scenario.max_batch_size,
        }
        applying = [reason for reason, applies in reasons.items() if applies]
        if len(applying) == 1:
            self.seen.update(applying)
        self.seen["overbooked"] += not applying and len(machine.jobs) >= self.scenario.max_batch_size
        return not applying


class Qoserve(EdfDemote):
    def order(self, job):
        left_s = self.timing.actual(job.prefill_tokens, job.computed, job.machine.contexts)
        return (0, job.deadline_s + 68 * left_s)

    def tier(self, job, contexts, now):
        is_late = self.slack(self.timing.actual, job, job.computed, contexts, now) < 0
        self.seen["late, but started"] += is_late and job.admitted and job.tier == 1
        return job.tier if job.admitted or job.tier == 2 else 1 + is_late

    def chunk_size(self, job, now):
        def largest(slack_s):
            def fits(size):
                tokens = size - len(contexts) * self.timing.width
                return tokens <= 0 or self.timing.step(contexts, [(job.computed, tokens)]) <= slack_s / 1.2

            return 128 + bisect.bisect_left(range(129, most + 1), True, key=lambda size: not fits(size))

        contexts, most = job.machine.contexts, max(2552, self.scenario.chunk_size)
        due = [
            max(one.token_times[0], one.deadline_s) + len(one.token_times) * one.tpot_target_s
            for one in job.machine.decodes
        ]
        size = largest(min(due, default=math.inf) - now)
        if job.prefill_tokens - job.computed > size:
            self.seen[{128: "smallest chunk", most: "largest chunk"}.get(size, "chunk sized by slack")] += 1
            self.seen["credit for an early first token"] += size > largest(tpot_slack_s(job.machine, now))
        return size


class Scorpio(Qoserve):
    chunk_size = Fcfs.chunk_size

    def __init__(self, timing, seen):
        super().__init__(timing, seen)
        self.outputs, self.tpot_targets_s = defaultdict(list), set()

    def order(self, job):
        self.tpot_targets_s.add(job.tpot_target_s)
        return (0, job.admitted_s) if job.admitted else (1, job.deadline_s)

    def victim(self, job):
        return (0, job.admitted_s)

    def like(self, job):
        return self.outputs[job.class_name, job.input_tokens.bit_length()]

    def lets_in(self, job):
        def is_quick_enough(outputs):
            total = math.floor(batch * (statistics.fmean([*job.machine.contexts, job.input_tokens]) + outputs / 2))
            tpot_s = self.timing.step([total] + [0] * (batch - 1), []) / self.scenario.tokens_a_step
            return self.timing.only_prefills or tpot_s < 0.99 * min(self.tpot_targets_s, default=job.tpot_target_s)

        batch = 1 + sum(other.admitted for other in job.machine.jobs)
        lets_in = is_quick_enough(statistics.fmean(self.like(job) or [0]))
        self.seen["kept out for TPOT"] += not lets_in
        return lets_in

    def note_end(self, job):
        if job.token_times:
            self.like(job).append(len(job.token_times))


class Vtc(Fcfs):
    def __init__(self, timing, seen):
        super().__init__(timing, seen)
        self.prompts, self.outputs = Counter(), Counter()  # by machine and tenant
        self.last_served = Counter()  # by machine
        self.ahead = {}  # by job: its tenant's prompts before its own
        self.decoding = set()

    def order(self, job):
        machine, account = job.machine, (job.machine, job.tenant)
        charge = 2 * self.outputs[account]
        if job.admitted:
            self.last_served[machine] = max(self.last_served[machine], self.ahead[job] + charge)
            self.seen["tenant passed another"] += any(other.index < job.index for other in machine.having("waiting"))
            return (0, job.admitted_s)
        if job in self.ahead:
            self.seen["charged while it waited"] += self.ahead[job] + charge > job.rank[2]
        else:
            self.seen["counter lifted"] += 0 < self.prompts[account] < self.last_served[machine] - charge
            self.ahead[job] = max(self.prompts[account], self.last_served[machine] - charge, 1)
            self.prompts[account] = self.ahead[job] + job.input_tokens
        return (1, self.ahead[job] + charge)

    def victim(self, job):
        return (0, job.admitted_s)

    def note_decoding(self, job):
        if job not in self.decoding:
            self.decoding.add(job)
            self.outputs[job.machine, job.tenant] += 1

    def note_step(self, machine, tokens):
        for job in self.decoding:
            self.outputs[machine, job.tenant] += tokens * (job.machine is machine)

    def note_end(self, job):
        if job in self.decoding:
            self.decoding.remove(job)
        elif job in self.ahead:  # else a decode instance prefilled it
            self.outputs[job.machine, job.tenant] += len(job.token_times)
            self.prompts[job.machine, job.tenant] -= job.input_tokens * (job.admitted_s is None)


POLICIES = {
    "fcfs": Fcfs,
    "edf": Edf,
    "sjf": Sjf,
    "cascade": Cascade,
    "cascade-literal": CascadeLiteral,
    "edf-demote": EdfDemote,
    "shed": Shed,
    "qoserve": Qoserve,
    "vtc": Vtc,
    "scorpio": Scorpio,
    "cascade-plus": CascadePlus,
}
