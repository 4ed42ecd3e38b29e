"""One request's budget, and how Cascade would spend it, by the engine's own rules."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cascade.backends.experiment import policy_state
from cascade.compiler import new_table
from cascade.estimator import REFERENCE_TOKENS, estimate_s
from cascade.kv.links import idle_links, price, restore_s
from cascade.profiles.deployment import Deployment, deploy
from cascade.records import UNPLACED, Instance, Offer, Request
from cascade.scenario import Scenario
from cascade.scheduler.policies.cascade import by_slack, within_budget

_CURVE_POINTS = 60


class Situation(NamedTuple):
    prompt_tokens: int
    hbm_tokens: int  # the cached prefix: first this much in HBM, then so much more in DRAM, then on NVMe
    dram_tokens: int
    nvme_tokens: int
    decodes: int
    waited_s: float
    ttft_slo_s: float
    guardband: float
    nvme_gb_per_s: float


class Option(NamedTuple):
    restored_tokens: int
    restore_s: float
    recompute_s: float  # Eq. 3
    ttft_s: float


@dataclass(frozen=True)
class Decision:
    tier: int
    budget_left_s: float  # once it has waited, restored and recomputed
    chosen: Option
    restore_all: Option
    recompute_all: Option
    options: list[Option]


def nvme_speed(deployment: Deployment) -> float:
    """In GB/s, as a scenario's `nvme_gb_per_s` would state it; or 0 for a server that has none."""
    seconds_per_byte = deployment.nvme_link.seconds_per_byte * deployment.kv.copies
    return float(f"{1e-9 / seconds_per_byte:.4g}") if seconds_per_byte else 0.0


class OneRequest:
    def __init__(self, scenario: Scenario) -> None:
        deployment = deploy(scenario)
        self.deployment, self.state = deployment.prefill_pool, policy_state(scenario, deployment)
        self._request, self._instance, self._offer = (new_table(kind, 1)[0] for kind in (Request, Instance, Offer))
        self._links = idle_links(self.deployment, self.deployment.kv_bytes_per_token)

    def decide(self, situation: Situation) -> Decision:
        request, instance, offer, state = self._request, self._instance, self._offer, self.state
        state.guardband = situation.guardband
        request.prefill_tokens, request.deadline_s, request.tier = (
            situation.prompt_tokens,
            situation.ttft_slo_s,
            UNPLACED,
        )
        instance.now_s, instance.decodes = situation.waited_s, situation.decodes
        instance.decode_context_tokens = min(situation.decodes * REFERENCE_TOKENS, state.hbm_tokens)
        held = np.cumsum([situation.hbm_tokens, situation.dram_tokens, situation.nvme_tokens])
        block = int(state.block_size)
        hbm_end, dram_end, nvme_end = (np.minimum(held, situation.prompt_tokens - 1) // block * block).tolist()
        kv, nvme = self.deployment.kv, self.deployment.nvme_link
        gb_per_s = situation.nvme_gb_per_s * kv.copies
        self._links[1].seconds_per_token = kv.bytes_per_token / gb_per_s / 1e9
        self._links[1].overhead_s = nvme.overhead_s - nvme.state_s + kv.state_bytes / gb_per_s / 1e9
        price(offer, (hbm_end, dram_end, nvme_end), self._links, situation.waited_s)

        def option(tokens: int) -> Option:
            transfer_s, compute_s = restore_s(offer, tokens), estimate_s(request, instance, state, tokens)
            return Option(tokens - hbm_end, transfer_s, compute_s, situation.waited_s + transfer_s + compute_s)

        request.computed_tokens = limit = within_budget(request, instance, state, offer)
        lengths = {*np.linspace(hbm_end, nvme_end, _CURVE_POINTS, dtype=int).tolist(), dram_end, limit}
        chosen, options = option(limit), [option(tokens) for tokens in sorted(lengths)]
        tier = by_slack(request, instance, state)
        return Decision(tier, situation.ttft_slo_s - chosen.ttft_s, chosen, options[-1], options[0], options)
