"""Each format's meaning, with values worked out by hand."""

import json
import math

import pytest

import cascade
from cascade.backends.experiment import prepare
from cascade.traces.prefix_tree import NO_RUN

PLAIN = "arrival_s,input_tokens,output_tokens"


def known_answers(trace):
    return trace.prefixes.tokens_through(trace.prefixes.answer_run).tolist()


def test_a_delayed_turn_arrives_after_an_assumed_service_time_and_its_delay(read):
    first = {
        "session_id": "a",
        "created_time": 1000,
        "input_tokens": 1000,
        "output_tokens": 40,
        "hash_ids": [2**64 - 1, 2],
    }
    trace = read(
        [
            first,
            {"session_id": "b", "timestamp": 1500, "input_length": 500, "output_length": 4, "hash_ids": [9]},
            {
                "session_id": "a",
                "delay": 2000,
                "input_tokens": 2000,
                "output_tokens": 80,
                "hash_ids": [2**64 - 1, 3, 4, 5],
            },
            {"session_id": "a", "delay_ms": 250, "input_tokens": 100, "output_tokens": 1, "hash_ids": [6]},
        ]
    )
    # 1000 / 10,000 + 40 / 40 + 2, and then 2000 / 10,000 + 80 / 40 + 0.25.
    assert trace.arrival_s.tolist() == pytest.approx([0, 0.5, 3.1, 5.55])
    assert (trace.format, trace.block_size, trace.ideal_hit_rate) == ("aiperf", 512, 512 / 3600)
    assert known_answers(trace) == [1024, 0, 0, 0]
    assert "assuming that the turn before is served at 10,000" in " ".join(trace.notes)
    assert "took created_time to be in milliseconds" in " ".join(trace.notes)


def test_a_first_turn_cannot_be_timed_by_a_delay(read):
    rows = [{"session_id": name, "input_length": 9, "output_length": 1} for name in "ab"]
    with pytest.raises(cascade.CascadeError, match="line 2: the key 'timestamp' is missing"):
        read([rows[0] | {"timestamp": 0}, rows[1] | {"delay": 5}])


def test_sessions_without_timestamps_keep_their_delays_at_any_rate(read):
    turns = [{"input_length": 1000, "output_length": 4}, {"input_length": 2000, "output_length": 4, "delay": 7000}]
    trace = read([turn | {"session_id": session} for session in range(50) for turn in turns])
    for qps in (1, 100):
        paced = trace.at_rate(qps)
        starts_s, follow_ups_s = (paced.arrival_s[paced.input_tokens == tokens] for tokens in (1000, 2000))
        assert (follow_ups_s - starts_s).tolist() == pytest.approx([7.2] * 50)
        assert starts_s[-1] == pytest.approx(100 / qps)


def test_burstgpt_counts_its_failed_requests(read):
    header = "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type"
    rows = ["5,s,1,GPT-4,400,20,420,Conversation log", "7,,1,GPT-4,9,0,9,API log", "45,,2,ChatGPT,100,3,103,API log"]
    with pytest.warns(cascade.CascadeWarning, match="skipped 1 of 3 .* line 3"):
        trace = read("\n".join([header, *rows]))
    assert (trace.format, trace.arrival_s.tolist(), trace.input_tokens.tolist()) == ("burstgpt", [0, 40], [400, 100])
    assert [trace.class_names[index] for index in trace.class_index] == ["Conversation log", "API log"]


@pytest.mark.parametrize("first_ids", ["[1, 2, 3]", "[1, 2, 3, 9]"], ids=["whole blocks", "and the partial one"])
@pytest.mark.parametrize("recorded", [True, False])
def test_vidurs_hashes_cover_the_output_too(read, first_ids, recorded):
    rows = ["arrived_at,num_prefill_tokens,num_decode_tokens,block_hash_ids,block_size", f'0,32,17,"{first_ids}",16']
    rows.append('9,62,2,"[1, 2, 3, 4]",16')
    trace = read("\n".join(row if recorded else row.rpartition(",")[0] for row in rows))
    assert (trace.format, trace.block_size, trace.ideal_hit_rate) == ("vidur", 16, 32 / 94)
    assert bool(trace.notes) != recorded
    requests = cascade.simulate(cascade.Scenario(trace=trace, instances=1)).requests
    assert requests["hbm_tokens"].to_list() == [0, 48]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_vllm_benchmark_gives_its_requests_that_succeeded(read, indent):
    run = {"date": "x", "input_lens": [1200, 7, 80], "output_lens": [5, 3, 7], "itls": [[0.1], [], [0.2]]}
    run |= {"start_times": [5012.25, 0, 5013.5], "errors": ["", "Timed out", ""]}
    with pytest.warns(cascade.CascadeWarning, match="skipped 1 of 3 .* request 2"):
        trace = read(json.dumps(run, indent=indent))
    assert (trace.format, trace.arrival_s.tolist(), trace.output_tokens.tolist()) == ("vllm-bench", [0, 1.25], [5, 7])


@pytest.mark.parametrize(
    "content",
    [
        "num_prefill_tokens,num_decode_tokens\n" + "".join(f"{tokens},2\n" for tokens in range(1, 2001)),
        json.dumps({"input_lens": list(range(1, 2001)), "output_lens": [2] * 2000}),
    ],
    ids=["vidur", "vllm-bench"],
)
def test_a_file_without_arrivals_takes_a_rate(saved, content):
    scenario = cascade.Scenario(trace=saved(content))
    with pytest.raises(cascade.CascadeError, match=r"has no arrivals\. Give a rate as qps"):
        prepare(scenario)
    paced, again, other = (prepare(scenario.replace(qps=20, seed=seed)) for seed in (0, 0, 1))
    gaps_s = paced.arrival_s[1:] - paced.arrival_s[:-1]
    assert paced.trace.input_tokens.tolist() == list(range(1, 2001))
    assert paced.arrival_s[-1] == pytest.approx(100)
    assert (gaps_s > gaps_s.mean()).mean() == pytest.approx(math.exp(-1), abs=0.04)
    assert paced.arrival_s.tolist() == again.arrival_s.tolist() != other.arrival_s.tolist()
    assert cascade.simulate(scenario.replace(concurrency=4)).summary["completed"] == 2000


def test_named_prefixes_are_shared_as_far_as_both_go(read):
    rows = ["0,1000,1,sys,600", "1,1000,1,sys,400", "2,1000,1,sys,700", "3,1000,1,doc,700", "4,1000,1,,"]
    trace = read("\n".join([f"{PLAIN},prefix_id,prefix_tokens", *rows]))
    assert trace.ideal_hit_rate == (400 + 600) / 5000
    assert trace.prefixes.prompt_run[-1] == NO_RUN


def test_a_table_may_have_hashes_of_whole_blocks_only(read):
    trace = read(f"{PLAIN},block_hashes\n0,40,1,1 2\n1,70,1,1 2 -3 4\n2,15,1,")
    assert (trace.block_size, trace.ideal_hit_rate) == (16, 32 / 125)


def test_a_column_about_prefixes_is_not_passed_over_in_silence(read):
    with pytest.warns(cascade.CascadeWarning, match="cached_prefix is not read"):
        assert read(f"{PLAIN},cached_prefix\n0,40,1,16").block_size is None


def test_a_requests_own_targets_yield_only_to_the_scenarios(saved):
    rows = ["0,9,2,a,1000,20", "1,9,2,a,3000,", "2,9,2,a,,", "3,9,2,b,500,30"]
    scenario = cascade.Scenario(trace=saved("\n".join([f"{PLAIN},class,TTFT SLO (ms),tpot_slo_ms", *rows])))
    requests = cascade.simulate(scenario.replace(slo={"b": {"ttft_s": 7}})).requests
    assert requests["ttft_slo_s"].to_list() == [1, 3, 2, 7]
    assert requests["tpot_slo_s"].to_list() == [0.02, 0.02, 0.02, 0.03]


def test_tenants_get_a_column_and_a_fairness_index(saved):
    rows = ["0,9,2,acme,9", "1,9,2,acme,9", "2,9,2,[red],9", "3,9,2,[red],1e-6"]
    result = cascade.simulate(cascade.Scenario(trace=saved("\n".join([f"{PLAIN},tenant,ttft_slo_s", *rows]))))
    assert result.requests["tenant"].to_list() == ["acme", "acme", "[red]", "[red]"]
    assert result.summary["violation_rate_by_tenant"] == {"acme": 0, "[red]": 0.5}
    assert result.summary["jain_index_by_tenant"] == pytest.approx(1.5**2 / (2 * 1.25))
    assert "  [red] " in repr(result)


def test_any_column_can_be_mapped_or_left_out(read):
    content = "sent,n in,n out,Class,team\n0,10,1,x,a\n250,20,2,y,b"
    with pytest.raises(cascade.CascadeError, match=r"among 'sent', 'n in'.*--trace-columns input=NAME"):
        read(content)
    trace = read(content, columns={"arrival_ms": "sent", "input": "n in", "output": "N_OUT", "class": "team"})
    assert (trace.arrival_s.tolist(), trace.input_tokens.tolist(), trace.class_names) == (
        [0, 0.25],
        [10, 20],
        ("a", "b"),
    )
    assert read(f"{PLAIN},class\n0,1,1,x", columns={"class": None}).class_names == ("default",)
    with pytest.raises(cascade.CascadeError, match="Did you mean 'input'"):
        read(content, columns={"inptu": "n in"})
    with pytest.raises(cascade.CascadeError, match="has no column 'gone'"):
        read(content, columns={"input": "gone"})


@pytest.mark.parametrize(
    ("content", "option"),
    [
        ("timestamp,input_tokens,output_tokens\n0,1,1\n1500,1,1", "trace_time_unit"),
        ("timestamps,input_length,output_length\n0,1,1\n1500,1,1", "trace_time_unit"),
        (f"{PLAIN}\n1700000000000,1,1\n1700000001500,1,1", "trace_time_unit"),
        (f"{PLAIN},ttft_slo\n0,1,1,500", "trace_columns"),
        ("arrival_ms,timestamp_s,input_tokens,output_tokens\n0,0,1,1", "trace_columns"),
        ([{"timestamp": 0, "input_length": 300, "output_length": 1, "hash_ids": list(range(30))}], "trace_block_size"),
    ],
)
def test_where_the_evidence_is_unclear_the_option_is_asked_for_by_name(read, content, option):
    with pytest.raises(cascade.CascadeError, match=option):
        read(content)


def test_a_stated_unit_comes_before_the_formats(read):
    rows = [{"timestamp": at, "input_length": 1, "output_length": 1} for at in (0, 1500)]
    assert (read(rows).duration_s, read(rows, time_unit="s").duration_s) == (1.5, 1500)
