"""Speculative decoding: what a step yields, what it costs, and the KV that it takes."""

import pytest
from layer_tables import write_layer_tables

import cascade
from cascade import CascadeError
from cascade.backends.experiment import policy_state
from cascade.estimator import step_s
from cascade.profiles.deployment import deploy
from cascade.profiles.hardware import save_profile
from cascade.profiles.importers.sources import import_profile

LLAMA = cascade.Scenario(model="llama3-70b", chunk_size=8192, max_batch_size=1024)


def step_of(scenario, decodes, context_tokens):
    return step_s(policy_state(scenario, deploy(scenario)), decodes, context_tokens, 0, 0.0)


def test_without_drafts_nothing_changes():
    plain = LLAMA.replace(duration_s=30, instances=2)
    with pytest.warns(cascade.CascadeWarning, match="no effect from accepted_tokens"):
        same = cascade.simulate(plain.replace(draft_tokens=0, accepted_tokens=3))
    assert same.requests.equals(cascade.simulate(plain).requests)


def test_steps_yield_the_accepted_tokens_on_average_and_none_beyond_the_end(play):
    """After the prefill's token, steps yield 3, 2, 3, 2 and 3, of which the last two are not wanted."""
    result = play((0, 1000, 12), draft_tokens=3, accepted_tokens=2.5, chunk_size=2048)
    row = result.requests.row(0, named=True)
    decode_s = sum(step_of(result.scenario, 1, 1000 + done) for done in (0, 3, 5, 8, 10))
    assert (row["generated_tokens"], row["tpot_s"]) == (12, pytest.approx(decode_s / 11))
    assert row["max_token_gap_s"] == pytest.approx(step_of(result.scenario, 1, 1010))
    assert "2.5 tokens a request (your figure)" in result._repr_html_()


def test_the_default_acceptance_is_labelled_and_drafts_move_no_target(play):
    plain, drafting = (play((0, 1000, 200), draft_tokens=drafts) for drafts in (0, 3))
    assert drafting.scenario.tokens_a_step == round(1 + 0.7 + 0.49 + 0.343, 2)
    assert "2.53 tokens a request (an assumed figure" in drafting._repr_html_()
    assert drafting.provenance["slo"] == plain.provenance["slo"]


def test_drafts_cost_little_in_a_small_batch_and_their_tokens_in_a_large_one():
    small, large = (step_of(LLAMA.replace(draft_tokens=3), n, 100 * n) / step_of(LLAMA, n, 100 * n) for n in (1, 1000))
    assert 1.03 < small < 1.25
    assert 1.7 < large < 4.2


def test_a_context_is_read_once_by_the_model_and_once_by_each_draft():
    def context_s(scenario):
        return step_of(scenario, 1, 101_000) - step_of(scenario, 1, 1000)

    assert context_s(LLAMA.replace(draft_tokens=3)) / context_s(LLAMA) == pytest.approx(83 / 80)


def test_the_draft_layer_takes_weights_and_kv_and_each_draft_a_recurrent_state():
    plain, drafting = deploy(LLAMA), deploy(LLAMA.replace(draft_tokens=3))
    assert drafting.kv_bytes_per_token == plain.kv_bytes_per_token * 81 / 80
    assert drafting.hbm_tokens < plain.hbm_tokens * 80 / 81
    assert (drafting.kv.draft_blocks, drafting.model) == (1, plain.model)
    kv = deploy(cascade.Scenario(model="Qwen/Qwen3.5-27B", draft_tokens=3)).kv
    assert kv.draft_blocks * kv.block_size * kv.bytes_per_token >= 3 * kv.recurrent_bytes


def test_drafts_take_their_part_of_the_token_budget(play):
    """A step of 16 tokens has room for four decodes with three drafts each."""
    requests = play(*[(0, 1, 100)] * 5, draft_tokens=3, chunk_size=16, max_batch_size=16).requests
    assert requests["ttft_s"][4] > requests["end_s"][0] > requests["ttft_s"][3]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"accepted_tokens": 3.5}, r"accepted_tokens \(3.5\) can be at most 3"),
        ({"accepted_tokens": 0.7}, "accepted_tokens"),
        ({"chunk_size": 2, "max_batch_size": 2}, "chunk_size must be more than draft_tokens"),
        ({"hbm_kv_tokens": 32}, "needs hbm_kv_tokens of 48 or more"),
        ({"backend": "vidur"}, "does not model speculative decoding"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(play, fields, message):
    with pytest.raises(CascadeError, match=message):
        play((0, 100, 2), draft_tokens=2, **fields)


def test_times_by_layer_have_nothing_for_a_drafter(tmp_path):
    profile, _ = import_profile([str(write_layer_tables(tmp_path / "tables"))], {"model": "llama3.1-8b"}, {})
    save_profile(profile, tmp_path / "mine.json")
    with pytest.raises(CascadeError, match="has no times for drafting"):
        deploy(cascade.Scenario(hardware=tmp_path / "mine.json", draft_tokens=1))
