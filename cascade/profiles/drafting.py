"""What speculative decoding adds to a step. No kernel was measured with drafts, so this is reasoned from the others."""

from dataclasses import replace

import numpy as np

from cascade.models.shape import Attention, Latent
from cascade.profiles.composition import compose_step_times
from cascade.profiles.hardware import HardwareProfile
from cascade.profiles.kernels import expanded_dim
from cascade.profiles.shard import Shard
from cascade.profiles.step_times import TABLE_TOKENS, AttentionTerms, StepTimes, along


def with_drafting(times: StepTimes, shard: Shard, hardware: HardwareProfile) -> StepTimes:
    """The draft layer's first pass takes all of a step's tokens, and is in `times`. The others take one a decode."""
    drafts, layer = shard.draft_tokens, shard.model.draft_layer
    head, one_pass = (
        compose_step_times(
            replace(shard, model=replace(shard.model, groups=(layer._replace(layers=layers),))), hardware
        )[0]
        for layers in (0, 1)
    )
    decodes = np.maximum(1, np.arange(TABLE_TOKENS + 1))  # a step of prefills drafts too
    experts_s = along(decodes * shard.attention_dp, list(range(TABLE_TOKENS + 1)), one_pass.experts_s)
    pass_s = one_pass.by_tokens_s[decodes] + experts_s + one_pass.decode_only.base_s
    pairs = (1 + drafts) * _decode_pair_factor(layer.attention)

    def context_s(read_s: float, pair_s: float, drafting_s: float) -> float:
        """A context is read once for all its drafts, but each of them has its own arithmetic."""
        return max(read_s, pairs * pair_s) + (drafts - 1) * drafting_s

    def verifying(terms: AttentionTerms) -> AttentionTerms:
        more_s = drafts * times.mixed.prefill_token_s + (drafts - 1) * one_pass.decode_only.decode_sequence_s
        return terms._replace(
            decode_sequence_s=terms.decode_sequence_s + more_s,
            decode_context_s=context_s(
                terms.decode_context_s, times.mixed.prefill_pair_s, one_pass.decode_only.decode_context_s
            ),
        )

    window = times.window
    return replace(
        times,
        decode_only=verifying(times.decode_only),
        mixed=verifying(times.mixed),
        window=window._replace(
            decode_context_s=context_s(window.decode_context_s, window.prefill_pair_s, one_pass.window.decode_context_s)
        ),
        launches=times.launches + (drafts - 1) * one_pass.launches,
        decode_tokens=1 + drafts,
        drafting_s=head.by_tokens_s[decodes] + (drafts - 1) * pass_s,
    )


def _decode_pair_factor(attention: Attention) -> float:
    """MLA decodes on the latent vectors, which are wider than the heads that its prefill expands them to."""
    if not isinstance(attention, Latent) or attention.top_k:
        return 1.0
    return (2 * attention.kv_rank + attention.rope_dim) / expanded_dim(attention)
