"""Playing a trace as sessions."""

import json

import numpy as np
import pytest
from made_traces import play_sessions, turns

import cascade
from cascade.backends import experiment
from cascade.errors import CascadeError

TWO = {"sent_s": [0, 8, 9, 20, 30], "sessions": [0, 1, 0, 1, 0], "think_s": [0, 0, 3, 4, 5]}


def gaps_s(requests, session):
    own = requests.filter(session=session)
    return (own["arrival_s"][1:] - own["end_s"][:-1]).to_list()


def starts_s(result):
    return result.requests.filter(turn=0)["arrival_s"].to_list()


@pytest.mark.parametrize(("pace", "second_start_s"), [({}, 8), ({"load": 4}, 2), ({"qps": 0.5}, 5)])
def test_a_load_moves_the_starts_of_sessions_and_never_their_gaps(pace, second_start_s):
    result = play_sessions(turns(**TWO), **pace)
    assert starts_s(result) == pytest.approx([0, second_start_s])
    assert gaps_s(result.requests, 0) + gaps_s(result.requests, 1) == pytest.approx([3, 5, 4])
    assert result.requests["arrival_s"].is_sorted()


def test_max_gap_s_caps_only_the_longer_gaps():
    assert gaps_s(play_sessions(turns(**TWO), max_gap_s=4).requests, 0) == pytest.approx([3, 4])


def test_concurrency_counts_sessions_even_while_they_think():
    result = play_sessions(turns(**TWO), concurrency=1)
    assert result.requests["session"].to_list() == [0, 0, 0, 1, 1]
    assert starts_s(result)[1] == result.requests["end_s"][2]
    assert result.summary["session_mean_s"] == pytest.approx(result.requests["end_s"].max() / 2)


def test_a_parent_goes_on_when_its_slowest_subagent_has_ended():
    trace = turns([0, 2, 2, 9], agent=[0, 1, 2, 0], latency_s=[1, 2, 5, 1], outputs=[10, 900, 10, 10])
    sent_s, end_s = play_sessions(trace).requests.select("arrival_s", "end_s")
    assert sent_s.to_list() == pytest.approx([0, end_s[0] + 1, end_s[0] + 1, end_s[1] + 2])


def test_sessions_that_wait_for_each_other_share_one_client():
    trace = turns([0, 1, 2], [0, 1, 0], waits=[[0, 2], [1, 2]], think_s=[0, 0, 7])
    result = play_sessions(trace, concurrency=1)
    assert result.requests["arrival_s"][2] == pytest.approx(result.requests["end_s"][1] + 7)
    assert result.summary["sessions"] == 2


def test_with_run_s_sessions_are_drawn_again_at_the_same_rate_and_no_turn_comes_after_it():
    result = play_sessions(turns(**TWO), run_s=41)
    assert starts_s(result) == pytest.approx([0, 8, 16, 24, 32, 40])
    assert result.requests["arrival_s"].max() <= 41
    assert (result.summary["requests"], result.summary["lost_rate"], result.summary["window_s"]) == (14, 0, 41)


def test_a_session_that_is_drawn_again_has_fresh_prefixes(read):
    row = {"session_id": "a", "input_length": 1025, "output_length": 5, "hash_ids": [1, 2, 3]}
    trace = read([{**row, "timestamp": 0}, {**row, "delay": 1000}], block_size=512)
    requests = play_sessions(trace, concurrency=1, run_s=4).requests
    assert requests["hbm_tokens"].to_list()[:6] == [0, 1024] * 3


def test_a_run_that_is_short_of_sessions_gets_more_and_ends_the_same(monkeypatch):
    fields = {"concurrency": 3, "run_s": 100}
    plenty = play_sessions(turns(**TWO), **fields).requests
    monkeypatch.setattr(experiment, "copies_to_last", lambda *_: 1)
    assert play_sessions(turns(**TWO), **fields).requests.equals(plenty)
    assert plenty["session"].max() > 30


def test_a_lost_turn_ends_its_session_and_the_unsent_turns_count_as_lost():
    trace = turns(**TWO, inputs=[100, 100, 5000, 100, 100])
    result = play_sessions(trace, max_model_len=1000)
    assert result.requests.filter(session=0)["cause"].to_list() == [None, "rejected", "unsent"]
    figures = ("requests", "completed", "lost_rate", "violation_rate", "sessions", "session_violation_rate")
    assert [result.summary[name] for name in figures] == [5, 3, 0.4, 0.4, 2, 0.5]
    survivor = result.requests.filter(session=1)
    assert result.summary["session_mean_s"] == pytest.approx(survivor["end_s"][-1] - 8)
    assert "never sent" in repr(result.explain(result.requests["cause"].index_of("unsent")))


def test_sessions_that_are_all_refused_do_not_go_round_for_ever():
    slo = {"default": {"ttft_s": 2}}
    result = play_sessions(turns([0], inputs=5000), max_model_len=1000, concurrency=1, run_s=9, slo=slo)
    assert starts_s(result) == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(("target_s", "is_lost"), [(1, True), (100, False)])
def test_a_first_token_is_lost_only_if_it_is_later_than_a_minute_and_three_targets(target_s, is_lost):
    trace = turns([0, 0, 1], [0, 1, 1], outputs=[20_000, 10, 10], think_s=[0, 0, 1])
    requests = play_sessions(trace, max_batch_size=1, slo={"default": {"ttft_s": target_s}}).requests
    assert 60 < requests["ttft_s"][1] < 300
    assert requests["lost"].to_list() == [False, is_lost, is_lost]


def by_extra_then_latest_turn(request, instance, state):
    return -request.extra[1], -(request.session * 10 + request.turn)


def test_hooks_see_the_session_the_turn_and_the_extra_columns():
    extra = np.zeros((4, 4))
    extra[0, 1] = 1
    cascade.register_policy("mine", cascade.Policy(order=by_extra_then_latest_turn))
    trace = turns([0] * 4, [0, 0, 0, 1], waits=np.empty((0, 2)), extra=extra)
    requests = play_sessions(trace, policy="mine", max_batch_size=1).requests
    assert requests.sort("end_s").select("session", "turn").rows() == [(0, 0), (1, 0), (0, 2), (0, 1)]


def test_a_turn_is_explained_and_exported_by_its_row_of_the_result(tmp_path):
    result = play_sessions(turns(**TWO, inputs=[100, 200, 300, 400, 500]))
    assert result.requests["input_tokens"].to_list() == [100, 300, 200, 500, 400]
    explanation = result.explain(1, against="sjf")
    assert explanation.request["input_tokens"] == explanation.other.request["input_tokens"] == 300
    assert explanation.timeline["end_s"][0] == pytest.approx(result.requests["ttft_s"][1])
    result.save_perfetto(tmp_path / "run.json", 3, 4)
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    assert {event["args"]["input_tokens"] for event in events if event["name"] == "prefill"} == {300}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"run_s": 60}, "Set arrivals to sessions"),
        ({"max_gap_s": 0}, "Set arrivals to sessions"),
        ({"retries": 1}, "needs a timeout_s"),
        ({"arrivals": "session"}, "sessions"),
        ({"arrivals": "sessions", "run_s": 60, "warmup_s": 60}, "less than run_s"),
        ({"arrivals": "sessions", "run_s": 1e9, "load": 1e6}, "Shorten run_s"),
    ],
)
def test_settings_that_cannot_work_name_their_remedy(fields, message):
    with pytest.raises(CascadeError, match=message):
        cascade.simulate(cascade.Scenario(trace=turns(**TWO), **fields))


@pytest.mark.parametrize(
    ("trace", "fields", "message"),
    [
        (TWO, {"arrivals": "open"}, "played open.*--arrivals sessions"),
        ({**TWO, "inputs": 50_000}, {}, "No TTFT target was given.*--slo"),
        (TWO, {"concurrency": 3}, "only 2 sessions.*run_s"),
        ({**TWO, "think_s": [0, 0, 7200, 1, 1]}, {"concurrency": 2}, "2.0 hours.*max_gap_s"),
        ({**TWO, "inputs": [9, 9, 9, 9, 900]}, {"concurrency": 2, "run_s": 5}, "early turns.*Lengthen run_s"),
        ({**TWO, "inputs": [9, 9, 9, 9, 900]}, {"max_model_len": 500}, "20% .* ends its session.*--max-model-len 910"),
        ({**TWO, "inputs": [9, 9, 9, 9, 900]}, {"hbm_kv_tokens": 512}, "HBM allows.*Raise hbm_kv_tokens"),
        (
            {"sent_s": [0, 300], "sessions": [0, 1]},
            {"arrivals": "open", "load": 20, "slo": {"default": {"ttft_s": 2}}},
            "shrinks 300 s of the trace to 15 s",
        ),
    ],
)
def test_a_workload_that_could_mislead_says_so_in_a_warning_and_in_the_table(trace, fields, message):
    with pytest.warns(cascade.CascadeWarning, match=message) as caught:
        result = play_sessions(turns(**trace), **fields)
    assert str(caught[0].message) in " ".join(repr(result).split())


def test_a_trace_without_sessions_says_so(table_trace):
    with pytest.warns(cascade.CascadeWarning, match="names no sessions"):
        assert play_sessions(table_trace((0, 9, 9), (1, 9, 9))).summary["sessions"] == 2
