"""Working out which turn waits for which, from what a log says."""

import pytest
from made_traces import NAN, turns

from cascade.traces.mixing import as_classes
from cascade.traces.turns import link_turns


def linked(*arguments, **facts):
    found = link_turns(turns(*arguments, **facts))
    return sorted(map(tuple, found.waits.tolist())), pytest.approx(found.think_s.tolist())


def test_think_time_runs_from_the_logged_reply_to_the_next_turn_of_the_same_session():
    assert linked([0, 1, 10, 12], [0, 1, 0, 1], latency_s=[4, 2, 1, 1]) == ([(0, 2), (1, 3)], [0, 0, 6, 9])


def test_a_stated_think_time_comes_before_the_logged_times():
    assert linked([0, 10], latency_s=[30, 1], think_s=[5, 2]) == ([(0, 1)], [0, 2])


def test_without_latencies_the_assumed_speed_is_taken_off_the_gap():
    # 10,000 tokens in and 80 out are taken to last 1 s and 2 s.
    assert linked([0, 10, 11], inputs=10_000, outputs=80) == ([(0, 1), (1, 2)], [0, 7, 0])
    assert link_turns(turns([0, 10, 11], latency_s=[1, NAN, NAN])).assumed == 1


def test_calls_that_overlap_in_the_log_stay_parallel_and_are_both_awaited():
    waits, think_s = linked([0, 3, 3, 20], latency_s=[1, 8, 12, 1])
    assert (waits, think_s) == ([(0, 1), (0, 2), (1, 3), (2, 3)], [0, 2, 2, 5])


def test_an_overlap_that_is_only_a_rounded_clock_is_no_parallel_call():
    assert linked([0, 5], latency_s=[5.4, 1]) == ([(0, 1)], [0, 0])


def test_a_parent_waits_for_its_subagents_and_their_time_is_not_counted_twice():
    facts = {"agent": [0, 1, 2, 1, 0], "latency_s": [2, 2, 3, 2, 2], "think_s": [0, 0, 0, 3, 28]}
    assert linked([0, 20, 20, 25, 30], **facts) == ([(0, 1), (0, 2), (0, 4), (1, 3), (2, 4), (3, 4)], [0, 18, 18, 3, 3])


def test_a_parent_that_went_on_does_not_wait_for_its_subagent():
    waits, _ = linked([0, 3, 5, 40], agent=[0, 1, 0, 0], latency_s=[2, 20, 2, 2])
    assert waits == [(0, 1), (0, 2), (2, 3)]


def test_named_waits_are_the_only_ones_and_survive_a_window_and_a_mixture():
    trace = turns([0, 5, 6, 9], waits=[[0, 1], [1, 2], [1, 3]], latency_s=[1] * 4)
    assert link_turns(trace).think_s.tolist() == [0, 4, 0, 3]
    assert link_turns(trace.window(5)).waits.tolist() == [[0, 1], [0, 2]]
    mixture = as_classes({"named": trace, "chain": turns([0, 7])})
    assert sorted(link_turns(mixture).waits.tolist()) == [[0, 2], [1, 4], [2, 3], [2, 5]]
