"""The five policies of the reference simulator, written from their description: by loops, sorts and scans."""

from dataclasses import dataclass


@dataclass
class Timing:
    step_times: object
    scenario: object
    hbm_tokens: int

    def step(self, contexts, chunks):
        """`contexts` of the decodes, and the (context, tokens) of each prefill chunk."""
        terms = self.step_times.mixed if chunks else self.step_times.decode_only
        tokens = sum(new for _, new in chunks)
        return (
            self.step_times.by_tokens_s[len(contexts) + tokens]
            + terms.base_s
            + terms.decode_sequence_s * len(contexts)
            + terms.decode_context_s * sum(contexts)
            + terms.prefill_token_s * tokens
            + terms.prefill_pair_s * sum(new * (context + new / 2) for context, new in chunks)
        )

    def actual(self, tokens, reused, contexts):
        chunk = max(1, self.scenario.chunk_size - len(contexts))
        return sum(self.step(contexts, [(done, min(chunk, tokens - done))]) for done in range(reused, tokens, chunk))

    def guarded(self, tokens, reused, contexts):
        decodes = self.scenario.max_batch_size - 1
        total = min(sum(contexts) * decodes // max(1, len(contexts)), max(self.hbm_tokens, sum(contexts)))
        full_batch = [total] + [0] * (decodes - 1) if decodes else []
        both = self.actual(tokens, reused, contexts) + self.actual(tokens, reused, full_batch)
        return both / 2 * self.scenario.guardband


class Fcfs:
    def __init__(self, timing):
        self.timing = timing

    def order(self, job):
        return (0, job.admitted_s) if job.admitted else (1, job.arrival_s)

    def victim(self, job):
        return self.order(job)

    def tier(self, job, contexts, now):
        return 1

    def restore(self, job, transfer_s, contexts, now):
        """`transfer_s` has the time to restore each possible prefix, by its length."""
        return job.prefill_tokens

    def spills(self, job, round_trip_s, contexts, now):
        return True


class Edf(Fcfs):
    def order(self, job):
        return (0, job.deadline_s)


class Sjf(Fcfs):
    def order(self, job):
        return (0, job.input_tokens)


class Cascade(Fcfs):
    def order(self, job):
        return (0, job.deadline_s - job.estimate_s)

    def victim(self, job):
        return (job.tier, job.deadline_s - job.estimate_s)

    def slack(self, estimate, job, reused, contexts, now):
        return job.deadline_s - now - estimate(job.prefill_tokens, reused, contexts)

    def tier(self, job, contexts, now):
        if job.tier == 1:
            return 2 if self.slack(self.timing.actual, job, job.computed, contexts, now) < 0 else 1
        return 1 if self.slack(self.timing.guarded, job, job.computed, contexts, now) > 0 else 2

    def restore(self, job, transfer_s, contexts, now):
        fitting = [
            tokens
            for tokens, seconds in transfer_s.items()
            if seconds <= self.slack(self.timing.guarded, job, tokens, contexts, now)
        ]
        if fitting:
            return max(fitting)
        return min(transfer_s, key=lambda n: transfer_s[n] + self.timing.actual(job.prefill_tokens, n, contexts))

    def spills(self, job, round_trip_s, contexts, now):
        return round_trip_s <= self.slack(self.timing.guarded, job, job.computed, contexts, now)


class CascadeLiteral(Fcfs):
    def order(self, job):
        return (0, job.arrival_s + job.budget_s)

    def tier(self, job, contexts, now):
        return 1 if job.budget_s > 0 else 2

    def restore(self, job, transfer_s, contexts, now):
        left_s = max(0, job.budget_s - (now - job.arrival_s))
        return max(tokens for tokens, seconds in transfer_s.items() if seconds <= left_s)

    def spills(self, job, round_trip_s, contexts, now):
        return round_trip_s <= job.budget_s - (now - job.arrival_s)


POLICIES = {"fcfs": Fcfs, "edf": Edf, "sjf": Sjf, "cascade": Cascade, "cascade-literal": CascadeLiteral}
