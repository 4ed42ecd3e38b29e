"""Two pools: the hand-off's times worked out by hand, who holds whom up, and settings that cannot work."""

import json

import polars as pl
import pytest
from made_traces import play_sessions
from random_cases import write_rows

import cascade
from cascade import CascadeError, CascadeWarning
from cascade.backends.experiment import pool_state
from cascade.catalog import BUILT_IN_POLICIES
from cascade.estimator import step_s
from cascade.profiles.deployment import deploy

GB_A_TOKEN = 163_840e-9  # Llama-70B in FP8: 80 layers × 8 heads × 128 × 2
ONE_AND_ONE = {"prefill_instances": 1, "kv_transfer_gb_per_s": 1}
MIXED = cascade.Scenario(model="llama3-70b", duration_s=120, instances=2, prefill_instances=2, load=0.7, policy="fcfs")


def decode_step_s(result, context_tokens):
    return step_s(pool_state(result.scenario, deploy(result.scenario)), 1, context_tokens, 0, 0.0)


def test_with_an_instant_link_ttft_is_the_prefill_pools_own_and_the_decode_pools_one_step(play):
    rows = [(0, 3000, 1), (0.01, 700, 1), (0.02, 5000, 1), (5, 100, 1)]
    alone = play(*rows, policy="fcfs").requests
    result = play(*rows, policy="fcfs", prefill_instances=1, instances=4, kv_transfer_gb_per_s=1e12)
    last_token_s = [decode_step_s(result, tokens - 1) for tokens in alone["input_tokens"]]
    assert (result.requests["ttft_s"] - pl.Series(last_token_s)).to_list() == pytest.approx(alone["ttft_s"].to_list())
    assert result.requests["transfer_s"].max() < 1e-9
    assert alone["transfer_s"].to_list() == [0] * 4


def test_a_pull_moves_whole_blocks_and_its_prediction_comes_out_of_the_budget(play):
    slow, instant = (play((0, 1000, 5), prefill_instances=1, kv_transfer_gb_per_s=speed) for speed in (1, 1e12))
    (row,) = slow.requests.to_dicts()
    assert (row["transferred_tokens"], row["transfer_s"]) == (1008, pytest.approx(1008 * GB_A_TOKEN))
    assert instant.requests["budget_s"][0] - row["budget_s"] == pytest.approx(1000 * GB_A_TOKEN)
    assert row["budget_s"] == pytest.approx(row["ttft_slo_s"] - row["ttft_s"], abs=8 * GB_A_TOKEN + 1e-9)
    assert slow.summary["gpus"] == 8


@pytest.mark.parametrize(("senders", "receivers", "pulls_in_turn"), [(1, 2, 2), (2, 1, 2), (2, 2, 1)])
def test_pulls_queue_at_either_end(play, senders, receivers, pulls_in_turn):
    sizes = {"prefill_instances": senders, "instances": receivers, "prefill_chunk_size": 4096}
    result = play((0, 1600, 1), (0, 1600, 1), **sizes, kv_transfer_gb_per_s=1)
    assert result.requests["transfer_s"].max() == pytest.approx(pulls_in_turn * 1600 * GB_A_TOKEN)


def test_under_mla_every_gpu_of_a_decode_instance_pulls_the_whole_cache(play):
    result = play((0, 1600, 1), model="nvidia/DeepSeek-V3.1-NVFP4", tensor_parallel=8, **ONE_AND_ONE)
    assert result.requests["transfer_s"][0] == pytest.approx(8 * 1600 * 61 * 576e-9)


def repeated_prompt(folder):
    rows = [{"chat_id": n, "parent_chat_id": -1, "timestamp": 5.0 * n, "output_length": 2} for n in range(2)]
    rows = [row | {"input_length": 1600 + 160 * n, "hash_ids": [*range(100 + 10 * n)]} for n, row in enumerate(rows)]
    return cascade.Scenario(trace=write_rows(folder / "a.jsonl", rows), model="llama3-70b", instances=1, **ONE_AND_ONE)


def test_only_the_blocks_that_the_decode_side_lacks_are_moved(tmp_path):
    scenario = repeated_prompt(tmp_path)
    assert cascade.simulate(scenario).requests["transferred_tokens"].to_list() == [1600, 160]
    assert cascade.simulate(scenario.replace(prefix_caching=False)).requests["transferred_tokens"][1] == 1760


def test_dynamos_rule_keeps_a_mostly_cached_prompt_local_and_sends_a_short_cold_one_away(tmp_path):
    result = cascade.simulate(repeated_prompt(tmp_path).replace(local_prefill="threshold"))
    assert result.requests.select("prefill_instance", "hbm_tokens").rows() == [(0, 0), (None, 1600)]
    assert (result.requests["transfer_s"][1], result.summary["local_prefill_fraction"]) == (0, 0.5)


def test_the_budget_rule_takes_the_overflow_unless_the_decodes_would_miss_for_it(play):
    rows = (0, 100, 2000), (1, 20_000, 1), (1.01, 2000, 1)
    fields = {"prefill_instances": 1, "policy": "fcfs", "local_prefill": "budget", "prefill_chunk_size": 8192}
    tpot_s = play(rows[0], prefill_instances=1).requests["tpot_s"][0]
    loose, tight = (play(*rows, **fields, slo={"default": {"ttft_s": 0.3, "tpot_s": s}}) for s in (0.05, 1.01 * tpot_s))
    assert loose.requests.select("prefill_instance", "met_slo").row(2) == (None, True)
    assert tight.requests.select("prefill_instance", "met_slo").row(2) == (0, False)
    assert loose.requests["met_slo"][0] == tight.requests["met_slo"][0] is True


def short_prompts_locally(request, instance, state, remote_s):
    return request.input_tokens < 500 // (request.index < 2)


def test_a_policys_own_hook_decides_unless_the_scenario_names_a_rule_and_is_blamed_for_its_faults(play):
    cascade.register_policy("mine", cascade.Policy(local_prefill=short_prompts_locally))
    rows, fields = [(0, 100, 2), (1, 900, 2)], {"policy": "mine", **ONE_AND_ONE}
    assert play(*rows, **fields).requests["prefill_instance"].to_list() == [None, 0]
    assert play(*rows, **fields, local_prefill="never").requests["prefill_instance"].to_list() == [0, 0]
    with pytest.raises(CascadeError, match=r"The local_prefill hook `short_prompts_locally`.*ZeroDivisionError"):
        play(*rows, (2, 5, 2), **fields)


def test_a_full_decode_pool_backs_up_into_the_prefill_pools_memory(play):
    """The first request fills the decode instance, and the second, prefilled, fills the prefill instance."""
    result = play((0, 1000, 500), (1, 1000, 2), (1.5, 1000, 2), hbm_kv_tokens=1600, prefill_instances=1, policy="fcfs")
    first, second, third = result.requests.to_dicts()
    assert second["arrival_s"] + second["prefill_s"] + second["decode_wait_s"] == pytest.approx(
        first["end_s"], abs=0.01
    )
    assert third["arrival_s"] + third["queue_s"] == pytest.approx(second["arrival_s"] + second["ttft_s"], abs=0.01)
    assert (second["cause"], third["cause"], result.summary["bottleneck"]) == ("transfer", "queue", "decode pool")


@pytest.mark.parametrize(
    ("changes", "bottleneck"),
    [
        ({"load": 0.3}, None),
        ({"prefill_instances": 1, "instances": 4, "load": 1.5}, "prefill pool"),
        ({"prefill_instances": 4, "instances": 1, "load": 1.2}, "decode pool"),
        ({"kv_transfer_gb_per_s": 2}, "transfer links"),
        ({"slo": {"default": {"tpot_s": 0.005}}}, "decode steps"),
    ],
)
def test_the_summary_names_the_part_that_is_too_small(changes, bottleneck):
    assert cascade.simulate(MIXED.replace(**changes)).summary["bottleneck"] == bottleneck


def test_utilization_is_the_share_of_the_time_up_to_the_last_first_token(play):
    result = play((0, 1600, 1), (10, 1600, 1), **ONE_AND_ONE)
    row, summary = result.requests.row(1, named=True), result.summary
    span_s, prefill_s = 10 + row["ttft_s"], row["prefill_s"] - decode_step_s(result, 1599)
    assert summary["prefill_utilization"] == pytest.approx(2 * prefill_s / span_s)
    assert summary["transfer_utilization"] == pytest.approx(2 * 1600 * GB_A_TOKEN / span_s)


def test_each_pool_has_its_own_gpu_and_shape_and_neither_moves_a_derived_target(play):
    own = {"hardware": "h200", "tensor_parallel": 2, "chunk_size": 4096}
    pool = {f"prefill_{name}": value for name, value in own.items()}
    result = play((0, 6000, 50), weights="fp8", prefill_instances=3, **pool)
    as_prefill, as_decode = play((0, 6000, 50), **own), play((0, 6000, 50), weights="fp8")
    assert result.requests["prefill_s"][0] == pytest.approx(
        as_prefill.requests["prefill_s"][0] + decode_step_s(result, 5999)
    )
    assert result.requests["tpot_s"][0] == pytest.approx(as_decode.requests["tpot_s"][0])
    assert (result.summary["gpus"], result.provenance["slo"]) == (10, as_decode.provenance["slo"])
    assert "Prefill pool: 3 × h200, TP2, fp8 weights, chunks of 4,096 tokens" in repr(result)
    assert "kv_transfer_gb_per_s" in result.provenance["assumed_figures"]


def test_the_prefill_pool_never_has_a_reply_so_the_next_turn_computes_it_again(read):
    rows = "arrival_s,session,input_tokens,output_tokens\n0,a,1600,320\n60,a,2000,2\n"
    one, two = (play_sessions(read(rows, prompts="growing"), prefill_instances=n) for n in (0, 1))
    assert (one.requests["hbm_tokens"][1], two.requests["hbm_tokens"][1]) == (1904, 1600)
    assert two.session_timeline(0).turns["recomputed_tokens"][1] == 304
    assert "hand-off" in two.session_timeline(0)._repr_html_()


@pytest.mark.parametrize("policy", BUILT_IN_POLICIES)
def test_every_policy_runs_on_the_prefill_pool(policy):
    result = cascade.simulate(MIXED.replace(policy=policy, duration_s=20, prefill_instances=1, load=1))
    assert result.summary["completed"] + result.summary["shed"] == result.summary["requests"]
    assert result.summary["local_prefill_fraction"] == 0


def test_an_explanation_and_a_perfetto_trace_follow_a_request_across_the_pools(play, tmp_path):
    result = play((0, 100, 500), (1, 3200, 3), **ONE_AND_ONE, slo={"default": {"ttft_s": 0.3}})
    explanation = result.explain(1)
    states = ["prefill", "wait for decode", "KV transfer", "wait for decode", "prefill", "decode"]
    assert explanation.timeline["state"].to_list() == states
    seconds = (explanation.timeline["end_s"] - explanation.timeline["start_s"]).to_list()
    assert (seconds[2], sum(seconds[1:4])) == pytest.approx((3200 * GB_A_TOKEN, explanation.request["transfer_s"]))
    assert "without its hand-off to the decode pool" in explanation._repr_html_()

    result.save_perfetto(tmp_path / "trace.json", 0, 5)
    entries = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {entry["pid"]: entry["args"]["name"] for entry in entries if entry["name"] == "process_name"}
    places = [names[entry["pid"]] for entry in entries if entry["ph"] == "X" and entry["tid"] == 2]
    assert places == ["prefill instance 0"] + ["decode instance 0"] * 5


@pytest.mark.parametrize(("small", "big"), [("", "prefill_"), ("prefill_", "")])
def test_a_prompt_that_one_pool_cannot_hold_is_rejected_and_the_pool_is_named(play, small, big):
    sizes = {f"{small}hbm_kv_tokens": 1600, f"{big}hbm_kv_tokens": 16_000}
    with pytest.warns(CascadeWarning, match=f"longer than a {small[:-1] or 'decode'} instance's HBM"):
        result = play((0, 1601, 2), (0, 1500, 2), prefill_instances=1, **sizes)
    assert (result.requests["cause"].to_list(), result.summary["shed"]) == (["rejected", None], 0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prefill_tensor_parallel": 1}, "In the prefill pool: llama3-405b .* Set prefill_tensor_parallel to 2"),
        ({"tensor_parallel": 1, "prefill_tensor_parallel": 4}, "In the decode pool: .* Set tensor_parallel to 2"),
        ({"prefill_expert_parallel": 3}, r"prefill_expert_parallel \(3\) must divide"),
        ({"prefill_hardware": "h1000"}, "Did you mean 'h100'"),
        ({"decode_router": "least-load"}, "Did you mean 'least-loaded'"),
        ({"backend": "vidur"}, "does not model disaggregation. Set backend to native, or prefill_instances to 0"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(play, fields, message):
    with pytest.raises(CascadeError, match=message):
        play((0, 100, 2), model="llama3-405b", prefill_instances=1, **fields)


def test_settings_of_a_prefill_pool_that_is_not_there_are_pointed_out(play):
    with pytest.warns(CascadeWarning, match="prefill_instances at 0, there is no effect from prefill_hardware"):
        assert play((0, 100, 2), prefill_hardware="h200").summary["gpus"] == 4


def test_a_result_with_two_pools_is_saved_whole(play, tmp_path):
    result = play((0, 100, 2), prefill_hardware="b200", draft_tokens=2, **ONE_AND_ONE)
    result.save(tmp_path / "saved")
    assert repr(cascade.Result.load(tmp_path / "saved")) == repr(result)
    assert cascade.Scenario.load_file(tmp_path / "saved" / "scenario.yaml") == result.scenario


@pytest.mark.parametrize("fields", [{}, {"warmup_s": 50}, {"timeout_s": 1}, {"timeout_s": 1, "warmup_s": 50}])
def test_a_saturated_link_shows_as_busy_whoever_its_pulls_were_for(play, fields):
    """Each pull takes 16 s, and one comes every half second."""
    rows = [(at / 2, 1000, 2) for at in range(120)]
    summary = play(*rows, prefill_instances=1, kv_transfer_gb_per_s=0.01, policy="fcfs", **fields).summary
    assert (summary["transfer_utilization"], summary["bottleneck"]) == (pytest.approx(1, abs=0.01), "transfer links")


@pytest.mark.parametrize("gpus", [("h100", "b200"), ("b200", "h100")])
def test_both_pools_serve_the_same_weights(play, gpus):
    provenance = play((0, 100, 2), prefill_instances=1, hardware=gpus[0], prefill_hardware=gpus[1]).provenance
    assert (provenance["weights"], provenance["prefill_weights"]) == ("fp8", "fp8")
