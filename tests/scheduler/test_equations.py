"""The paper's equations and the policy core, against values worked by hand."""

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from cascade import estimator
from cascade.backends.metrics import jain_index
from cascade.compiler import new_table
from cascade.kv import links
from cascade.profiles.step_times import TABLE_TOKENS, AttentionTerms, StepTimes
from cascade.records import TIER_1, TIER_2, UNPLACED, Instance, Offer, Request
from cascade.scheduler import budget
from cascade.scheduler.policies import cascade, cascade_literal, edf

NO_ATTENTION = AttentionTerms(0, 0, 0, 0, 0)


def state_with(decode_only=NO_ATTENTION, mixed=NO_ATTENTION, guardband=1.0):
    """A step takes 10 ms, and 1 ms for each token. Chunks of 100 tokens; at most 51 requests."""
    times = StepTimes(0.01 + 0.001 * np.arange(TABLE_TOKENS + 1), decode_only, mixed)
    state = estimator.new_policy_state(times, chunk_size=100, max_batch_size=51, block_size=10, hbm_tokens=10_000)
    state.guardband = guardband
    return state


def record(kind, **fields):
    return new_table(kind, 1, **fields)[0]


def nvme_offer(tokens, overhead_s, seconds_per_token):
    return record(
        Offer,
        hit_tokens=tokens,
        end_tokens=[0, 0, tokens],
        overhead_s=[0, 0, overhead_s],
        seconds_per_token=[1, 1, seconds_per_token],
    )


@pytest.mark.parametrize(
    ("attainments", "expected"),
    [([0.9] * 6, 1), ([1, 0, 0, 0, 0, 0], 1 / 6), ([1, 1, 1, 1, 0.5, 0.5], 25 / 27), ([0] * 6, 1)],
)
def test_eq_1_jains_index(attainments, expected):
    assert jain_index(attainments) == approx(expected)


def test_a_step_uses_the_attention_terms_of_its_kind():
    state = state_with(AttentionTerms(1e-3, 0, 0, 1e-4, 1e-6), AttentionTerms(2e-3, 1e-5, 1e-7, 2e-4, 3e-6))
    assert estimator.step_s(state, 10, 5000, 0, 0.0) == approx(0.020 + 0.001 + 0.001 + 0.005)
    pairs = estimator.attention_pairs(1000, 80)
    assert pairs == 80 * 1040
    assert estimator.step_s(state, 10, 5000, 80, pairs) == approx(0.100 + 0.002 + 0.002 + 0.015 + 0.0008 + 0.00832)


def test_the_four_regimes_and_eq_3():
    state = state_with(mixed=AttentionTerms(0, 0, 0, 0, 1e-6), guardband=1.2)
    request, instance = record(Request, prefill_tokens=400), record(Instance, decodes=20, decode_context_tokens=2000)
    assert estimator.zero_load_recompute_s(request, state) == approx(4 * 0.110)
    assert estimator.actual_load_recompute_s(request, instance, state) == approx(5 * 0.112)  # 80 tokens a step
    assert estimator.actual_load_s(request, instance, state, 200) == approx(2 * 0.112 + 0.072)
    assert estimator.max_load_s(request, instance, state, 200) == approx(4 * 0.115)  # 50 contexts of 100
    assert estimator.estimate_s(request, instance, state, 200) == approx((0.296 + 0.460) / 2 * 1.2)


def test_a_full_batch_holds_no_more_context_than_hbm():
    state = state_with(mixed=AttentionTerms(0, 0, 0, 0, 1e-6))
    instance = record(Instance, decodes=1, decode_context_tokens=9000)
    assert estimator.max_load_s(record(Request, prefill_tokens=50), instance, state, 0) == approx(0.110 + 0.010)


def test_the_default_guardband():
    half_s, full_s = 54 * 0.110 + 0.081, 81 * 0.110 + 0.106  # 4,096 tokens at 75 a step, and at 50
    assert estimator.default_guardband(state_with()) == approx(full_s / ((half_s + full_s) / 2))


def test_eq_4_and_5_the_budget():
    assert budget.budget_s(1.83, 0.5) == approx(1.33)
    assert budget.remaining_budget_s(1.33, 10.0, 10.4) == approx(0.93)
    request = record(Request, arrival_s=10.0, deadline_s=11.83)
    assert budget.budget_left_s(request, 0.5, 10.4) == approx(0.93)


def test_eq_6_and_7_over_two_links():
    overhead_s, seconds_per_byte = 0.001 + 0.0001, 1 / 10e9 + 1 / 40e9
    assert links.transfer_s(8e9, overhead_s, seconds_per_byte) == approx(1.0011)
    assert links.restorable(0.5011, overhead_s, seconds_per_byte) == approx(4e9)
    assert links.restorable(0.001, overhead_s, seconds_per_byte) == 0


def test_eq_6_and_7_over_legs():
    offer = record(
        Offer,
        hbm_tokens=100,
        hit_tokens=600,
        end_tokens=[300, 300, 600],
        overhead_s=[0.01, 9, 0.05],
        seconds_per_token=[1e-4, 9, 1e-3],
    )
    assert [links.restore_s(offer, tokens) for tokens in (100, 300, 400)] == approx([0, 0.03, 0.18])
    assert [links.restorable_tokens(offer, left_s, 10) for left_s in (-1.0, 0.0205, 0.07, 0.205, 9.0)] == [
        100,
        200,
        300,
        420,
        600,
    ]


def test_a_long_prompt_is_more_urgent_than_a_short_one_with_an_earlier_deadline():
    long, short = record(Request, deadline_s=5.0, estimate_s=3.0), record(Request, deadline_s=4.0, estimate_s=0.1)
    context = record(Instance), state_with()
    assert cascade.least_budget(long, *context) < cascade.least_budget(short, *context)
    assert edf.earliest_deadline(short, *context) < edf.earliest_deadline(long, *context)


@pytest.mark.parametrize(
    ("tier", "left_s", "expected"),
    [
        (TIER_1, 0.10, TIER_2),
        (TIER_1, 0.12, TIER_1),
        (TIER_2, 0.12, TIER_2),
        (TIER_2, 0.17, TIER_1),
        (UNPLACED, 0.16, TIER_2),
        (UNPLACED, 0.17, TIER_1),
    ],
)
def test_demotion_goes_by_the_actual_load_and_promotion_by_eq_3(tier, left_s, expected):
    """100 tokens take 0.11 s at the actual load and 0.22 s at the most, so Eq. 3 gives 0.165 s."""
    request = record(Request, prefill_tokens=100, deadline_s=7 + left_s, tier=tier)
    assert cascade.by_slack(request, record(Instance, now_s=7.0), state_with()) == expected


def restore_choice(hook, offer, target_s):
    """For a 1,010-token prompt, with one request a batch: recomputing costs 1.1 ms a token in whole chunks."""
    state = state_with()
    state.max_batch_size = 1
    request = record(Request, prefill_tokens=1010, deadline_s=target_s, budget_s=target_s - 0.02)
    return hook(request, record(Instance), state, offer)


def test_a_restore_leaves_time_to_recompute_the_rest():
    slow = nvme_offer(1000, 0.0, 0.002)
    assert restore_choice(cascade.within_budget, slow, 2.1) == 1000
    # 420 tokens: 0.84 s, and 0.65 s for the other 590. With 430 it would be 1.50 s in all.
    assert restore_choice(cascade.within_budget, slow, 1.495) == 420
    assert restore_choice(cascade_literal.within_initial_budget, slow, 1.495) == 730


def test_a_long_restore_can_fit_where_a_short_one_does_not():
    offer = nvme_offer(1000, 0.5, 0.0001)
    assert restore_choice(cascade.within_budget, offer, 0.7) == 1000  # 0.62 s; none takes 1.12 s, and half 1.12 s


def test_when_nothing_fits_the_earliest_first_token_wins():
    assert restore_choice(cascade.within_budget, nvme_offer(1000, 0.0, 0.0005), 0.1) == 1000
    assert restore_choice(cascade.within_budget, nvme_offer(1000, 0.0, 0.005), 0.1) == 0


def test_tier_2_is_evicted_first_and_then_the_largest_budget():
    context = record(Instance, now_s=1.0), state_with()
    victims = [(TIER_1, 2.0), (TIER_1, 9.0), (TIER_2, 0.5)]
    scores = [cascade.most_budget(record(Request, tier=tier, deadline_s=at), *context) for tier, at in victims]
    assert scores == sorted(scores)
    assert len(set(scores)) == 3


def test_a_victim_spills_only_within_its_budget():
    request = record(Request, prefill_tokens=300, computed_tokens=200, deadline_s=0.265)  # 0.1 s to spare
    assert cascade.spill_within_budget(request, record(Instance), state_with(), 0.09)
    assert not cascade.spill_within_budget(request, record(Instance), state_with(), 0.11)
