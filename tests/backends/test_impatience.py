"""Clients that give up, and try again."""

import pytest

import cascade

LONG_DECODE = (0, 100, 1000)  # holds the only slot for about 4.5 s
ONE_SLOT = {"max_batch_size": 1, "policy": "fcfs"}


def test_a_client_gives_up_only_before_its_first_token(play):
    result = play(LONG_DECODE, (1, 100, 5), **ONE_SLOT, timeout_s=2)
    assert result.requests.select("cause", "lost", "generated_tokens").rows() == [
        (None, False, 1000),
        ("timeout", True, 0),
    ]
    assert result.requests["end_s"][1] == 3
    assert [result.summary[name] for name in ("timed_out", "completed", "rejected", "lost_rate")] == [1, 1, 0, 0.5]


def test_retries_back_off_and_latency_counts_from_the_first_try(play):
    gave_up = play((0, 100, 20_000), (1, 100, 5), **ONE_SLOT, timeout_s=1, retries=6).requests
    assert gave_up.select("retries", "end_s").row(1) == (6, 1 + 7 * 1 + 0.5 + 1 + 2 + 4 + 8 + 8)

    result = play(LONG_DECODE, (1, 100, 5), **ONE_SLOT, timeout_s=0.1, retries=9)
    first, second = result.requests.iter_rows(named=True)
    sent_s = [1 + 0.1 * tries + 0.5 * (2**tries - 1) for tries in range(5)]
    assert sent_s[second["retries"] - 1] < first["end_s"] < sent_s[second["retries"]]
    assert second["arrival_s"] == 1
    assert second["queue_s"] == pytest.approx(sent_s[second["retries"]] - 1)
    assert second["ttft_s"] == pytest.approx(second["queue_s"] + second["prefill_s"])
    assert result.explain(1).timeline["state"].to_list()[:3] == ["queue", "back-off", "queue"]


def test_the_work_of_an_aborted_prefill_is_wasted_and_its_room_is_free_at_once(play):
    alone_s = play((0, 60_000, 5)).requests["ttft_s"][0]
    timeout_s, tight = 0.8 * alone_s, {"hbm_kv_tokens": 60_016, "policy": "fcfs"}
    requests = play((0, 60_000, 5), (timeout_s / 2, 100, 5), **tight, timeout_s=timeout_s, retries=2).requests
    assert requests["cause"][0] == "timeout"
    assert 2 * 60_000 < requests["wasted_tokens"][0] < 3 * 60_000
    assert requests["ttft_s"][1] == pytest.approx(timeout_s / 2, abs=0.1)


def test_an_aborted_restore_leaves_the_link_to_those_behind_it(read):
    def request(at_s, first_id, blocks):
        ids = list(range(first_id, first_id + blocks))
        return {"timestamp": 1000 * at_s, "input_length": 512 * blocks, "output_length": 1, "hash_ids": ids}

    # A third prompt pushes two others out of HBM. Then both return, the short one behind the long one.
    rows = [request(0, 0, 16), request(20, 100, 2), request(40, 200, 24), request(100, 0, 16), request(101, 100, 2)]
    scenario = cascade.Scenario(
        trace=read(rows), model="llama3-70b", instances=1, policy="fcfs", hbm_kv_tokens=12_304, dram_gb_per_s=0.2
    )
    patient, hasty = (cascade.simulate(scenario.replace(timeout_s=seconds)).requests for seconds in (None, 3))
    own_transfer_s = 1008 * 163_840 / 0.2e9
    assert patient["restore_s"][4] > 5
    assert hasty["cause"][3] == "timeout"
    assert hasty["restore_s"][4] == pytest.approx(2 + own_transfer_s, abs=0.01)


def test_retries_turn_an_overload_into_a_storm():
    scenario = cascade.Scenario(model="llama3-70b", instances=2, duration_s=120, policy="fcfs", timeout_s=2)
    once, storm = (cascade.simulate(scenario.replace(retries=retries)) for retries in (0, 3))
    assert storm.summary["retries"] > 2 * once.summary["timed_out"] > 0
    assert storm.summary["wasted_tokens"] > 1.5 * once.summary["wasted_tokens"]
    assert storm.summary["goodput_tokens_per_s"] < once.summary["goodput_tokens_per_s"]
    assert f"Retries {storm.summary['retries']:,}" in " ".join(repr(storm).split())


def test_the_table_shows_p90_against_each_target_the_worst_class_and_the_lost(play):
    slo = {"slow": {"ttft_s": 9, "tpot_s": 1}, "quick": {"ttft_s": 0.5, "tpot_s": 0.02}}
    result = play((*LONG_DECODE, "slow"), (1, 100, 5, "quick"), **ONE_SLOT, slo=slo, timeout_s=2)
    text, ttft_ms = " ".join(repr(result).split()), 1000 * result.requests["ttft_s"][0]
    assert f"TTFT, p90 quick (target 500 ms) – slow (target 9 s) {ttft_ms:.3g} ms" in text
    assert "TPOT, p90 quick (target 20 ms) – slow (target 1 s)" in text
    assert "Worst class quick its violations 100.0%" in text
    assert "Lost 50.0%" in text
