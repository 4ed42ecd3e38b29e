"""What vLLM does beyond the paper's engine: asynchronous scheduling, overheads, attention ranks and states."""

import re

import pytest
from made_traces import play_sessions, turns
from random_cases import small_model, write_rows

import cascade
from cascade.backends.experiment import policy_state
from cascade.estimator import rank_s, step_s
from cascade.profiles.deployment import deploy
from cascade.profiles.overheads import fitted_overheads

RANKS = {"model": "Qwen/Qwen3-30B-A3B", "tensor_parallel": 1, "attention_dp": 2, "expert_parallel": 2, "policy": "fcfs"}


def state_of(result):
    return policy_state(result.scenario, deploy(result.scenario))


def test_asynchronous_scheduling_costs_a_newcomer_one_step_and_a_lone_request_none(play):
    plain, ahead = (play((0, 100, 50), (0.1, 100, 1), async_scheduling=is_on) for is_on in (False, True))
    assert ahead.requests["ttft_s"][0] == plain.requests["ttft_s"][0]
    decode_s = step_s(state_of(ahead), 1, 110, 0, 0.0)
    assert 0 < plain.requests["queue_s"][1] < decode_s < ahead.requests["queue_s"][1] < 2 * decode_s
    assert ahead.requests["restore_s"].sum() == 0


def test_the_front_end_delays_a_request_and_a_step_without_a_graph_waits_for_its_launches(play):
    overheads = fitted_overheads()
    eager, graphed = (
        play((0, 600, 1), chunk_size=2048, serving_overheads=True, cudagraph_tokens=tokens).requests.row(0, named=True)
        for tokens in (599, 600)
    )
    assert eager["queue_s"] == graphed["queue_s"] == pytest.approx(overheads.request_s + 600 * overheads.prompt_token_s)
    assert graphed["prefill_s"] < eager["prefill_s"] == pytest.approx(80 * 12 * overheads.launch_s)


def test_ranks_step_together_and_share_their_experts(play):
    result = play((0, 100, 1), (0, 500, 1), **RANKS)
    state = state_of(result)
    together_s = rank_s(state, 0, 0, 500, 500 * 250.0) + state.experts_s[600]
    assert result.requests.select("instance", "rank").rows() == [(0, 0), (0, 1)]
    assert result.requests["ttft_s"].to_list() == pytest.approx([together_s] * 2)
    assert result.summary["gpus"] == 2


def test_an_idle_rank_waits_for_the_step_that_another_is_in(play):
    first, second = play((0, 500, 1), (0.001, 100, 1), **RANKS).requests.rows(named=True)
    assert second["rank"] != first["rank"]
    assert second["queue_s"] == pytest.approx(first["ttft_s"] - 0.001)


def hits(tmp_path, prompts, **fields):
    rows = [
        {"timestamp": 1000 * at, "input_length": 16 * len(ids), "output_length": 1, "hash_ids": ids}
        for at, ids in enumerate(prompts)
    ]
    trace, usual = write_rows(tmp_path / "t.jsonl", rows), {"instances": 1, "tensor_parallel": 1, "policy": "fcfs"}
    requests = cascade.simulate(cascade.Scenario(trace=trace, **usual, **fields)).requests
    return requests.select("hbm_tokens", "dram_tokens").rows()


@pytest.mark.parametrize(("family", "expected"), [("experts", [0, 96, 96, 128]), ("windowed", [0, 0, 96, 128])])
def test_a_hit_needs_a_state_which_is_kept_at_a_prompts_end_and_where_one_was_missed(tmp_path, family, expected):
    shared = [1, 2, 3, 4, 5, 6]
    prompts = [[*shared, 7, 8], [*shared, 17, 18], [*shared, 27, 28], [*shared, 7, 8, 9]]
    found = hits(tmp_path, prompts, model=small_model(family, tmp_path), dram_gb=0, nvme_gb=0)
    assert [hbm for hbm, _ in found] == expected


def test_a_state_that_has_been_evicted_is_a_miss_although_its_kv_is_there(tmp_path):
    """Each turn leaves a state of three blocks, and HBM has room for the whole conversation but few of those."""
    turns = [list(range(1, 4 * turn + 1)) for turn in range(1, 7)]
    fields = {"model": small_model("windowed", tmp_path), "dram_gb": 0, "nvme_gb": 0}
    roomy, short = (
        hits(tmp_path, [*turns, [*turns[1], 99]], hbm_kv_tokens=16 * blocks, **fields) for blocks in (99, 33)
    )
    assert roomy[:-1] == short[:-1] == [(64 * turn, 0) for turn in range(6)]
    assert (roomy[-1], short[-1]) == ((128, 0), (0, 0))


def test_dram_has_a_state_for_every_block_and_a_hybrids_blocks_are_large(tmp_path):
    prompts = [[1, 2, 3, 4, 5, 6, 7, 8, 9], [1, 2, 3, 4, 5, 16, 17]]
    assert hits(tmp_path, prompts, model=small_model("windowed", tmp_path))[1] == (0, 80)
    assert hits(tmp_path, prompts, model=small_model("hybrid", tmp_path))[1] == (0, 48)


def test_states_take_hbm_so_that_fewer_sequences_run_at_once(play, tmp_path):
    """A block is 48 tokens and a state is 74,752 bytes, which takes one block of 98,304."""
    model = small_model("hybrid", tmp_path)
    waits_s = play(*[(0, 40, 2)] * 6, model=model, tensor_parallel=1, hbm_kv_tokens=6 * 48).requests["queue_s"]
    assert (waits_s == 0).sum() == 3


def test_without_prefix_caching_nothing_is_reused(tmp_path):
    assert hits(tmp_path, [[1, 2, 3]] * 2, model="llama3.1-8b", prefix_caching=False) == [(0, 0)] * 2


@pytest.mark.parametrize(
    ("model", "hardware", "words"),
    [
        ("nvidia/MiniMax-M2.5-NVFP4", "b200", "this model has 103 measured runs of vLLM on b200. Their median error"),
        ("llama3-70b", "gb300", "no measured run on gb300, only on b200 and h100"),
        ("Qwen/Qwen3-32B", "h200", "no measured run on h200, only other models on h200"),
        ("Qwen/Qwen3.5-27B", "a100", "no measured run has this model or a100.*covers linear attention"),
    ],
)
def test_a_result_says_how_far_its_model_and_gpu_were_validated(play, model, hardware, words):
    stock, paper = (play((0, 100, 2), model=model, hardware=hardware, preset=name) for name in ("vllm", "paper"))
    assert re.search(words, stock.provenance["validation"])
    assert "below that of measured runs" in paper.provenance["validation"]
    assert "Validation: " in stock._repr_html_()


def test_a_sessions_timeline_and_an_explanation_tell_the_ranks_apart():
    result = play_sessions(turns([0, 1, 2]), **RANKS, router="round-robin")
    assert result.session_timeline(0).turns["moved"].to_list() == [False, True, True]
    assert "attention rank" in repr(result.explain(1))
