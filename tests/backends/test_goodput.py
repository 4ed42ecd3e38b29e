"""Goodput is a rate that the cluster reached."""

import polars as pl
import pytest

from cascade.backends.delivery import Delivery

LOOSE = {"default": {"ttft_s": 60, "tpot_s": 1}}
BURST = [(index / 1000, 500, 500) for index in range(50)]


@pytest.mark.parametrize("warmup_s", [0, 0.045])
def test_a_burst_has_the_rate_at_which_it_was_answered(play, warmup_s):
    result = play(*BURST, instances=2, warmup_s=warmup_s, slo=LOOSE)
    assert result.summary["goodput_tokens_per_s"] == pytest.approx(25_000 / result.requests["end_s"].max(), rel=0.05)
    assert result.summary["arrival_window_s"] == pytest.approx(0.049 - warmup_s)
    assert "goodput is over the time that they took" in " ".join(repr(result).split())


def test_only_the_good_part_of_a_burst_counts(play):
    result = play(*BURST, instances=2, slo={"default": {"ttft_s": 0.3, "tpot_s": 1}})
    good = result.requests.filter("met_slo")
    assert 0 < len(good) < 40
    assert result.summary["goodput_tokens_per_s"] == pytest.approx(500 * len(good) / good["end_s"].max(), rel=0.05)


def test_policies_keep_their_ratio_of_good_tokens_in_a_burst_and_a_hopeless_one_offers_no_more(play):
    rows, slo = [(index / 10, 3000, 500) for index in range(600)], {"default": {"ttft_s": 30, "tpot_s": 0.2}}
    results = [play(*rows, slo=slo, policy=name, model="qwen2.5-72b-mha").summary for name in ("fcfs", "cascade")]
    shares = [1 - each["violation_rate"] for each in results]
    assert shares[1] > 1.2 * shares[0]
    assert results[1]["goodput_tokens_per_s"] / results[0]["goodput_tokens_per_s"] == pytest.approx(
        shares[1] / shares[0], 0.1
    )
    assert play(*BURST, slo={"default": {"ttft_s": 0.001}}).summary["offered_tokens_per_s"] < 10_000


def test_a_small_overrun_keeps_the_window_and_is_flagged(play):
    """One request at a time, a little more slowly than they come."""
    alone_s = play((0, 9, 100)).requests["end_s"][0]
    result = play(*[(0.9 * alone_s * index, 9, 100) for index in range(101)], max_batch_size=1, slo=LOOSE)
    assert result.summary["window_s"] == pytest.approx(90 * alone_s)
    assert result.summary["peak_tokens_per_s"] == pytest.approx(100 / alone_s, rel=0.03)
    assert "above the cluster's peak" in " ".join(repr(result).split())


def test_steady_traffic_keeps_its_window_of_arrivals_despite_one_long_reply(play):
    summary = play(*[(second, 100, 20) for second in range(100)], (100, 100, 5000), slo=LOOSE).summary
    assert (summary["window_s"], summary["goodput_tokens_per_s"]) == (100, 70)


def test_the_time_to_deliver_is_by_the_best_stretch_as_long_as_a_request():
    """Each takes 2 s for 100 tokens, and two of the three run together: 300 tokens at 100 a second."""
    requests = pl.DataFrame({"arrival_s": [0.0, 0.0, 14.0], "end_s": [2.0, 2.0, 16.0]})
    requests = requests.with_columns(ttft_s=0.0, generated_tokens=100, warmup=False)
    assert Delivery(requests).needed_s(0) == pytest.approx(3)
