"""Formats that hold sessions: their prompts, who waits for whom, and for how long."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from log_samples import (
    anthropic_usage,
    claude_line,
    tracelab_round,
    waiting,
    weka_session,
    weka_subagent,
    weka_turn,
)

import cascade
from cascade.traces.trace import with_lengths_scaled
from cascade.traces.turns import link_turns

pytestmark = pytest.mark.filterwarnings("ignore:.*skipped")


def linked(trace):
    turns = link_turns(trace)
    return sorted(map(tuple, turns.waits.tolist())), turns.think_s.round(6).tolist()


def with_subagent(nested_from):
    inner = [weka_turn(nested_from, 1, first_id=50), weka_turn(nested_from + 5, 2, think_time=3, first_id=50)]
    return weka_session(weka_turn(0, 2), weka_subagent(10, *inner), weka_turn(21, 3, think_time=19))


@pytest.mark.parametrize(("nested_from", "clock"), [(0, "subagent's start"), (10, "session's start")])
@pytest.mark.parametrize("indent", [None, 1])
def test_a_weka_parent_thinks_from_its_subagents_last_reply(read, nested_from, clock, indent):
    trace = read(json.dumps(with_subagent(nested_from), indent=indent))
    assert (trace.arrival_s.tolist(), trace.agent.tolist()) == ([0, 10, 15, 21], [0, 1, 1, 0])
    assert linked(trace) == ([(0, 1), (0, 3), (1, 2), (2, 3)], [0, 8, 3, 4])
    assert (trace.summary["sessions"], trace.summary["subagents"], trace.ideal_hit_rate) == (1, 1, 192 / 532)
    assert clock in trace.notes[0]


def test_weka_subagents_nest(read):
    trace = read([weka_session(weka_turn(0, 1), weka_subagent(10, weka_turn(0, 1), weka_subagent(5, weka_turn(1, 1))))])
    assert (trace.arrival_s.tolist(), trace.agent.tolist()) == ([0, 10, 16], [0, 1, 2])


@pytest.mark.parametrize(("scope", "hits"), [("local", 2 * 128), ("global", 2 * 128 + 192)])
def test_weka_sessions_have_no_start_times_and_share_only_global_ids(read, scope, hits):
    sessions = [weka_session(weka_turn(0, 2), weka_turn(9, 3, think_time=7), scope=scope)] * 2
    for trace in (read(sessions), read(json.dumps(sessions)), cascade.load_trace(pl.DataFrame(sessions))):
        assert (trace.has_arrivals, trace.summary["sessions"], trace.ideal_hit_rate) == (False, 2, hits / 660)
        np.testing.assert_equal(trace.gaps_s, [np.nan, 9, np.nan, 9])
        assert linked(trace) == ([(0, 1), (2, 3)], [0, 7, 0, 7])


def test_a_skipped_turns_time_joins_the_next_ones_think_time(read):
    turns = [weka_turn(0, 1, out=0), weka_turn(3, 1, 2, 1), weka_turn(9, 2, 5, 4, out=0), weka_turn(20, 3, 2, 6)]
    trace = read([weka_session(*turns)] * 2)
    np.testing.assert_equal(trace.gaps_s[:2], [np.nan, 17])
    assert (trace.skipped, linked(trace)[1][:2]) == (4, [0, 4 + 5 + 6])


def test_a_think_time_that_counts_from_an_earlier_reply_is_not_believed(read):
    trace = read([weka_session(weka_turn(0, 1), weka_turn(100, 1, None, 98), weka_turn(107, 2, None, 105))])
    assert linked(trace)[1] == [0, 98, pytest.approx(7 - 69 / 10_000 - 10 / 40)]


def test_flat_rows_keep_local_ids_apart(read):
    row = {"timestamp": 0, "input_length": 128, "output_length": 1, "hash_ids": [1, 2], "hash_id_scope": "local"}
    assert read([row | {"session_id": name} for name in "aab"]).ideal_hit_rate == 1 / 3


def aiperf_turns(lengths, **shared):
    times = [{"timestamp": 0}, *[{"delay": 60_000}] * (len(lengths) - 1)]
    rows = ({"input_length": tokens, "output_length": 100} | at for tokens, at in zip(lengths, times, strict=True))
    return [{"session_id": "s", **row, **shared} for row in rows]


@pytest.mark.parametrize(
    ("lengths", "mode", "prompts", "expected", "note"),
    [
        ([1000, 50, 70], None, None, [1000, 1150, 1320], "new text, and added .* as AIPerf does"),
        ([500, 500, 500], None, None, [500, 1100, 1700], "new text"),
        ([1000, 1200, 1400], None, None, [1000, 1200, 1400], "whole prompts, since they grow"),
        ([1000, 1200, 1400], "deltas_without_responses", None, [1000, 2300, 3800], "as context_mode says"),
        ([1000, 150, 170], "deltas_with_responses", None, [1000, 1150, 1320], "with the last reply"),
        ([1000, 50, 70], "message_array_with_responses", None, [1000, 50, 70], "whole prompts"),
        ([1000, 50, 70], None, "whole", [1000, 50, 70], "as asked"),
    ],
)
def test_rows_of_new_text_accumulate_and_the_note_says_which_meaning_was_taken(
    read, lengths, mode, prompts, expected, note
):
    trace = read(aiperf_turns(lengths, context_mode=mode), prompts=prompts)
    assert (trace.input_tokens.tolist(), linked(trace)[1]) == (expected, [0, 60, 60])
    assert pl.Series(trace.notes).str.contains(note).any()


def test_accumulated_turns_reuse_their_history_and_a_first_turns_hashes(read):
    first, second = aiperf_turns([1024, 600])
    rows = [first | {"hash_ids": [1, 2]}, second | {"hash_ids": [7, 8]}]
    trace = read([*rows, first | {"session_id": "t", "timestamp": 200_000, "hash_ids": [1, 3]}])
    assert trace.input_tokens.tolist() == [1024, 1724, 1024]
    requests = cascade.simulate(cascade.Scenario(trace=trace, instances=1, arrivals="sessions")).requests
    assert requests["hbm_tokens"].to_list() == [0, 1123 // 16 * 16, 512]


def test_a_conversation_id_gives_reuse_only_when_asked(read):
    table = "arrival_s,session,input_tokens,output_tokens\n0,a,100,10\n9,a,200,10\n19,a,50,10\n29,a,70,10"
    assert read(table).ideal_hit_rate is None
    assert read(table, prompts="growing").ideal_hit_rate == (100 + 50) / 420
    assert read(table, prompts="new").input_tokens.tolist() == [100, 310, 370, 450]


def test_turns_may_be_nested_in_their_session(read):
    turns = [{"input_length": 90, "output_length": 10}, {"input_length": 5, "output_length": 10, "delay": 1500}]
    trace = read([{"session_id": at, "timestamp": at, "turns": turns} for at in (0, 9000)])
    assert (trace.input_tokens.tolist(), linked(trace)[1]) == ([90, 105, 90, 105], [0, 1.5, 0, 1.5])
    assert trace.arrival_s[2] == 9


def test_dynamo_waits_for_all_that_it_names_and_then_for_its_delay_and_tool(read):
    rows = [
        waiting("join", "a", 1, wait_for=["x", "y"], delay=500, tool_wait_ms=2000),
        waiting("x", "a", 2, timestamp=0),
        waiting("y", "b", 3, timestamp=4000, wait_for=[]),
    ]
    trace = read(rows)
    # y is assumed to take 3,000 / 10,000 + 40 / 40 seconds.
    assert (trace.arrival_s.tolist(), trace.input_tokens.tolist()) == ([0, 4, pytest.approx(7.8)], [2000, 3000, 1000])
    assert linked(trace) == ([(0, 2), (1, 2)], [0, 0, 2.5])


def test_waits_pass_through_a_skipped_request(read):
    rows = [waiting("x", "a", 1, timestamp=0), waiting("y", "a", 1, wait_for=["x"], delay=1000, output_length=0)]
    assert linked(read([*rows, waiting("z", "a", 1, wait_for=["y"], delay=2000)])) == ([(0, 1)], [0, 3])


def chats(*parents):
    lengths = {"input_length": 10_000, "output_length": 40}
    return [{"chat_id": at, "parent_chat_id": up, "timestamp": 10 * at, **lengths} for at, up in enumerate(parents)]


def test_bailians_turns_wait_for_their_parents_and_may_branch(read):
    assert linked(read(chats(-1, 0, 0, 77))) == ([(0, 1), (0, 2)], [0, 8, 18, 0])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([waiting("x", "a", 1, wait_for=["y"]), waiting("y", "a", 1, wait_for=["x"])], "line 1: .* waits for itself"),
        ([waiting("x", "a", 1, timestamp=0), waiting("y", "a", 1, wait_for=["y"])], "line 2: .* waits for itself"),
        (chats(-1, 3, 1, 2), "line 2: .* waits for itself"),
        ([waiting("x", "a", 1, timestamp=0), waiting("y", "a", 1, wait_for=["z"])], "line 2: .* not in the file"),
        (aiperf_turns([9, 9], context_mode="other"), "line 1: context_mode must be one of"),
        ([weka_session(weka_turn(0, 1)), weka_session(weka_turn("soon", 1))], "line 2: every request .* as t"),
        ([{"schema": "dynamo.agentic_mooncake"}, waiting("x", "a", 1)], "version 2 of Dynamo's"),
    ],
)
def test_sessions_that_cannot_be_played_are_refused(read, rows, message):
    with pytest.raises(cascade.CascadeError, match=message):
        read(rows)


def test_tracelab_times_a_round_from_its_last_input_to_its_last_output(read):
    first = tracelab_round(1000, 0, ("user_message", 0), ("reasoning", 2), ("tool_call", 3), ("usage_report", 4))
    second = tracelab_round(1500, 1000, ("tool_result", 5), ("tool_result", 9), ("text", 11))
    for trace in (read([first, second]), cascade.load_trace(pl.DataFrame([first, second]))):
        assert (trace.arrival_s.tolist(), trace.latency_s.tolist(), linked(trace)[1]) == ([0, 9], [3, 2], [0, 6])
    assert trace.logged_hit_rate == trace.ideal_hit_rate == 0.4


def test_in_tracelabs_export_a_tools_wait_follows_its_round(read):
    header = "id,input_len,output_len,arrival_time,round_idx,tool_wait_after_ms,prefix_len"
    trace = read("\n".join([header, "7,30,4,250.0,2,0,120", "7,100,4,250.0,0,3000,0", "7,20,4,250.0,1,8000,100"]))
    assert (trace.input_tokens.tolist(), linked(trace)[1]) == ([100, 120, 150], [0, 3, 8])


def test_llmservingsim_mixes_requests_and_sessions_and_shares_by_token_ids(read):
    calls = [
        {
            "input_toks": 3,
            "output_toks": 2,
            "tool_duration_ns": 4 * 10**9,
            "input_tok_ids": [1, 2, 3],
            "output_tok_ids": [4, 5],
        },
        {"input_toks": 6, "output_toks": 2, "tool_duration_ns": 0, "input_tok_ids": [1, 2, 3, 4, 5, 6]},
    ]
    alone = {"input_toks": 4, "output_toks": 1, "arrival_time_ns": 10**9, "input_tok_ids": [1, 2, 9, 9]}
    trace = read([alone, {"session_id": "s", "arrival_time_ns": 2 * 10**9, "sub_requests": calls}])
    assert (linked(trace), trace.ideal_hit_rate) == (([(1, 2)], [0, 0, 4]), (2 + 3) / 13)
    assert trace.prefixes.tokens_through(trace.prefixes.answer_run).tolist() == [0, 4, 0]


MAIN = [
    {"type": "summary", "summary": "A title", "leafUuid": "u0"},
    claude_line("u0", None, 0),
    claude_line("u1", "u0", 2, anthropic_usage(5, 995, 0, 1), "first"),
    claude_line("u2", "u1", 4, anthropic_usage(5, 995, 0, 60), "first"),
    claude_line("u3", "u2", 20, toolUseResult={"usage": anthropic_usage(1, 299, 0, 9)}),
    claude_line("u4", "u3", 23, anthropic_usage(2, 198, 1000, 30), "second"),
]
ASIDE = [
    claude_line("a0", None, 5, isSidechain=True),
    claude_line("a1", "a0", 19, anthropic_usage(1, 299, 0, 9), "third", isSidechain=True),
]


def check_is_the_claude_session(trace):
    assert (trace.input_tokens.tolist(), trace.output_tokens.tolist()) == ([1000, 300, 1200], [60, 9, 30])
    assert (trace.arrival_s.tolist(), trace.agent.tolist(), trace.skipped) == ([0, 5, 20], [0, 1, 0], 0)
    assert linked(trace) == ([(0, 1), (0, 2), (1, 2)], [0, 1, 1])


def test_claude_code_counts_a_message_once_with_its_last_usage(read):
    check_is_the_claude_session(read([*MAIN[:4], *ASIDE, *MAIN[4:]]))


def test_a_claude_code_project_has_subagents_and_resumed_sessions_in_other_files(saved, tmp_path):
    for folder in ("subagents", "tool-results"):
        (tmp_path / "s" / folder).mkdir(parents=True)
    saved(MAIN, "s.jsonl")
    saved(MAIN[:4], "t.jsonl")
    saved([line | {"agentId": "x"} for line in ASIDE], "s/subagents/agent-x.jsonl")
    saved('{"agentType": "Explore"}', "s/subagents/agent-x.meta.json")
    saved("{not JSON", "s/tool-results/result.json")
    check_is_the_claude_session(cascade.load_trace(tmp_path))


def test_think_times_survive_a_new_rate_a_window_and_a_sample(read):
    trace = read([with_subagent(0)])
    assert linked(trace.at_rate(40)) == linked(trace)
    assert linked(trace.window(10)) == ([(0, 1), (1, 2)], [0, 3, 4])
    assert linked(trace.sample(0.75)) == ([(0, 1), (1, 2)], [0, 8, 3])
    assert with_lengths_scaled(read(MAIN), 0.1).logged_hit_rate == 100 / 220


def test_our_own_format_keeps_a_logs_facts(read, tmp_path):
    rows = [waiting("x", "a", 1, timestamp=0, cached_tokens=0, rank=3), waiting("y", "a", 2, wait_for=["x"], delay=9)]
    for trace in (read(rows, columns={"extra_1": "rank"}), read([with_subagent(0)] * 2), read(chats(-1))):
        trace.save(path := tmp_path / "saved.parquet")
        again = cascade.load_trace(path)
        for name in vars(trace).keys() - {"name", "file_sha256", "recipe", "prefixes"}:
            np.testing.assert_equal(getattr(again, name), getattr(trace, name))


def test_format_version_2_still_opens():
    trace = cascade.load_trace(Path(__file__).parents[1] / "formats" / "v2" / "trace.parquet")
    check_is_the_claude_session(trace)
    assert (trace.logged_hit_rate, trace.extra.shape) == (0.4, (3, 4))


def test_the_weka_sample(reference_data):
    trace = cascade.load_trace(reference_data / "traces" / "weka_sessions.tar.xz")
    assert (len(trace), trace.skipped, trace.summary["sessions"]) == (6361, 7, 87)
    assert trace.ideal_hit_rate == pytest.approx(0.961, abs=5e-4)
    assert np.percentile(link_turns(trace).think_s, [50, 90]).tolist() == pytest.approx([8, 124], rel=0.05)
