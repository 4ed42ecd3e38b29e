"""Small scripted runs, each of which shows one behaviour."""

import os
import signal
import threading

import polars as pl
import pytest
from random_cases import write_rows

import cascade
from cascade.backends.experiment import prepare
from cascade.backends.native import driver
from cascade.estimator import prefill_s, step_s


def first_token_order(result):
    return (result.requests["arrival_s"] + result.requests["ttft_s"]).arg_sort().to_list()


def targets(**ttft_s):
    return {name: {"ttft_s": seconds, "tpot_s": 1} for name, seconds in ttft_s.items()}


def test_a_lone_request_takes_its_isolated_time(play):
    result = play((0, 2000, 3))
    state, row = prepare(result.scenario).new_policy_state(), result.requests.row(0, named=True)
    gaps = [step_s(state, 1, context, 0, 0.0) for context in (2000, 2001)]
    assert row["ttft_s"] == row["prefill_s"] == pytest.approx(prefill_s(state, 2000, 0, 0, 0))
    assert (row["tpot_s"], row["max_token_gap_s"]) == pytest.approx((sum(gaps) / 2, gaps[1]))
    assert result.provenance["slo"]["default"] == pytest.approx({"ttft_s": 10 * row["ttft_s"], "tpot_s": 5 * gaps[0]})


@pytest.mark.parametrize(
    ("policy", "order"),
    [("fcfs", [0, 1, 2, 3]), ("edf", [3, 1, 2, 0]), ("sjf", [1, 3, 0, 2]), ("cascade", [3, 2, 1, 0])],
)
def test_each_policy_has_its_own_order_and_all_but_fcfs_overtake_a_started_prefill(play, policy, order):
    rows = (0, 8000, 2, "loose"), (0.01, 1500, 2, "middle"), (0.02, 9000, 2, "middle"), (0.03, 2000, 2, "tight")
    assert first_token_order(play(*rows, policy=policy, slo=targets(loose=20, middle=5, tight=1))) == order


def test_only_cascade_sets_aside_a_request_that_waiting_has_doomed(play):
    """Each takes 0.31 s, so of the three at once, only the first can make 0.55 s; the fourth then can too."""
    rows = [(0, 8000, 1)] * 3 + [(0.25, 8000, 1)]
    met = {
        policy: play(*rows, policy=policy, slo=targets(default=0.55)).requests["met_slo"].to_list()
        for policy in ("edf", "cascade-literal", "cascade")
    }
    assert met["edf"] == met["cascade-literal"] == [True, False, False, False]
    assert met["cascade"] == [True, False, False, True]


def test_the_share_keeps_tier_2_moving_while_tier_1_fills_every_step(play):
    rows = [(0, 1000, 1, "hopeless"), *[(0, 4000, 1, "busy")] * 100]
    slo = targets(hopeless=0.001, busy=100)
    starved, served = (play(*rows, tier2_share=share, slo=slo).requests for share in (0, 0.05))
    step_s = starved["ttft_s"].max() / (401_000 / 512)
    assert starved["ttft_s"].arg_max() == 0
    assert served["ttft_s"][0] == pytest.approx(40 * step_s, rel=0.1)  # two chunks, one every 20 steps


def test_an_urgent_request_evicts_a_prefill_but_never_a_decode(play):
    settings = {"hbm_kv_tokens": 10_000, "slo": targets(loose=30, tight=0.5)}
    prefilling = play((0, 8000, 2, "loose"), (0.1, 4000, 2, "tight"), **settings).requests
    assert prefilling["preemptions"].to_list() == [1, 0]
    assert prefilling["met_slo"].all()
    assert prefilling["preempt_s"][0] > 0.1
    decoding = play((0, 8000, 300, "loose"), (0.5, 4000, 2, "tight"), **settings)
    assert decoding.summary["preemptions"] + decoding.summary["decode_preemptions"] == 0
    assert decoding.requests["cause"].to_list() == [None, "queue"]


def test_decodes_that_exhaust_hbm_preempt_the_newest_which_is_counted_apart(play):
    result = play((0, 400, 400), (0.01, 400, 400), hbm_kv_tokens=1024)
    assert result.requests["decode_preemptions"].to_list() == [0, 1]
    assert (result.summary["completed"], result.summary["preemptions"]) == (2, 0)
    assert result.requests["max_token_gap_s"][1] > 1


@pytest.mark.parametrize("policy", ["fcfs", "cascade"])
@pytest.mark.parametrize("limit", [{"hbm_kv_tokens": 8192}, {"max_model_len": 8193}])
def test_what_cannot_fit_is_rejected_on_arrival_or_when_it_outgrows(play, policy, limit):
    result = play((0, 100, 5), (0.1, 9000, 5), (0.2, 4000, 6000), (0.3, 100, 5), policy=policy, **limit)
    assert result.requests["generated_tokens"].to_list() == [5, 0, 4193, 5]
    assert result.requests["cause"].to_list() == [None, "rejected", "rejected", None]
    assert [result.summary[key] for key in ("completed", "rejected", "violation_rate")] == [2, 2, 0.5]


@pytest.mark.parametrize(
    ("router", "instances"), [("round-robin", [0, 1, 0, 1]), ("least-loaded", [0, 1, 1, 1]), (None, [0, 1, 0, 0])]
)
def test_routers(tmp_path, router, instances):
    """The first decodes for long, and the last two share its prefix."""
    prompts = [([1, 2], 9000), ([3, 4], 2), ([1, 5], 2), ([1, 6], 2)]
    rows = [
        {"timestamp": 1000 * at, "input_length": 1024, "output_length": output, "hash_ids": ids}
        for at, (ids, output) in enumerate(prompts)
    ]
    scenario = cascade.Scenario(trace=write_rows(tmp_path / "t.jsonl", rows), instances=2, router=router)
    assert cascade.simulate(scenario).requests["instance"].to_list() == instances


def test_a_closed_loop_client_sends_its_next_request_as_the_last_one_ends(play):
    result = play(*[(1000 * at, 500, 20) for at in range(6)], concurrency=2)
    arrivals, ends = result.requests["arrival_s"].to_list(), sorted(result.requests["end_s"])
    assert arrivals == [0, 0, *ends[:4]]
    assert result.summary["offered_tokens_per_s"] == pytest.approx(120 / ends[-1])


def test_load_qps_duration_and_warmup(play):
    rows = [(at, 100, 10) for at in range(11)]
    assert play(*rows, load=4).requests["arrival_s"][-1] == 2.5
    assert play(*rows, qps=22).requests["arrival_s"][-1] == pytest.approx(0.5)
    result = play(*rows, duration_s=8.5, warmup_s=3)
    assert result.requests["warmup"].to_list() == [True] * 3 + [False] * 6
    assert (result.summary["requests"], result.summary["goodput_tokens_per_s"]) == (6, 60 / 5)
    with pytest.raises(cascade.CascadeError, match="nothing would be measured"):
        play(*rows, warmup_s=11)


class TestRestores:
    """A 16,384-token prompt (2.7 GB of KV) returns after another has pushed it out of HBM."""

    @pytest.fixture
    def again(self, tmp_path):
        rows = [
            {"timestamp": at * 100_000, "input_length": 16_400, "output_length": 2, "hash_ids": [first, *range(32)]}
            for at, first in enumerate([100, 200, 100])
        ]
        base = cascade.Scenario(
            trace=write_rows(tmp_path / "t.jsonl", rows),
            model="llama3-70b",
            instances=1,
            hbm_kv_tokens=16_416,
            policy="fcfs",
            slo=targets(default=1.2),
        )
        return lambda **changes: cascade.simulate(base.replace(**changes)).requests.row(2, named=True)

    def test_a_slower_dram_link_takes_longer(self, again):
        fast, slow = again(), again(dram_gb_per_s=5)
        assert fast["dram_tokens"] == slow["dram_tokens"] == 16_384
        assert slow["restore_s"] == pytest.approx(0.0001 + 16_384 * 163_840 / 5e9)
        assert slow["ttft_s"] > fast["ttft_s"] + 0.5

    def test_each_tier_turned_down_takes_longer(self, again):
        dram, nvme, none = again(), again(dram_gb=2.7), again(dram_gb=0, nvme_gb=0)
        assert nvme["nvme_tokens"] > 16_000
        assert nvme["restore_s"] == pytest.approx(2.68 / 12, rel=0.05)
        assert none["hbm_tokens"] + none["dram_tokens"] + none["nvme_tokens"] == 0
        assert dram["ttft_s"] * 5 < nvme["ttft_s"] < none["ttft_s"] / 2

    def test_nvme_works_without_dram(self, again):
        assert again(dram_gb=0)["nvme_tokens"] == 16_384

    def test_a_remote_hit_crosses_between_nodes(self, again):
        remote = again(instances=3, router="round-robin", remote_gb_per_s=2)
        assert (remote["instance"], remote["dram_tokens"]) == (2, 16_384)
        assert remote["restore_s"] == pytest.approx(2.684 / 2, rel=0.01)

    def test_on_a_slow_drive_cascade_restores_only_what_its_budget_allows(self, again):
        slow = {"dram_gb": 2.7, "nvme_gb_per_s": 1}
        fcfs, literal, budgeted = (again(**slow, policy=name) for name in ("fcfs", "cascade-literal", "cascade"))
        assert fcfs["cause"] == literal["cause"] == "restore"
        assert budgeted["met_slo"]
        assert 0 < budgeted["nvme_tokens"] < literal["nvme_tokens"] < fcfs["nvme_tokens"]


def test_restores_queue_on_a_shared_link(tmp_path):
    """Two prompts of 1.34 GB each come back together from a drive of 1 GB/s."""
    rows = [
        {"timestamp": at_ms, "input_length": 8200, "output_length": 1, "hash_ids": [first, *range(16)]}
        for at_ms, first in [(0, 1), (10_000, 2), (20_000, 3), (30_000, 4), (60_000, 1), (60_000, 2)]
    ]
    sizes = {"hbm_kv_tokens": 16_416, "dram_gb": 2.685, "nvme_gb_per_s": 1}
    trace = write_rows(tmp_path / "t.jsonl", rows)
    scenario = cascade.Scenario(trace=trace, model="llama3-70b", instances=1, policy="fcfs", **sizes)
    assert cascade.simulate(scenario).requests["restore_s"][4:].to_list() == pytest.approx([1.342, 2.684], rel=0.01)


@pytest.mark.parametrize("blocking", [False, True])
def test_only_a_blocking_restore_stalls_the_decodes(tmp_path, blocking):
    """The last request's prefix is on the other node, and its own instance is decoding the second."""
    lengths = [(0, 8192, 2, range(16)), (0, 512, 2000, [99]), (4, 512, 2, [98]), (5, 8704, 2, range(17))]
    rows = [
        {"timestamp": 1000 * at, "input_length": tokens, "output_length": output, "hash_ids": list(ids)}
        for at, tokens, output, ids in lengths
    ]
    scenario = cascade.Scenario(
        trace=write_rows(tmp_path / "t.jsonl", rows),
        model="llama3-70b",
        policy="fcfs",
        instances=2,
        router="round-robin",
        remote_gb_per_s=1,
        blocking_restore=blocking,
    )
    table = cascade.simulate(scenario).requests
    assert table["restore_s"][3] > 1
    assert (table["max_token_gap_s"][1] > 1) == blocking


def test_a_follow_up_reuses_the_generated_tokens_but_only_once_they_exist(tmp_path):
    def hit(gap_s):
        rows = [
            {"chat_id": 1, "parent_chat_id": -1, "timestamp": 0, "input_length": 40, "output_length": 60},
            {"chat_id": 2, "parent_chat_id": 1, "timestamp": gap_s, "input_length": 120, "output_length": 2},
        ]
        rows[0]["hash_ids"], rows[1]["hash_ids"] = [1, 2, 3], [1, 2, 4, 5, 6, 7, 8, 9]
        scenario = cascade.Scenario(trace=write_rows(tmp_path / "t.jsonl", rows), instances=1)
        return cascade.simulate(scenario).requests["hbm_tokens"][1]

    assert [hit(0), hit(0.1), hit(10)] == [0, 32, 96]


def test_ctrl_c_is_a_keyboard_interrupt_whenever_it_comes(table_trace, monkeypatch):
    monkeypatch.setattr(driver, "_SLICE_S", 1e-9)  # so that most of the time goes to entering the engine
    experiment = prepare(cascade.Scenario(trace=table_trace((0, 10, 100_000)), instances=1))

    def interrupt_soon(ended):
        if not timer.ident:
            timer.start()

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for attempt in range(30):
            timer = threading.Timer(attempt / 5000 + 0.005, os.kill, (os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                driver.run(experiment, interrupt_soon)
    finally:
        signal.signal(signal.SIGINT, usual)


class TestAroundSaturation:
    @staticmethod
    def summaries(load):
        scenario = cascade.Scenario(model="llama3-70b", instances=2, duration_s=900, load=load)
        comparison = cascade.compare(scenario, ["fcfs", "edf", "sjf", "cascade", "cascade-literal"], progress=False)
        share = pl.col("goodput_tokens_per_s") / pl.col("offered_tokens_per_s")
        return comparison.table.with_columns(share=share).rows_by_key("policy", named=True, unique=True)

    def test_below_it_the_policies_are_close(self):
        assert all(summary["share"] > 0.99 for summary in self.summaries(0.53).values())

    def test_above_it_only_cascade_is_both_productive_and_fair(self):
        summaries = self.summaries(0.8)
        assert all(summaries[policy]["share"] < 0.3 for policy in ("fcfs", "edf", "cascade-literal"))
        by_length = summaries["sjf"]["violation_rate_by_length"]
        assert by_length[0] < 0.05 < 0.6 < by_length[-1]
        assert summaries["cascade"]["share"] > 0.8
        assert summaries["cascade"]["jain_index"] > 0.98
