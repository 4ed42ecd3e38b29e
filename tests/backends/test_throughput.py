"""Throughput with closed-loop clients and a warm-up."""

import pytest

import cascade
from cascade.backends.experiment import prepare
from cascade.live.client import Answer
from cascade.live.replaying import Recording, measured_result

LOOSE = {"default": {"ttft_s": 100, "tpot_s": 100}}


@pytest.mark.parametrize("requests_of_warmup", [0.01, 0.5, 1.01, 2.7])
def test_a_steady_run_has_one_throughput_whatever_the_warmup(play, requests_of_warmup):
    """With an instance for each client, every request takes as long as it does alone."""
    request_s = play((0, 16, 1000)).requests["end_s"][0]
    fields = {"instances": 4, "router": "least-loaded", "concurrency": 4, "slo": LOOSE}
    summary = play(*[(0, 16, 1000)] * 16, warmup_s=requests_of_warmup * request_s, **fields).summary
    assert summary["offered_tokens_per_s"] == pytest.approx(4 * 1000 / request_s, rel=0.002)
    assert summary["goodput_tokens_per_s"] == summary["offered_tokens_per_s"]


@pytest.mark.parametrize(
    ("fields", "tokens_per_s", "good_share"),
    [
        # After 2.5 s come the tokens at 3 and 4 s, at 3 s, and those of the last two requests: 9 in 6.5 s.
        ({"concurrency": 2, "warmup_s": 2.5}, 9 / 6.5, 4 / 6),
        ({"concurrency": 2}, 11 / 9, 8 / 11),
        # Open loop: the last two arrive within 1.5 s, but their 6 tokens take a mean request's 4.25 s at best.
        ({"warmup_s": 2.5}, 6 / (4.25 - 1.5 / 4), 4 / 6),
    ],
)
def test_a_replay_counts_the_tokens_that_came_after_the_warmup(table_trace, fields, tokens_per_s, good_share):
    sent_and_tokens_s = [(0, [1, 2, 3, 4]), (0, [3]), (3, [7, 8]), (4, [6, 7, 8, 9])]
    trace = table_trace(*((sent_s, 16, len(times_s)) for sent_s, times_s in sent_and_tokens_s))
    answers = [Answer(sent_s, times_s[-1], times_s, [len(times_s)]) for sent_s, times_s in sent_and_tokens_s]
    scenario = cascade.Scenario(trace=trace, slo={"default": {"ttft_s": 2.5, "tpot_s": 2}}, **fields)
    summary = measured_result(prepare(scenario), Recording("fcfs", {}, "replay", 0, answers, 0), None).summary
    assert summary["offered_tokens_per_s"] == pytest.approx(tokens_per_s, rel=0.002)
    assert summary["goodput_tokens_per_s"] == pytest.approx(tokens_per_s * good_share, rel=0.002)
