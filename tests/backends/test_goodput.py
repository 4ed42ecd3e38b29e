"""Goodput is a rate that the cluster reached."""

import polars as pl
import pytest

from cascade.backends.delivery import delivery_s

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


def test_steady_traffic_keeps_its_window_of_arrivals_despite_one_long_reply(play):
    summary = play(*[(second, 100, 20) for second in range(100)], (100, 100, 5000), slo=LOOSE).summary
    assert (summary["window_s"], summary["goodput_tokens_per_s"]) == (100, 70)


def test_the_time_to_deliver_is_by_the_best_stretch_as_long_as_a_request():
    """Each takes 2 s for 100 tokens, and two of the three run together: 300 tokens at 100 a second."""
    requests = pl.DataFrame({"arrival_s": [0.0, 0.0, 14.0], "end_s": [2.0, 2.0, 16.0]})
    requests = requests.with_columns(ttft_s=0.0, output_tokens=100, warmup=False, met_slo=True)
    assert delivery_s(requests, 0) == pytest.approx(3)
