"""The stored form of a server's profile: one model on one engine, as `cascade live calibrate` measured it."""

from typing import Literal, Self

import numpy as np
from pydantic import PositiveFloat, PositiveInt, model_validator

from cascade import storage
from cascade.errors import printable
from cascade.profiles.hardware import FIRST_VERSION, Amount, Coverage, Stored, check_axis
from cascade.profiles.step_times import TABLE_TOKENS, AttentionTerms, StepTimes, along


class Engine(Stored):
    """vLLM's settings, under the names that a Scenario has for them."""

    chunk_size: PositiveInt
    max_batch_size: PositiveInt
    block_size: PositiveInt
    max_model_len: PositiveInt
    hbm_kv_tokens: PositiveInt


class Steps(Stored):
    tokens: list[PositiveInt]
    by_tokens_s: list[PositiveFloat]  # all but attention, for a batch of so many tokens
    prefill_pair_s: Amount
    decode_sequence_s: Amount
    decode_context_s: Amount

    @model_validator(mode="after")
    def _is_a_curve(self) -> Self:
        check_axis("steps.tokens", self.tokens, self.by_tokens_s)
        return self

    @property
    def times(self) -> StepTimes:
        attention = AttentionTerms(0.0, 0.0, self.prefill_pair_s, self.decode_sequence_s, self.decode_context_s)
        return StepTimes(along(np.arange(TABLE_TOKENS + 1), self.tokens, self.by_tokens_s), attention, attention)


class Tier(Stored):
    overhead_s: Amount
    gb_per_s: PositiveFloat


class Tiers(Stored):
    kv_bytes_per_token: PositiveFloat
    dram_gb: PositiveFloat
    dram: Tier
    nvme: Tier | None  # from disk to DRAM


class Probe(Stored):
    """One measurement: the TTFT of a lone prompt, or the time of a step in which `sequences` decode."""

    kind: Literal["prefill", "decode"]
    sequences: PositiveInt
    tokens: PositiveInt  # of each
    measured_s: PositiveFloat
    fitted_s: Amount


class ServerProfile(Stored):
    """One model on one running vLLM server, as `cascade live calibrate` measured it.

    It holds the engine's settings, the fitted step times, the speeds of the KV tiers, and the measurements behind them.
    Save it, and give the file as a scenario's `hardware` to simulate that server.
    """

    format_version: int = FIRST_VERSION
    kind: Literal["server"] = "server"
    model: str
    source: str
    engine: Engine
    steps: Steps
    request_overhead_s: Amount  # HTTP and the like: part of a measured TTFT, and no part of a step
    tiers: Tiers | None
    probes: list[Probe]

    @property
    def coverage(self) -> Coverage:
        return Coverage(
            batch_tokens=self.steps.tokens[-1],
            sequences=max((probe.sequences for probe in self.probes), default=self.engine.max_batch_size),
            context_tokens=max((probe.tokens for probe in self.probes), default=self.engine.max_model_len),
        )

    def __repr__(self) -> str:
        errors = [abs(probe.fitted_s / probe.measured_s - 1) for probe in self.probes] or [0.0]
        lines = [
            f"{printable(self.model)}, {printable(self.source)}",
            ", ".join(f"{name} {value:,}" for name, value in self.engine),
            f"A step of 1 token takes {self.steps.by_tokens_s[0] * 1e3:,.1f} ms, and one of "
            f"{self.steps.tokens[-1]:,} takes {self.steps.by_tokens_s[-1] * 1e3:,.1f} ms, before attention.",
            f"The fit is within {np.median(errors):.1%} of the {len(self.probes)} probes at the median, "
            f"and {max(errors):.1%} at worst.",
        ]
        for name, tier in (("DRAM", self.tiers.dram), ("disk", self.tiers.nvme)) if self.tiers else ():
            if tier:
                lines.append(f"From {name}: {tier.gb_per_s:.3g} GB/s, after {tier.overhead_s * 1e3:.1f} ms.")
        return "\n".join(lines)

    __str__ = __repr__

    def save(self, path: storage.PathLike) -> None:
        """Write the profile as a JSON file."""
        storage.write_json(path, self.model_dump(mode="json"))
