import json
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_cases import write_rows

import cascade


def mooncake(timestamp, tokens, ids, output=4):
    return {"timestamp": timestamp, "input_length": tokens, "output_length": output, "hash_ids": ids}


def bailian(chat_id, tokens, ids):
    return {**mooncake(chat_id, tokens, ids), "chat_id": chat_id, "parent_chat_id": -1}


@pytest.fixture
def read(tmp_path):
    def load(content, name="trace", **options):
        path = tmp_path / name
        if isinstance(content, list):
            write_rows(path, content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return cascade.load_trace(path, **options)

    return load


def test_mooncake_is_in_milliseconds_and_is_sorted(read):
    trace = read([mooncake(2500, 200, [1, 2, 7, 8]), mooncake(500, 130, [1, 2, 3])])
    assert (trace.format, trace.arrival_s.tolist(), trace.input_tokens.tolist()) == ("mooncake", [0, 2], [130, 200])
    assert (trace.block_size, trace.notes) == (64, ("inferred a block size of 64 tokens",))
    assert trace.ideal_hit_rate == 128 / 330


def test_a_partial_last_block_is_no_hit(read):
    assert read([mooncake(0, 700, [1, 2]), mooncake(1, 700, [1, 2])]).ideal_hit_rate == 512 / 1400


def test_a_stated_block_size_need_not_be_a_power_of_two(read):
    trace = read([mooncake(0, 300, [1, 2, 3]), mooncake(1, 200, [1, 2])], block_size=100)
    assert (trace.ideal_hit_rate, trace.notes) == (200 / 500, ())


def test_bailian_ids_match_only_under_the_same_prefix(read):
    trace = read([bailian(0, 48, [1, 2, 3]), bailian(1, 48, [7, 2, 3]), bailian(2, 48, [1, 2, 8])], "qwen_coder.jsonl")
    assert (trace.format, trace.duration_s, trace.class_names) == ("bailian", 2, ("coder",))
    assert trace.ideal_hit_rate == 32 / 144


def test_ids_keep_all_64_bits(read):
    assert read([mooncake(0, 512, [id]) for id in (1, 2**32 + 1, 2**63 + 1, -5)]).ideal_hit_rate == 0


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=25))
def test_the_folded_tree_finds_the_same_hits_as_a_set_of_prefixes(tmp_path_factory, prompts):
    seen, hits = set(), 0
    for ids in prompts:
        prefixes = {tuple(ids[: end + 1]) for end in range(len(ids))}
        hits += len(prefixes & seen)
        seen |= prefixes
    rows = [bailian(at, 16 * len(ids), ids) for at, ids in enumerate(prompts)]
    trace = cascade.load_trace(write_rows(tmp_path_factory.getbasetemp() / "folded.jsonl", rows))
    assert trace.ideal_hit_rate == hits / sum(map(len, prompts))


AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-12 00:00:00+00:00,1200,5\n2024-05-12 00:00:00.0090000,80,7\n"


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        AZURE.replace("\n", "\r\n"),
        AZURE.encode("utf-8-sig"),
        AZURE.encode("utf-16"),
        AZURE.lower().replace(",", " ; "),
        f"Week 12,,\n\n{AZURE.replace('1200', '1200.0')},,\n",
        "Arrival_s;Input Tokens;Output Tokens;Note\n0,5;1200;5;x\n0,509;80;7\n",
        "arrived_at,num_prefill_tokens,num_decode_tokens\n1.009,80,7\n1,1200,5",
    ],
)
def test_tables_as_people_save_them(read, content):
    trace = read(content)
    assert trace.arrival_s.tolist() == pytest.approx([0, 0.009])
    assert (trace.input_tokens.tolist(), trace.output_tokens.tolist()) == ([1200, 80], [5, 7])
    assert trace.ideal_hit_rate is None


def test_requests_without_output_are_skipped_and_counted(read):
    with pytest.warns(cascade.CascadeWarning, match="skipped 1 of 3 .* line 1"):
        trace = read([mooncake(at, 512, [at], output) for at, output in enumerate([0, 1, 8])])
    summary = cascade.simulate(cascade.Scenario(trace=trace)).summary
    assert (summary["requests"], summary["skipped"], summary["violation_rate"]) == (2, 1, 0)
    assert "NaN" not in json.dumps(summary)


GOOD = mooncake(0, 1024, [1, 2])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([GOOD, {"input_length": 5, "output_length": 1}], "line 2: the key 'timestamp' is missing"),
        ([mooncake(0, 20, [3, 4, 5, 6, 7, 8, 9]), GOOD, GOOD], "line 1: 7 hash_ids for 20 input tokens"),
        ([GOOD, mooncake(0, -5, [])], "line 2: input_length must be a whole number"),
        ([mooncake(float("nan"), 5, [1])], "line 1: timestamp must be a finite number"),
        ([mooncake(0, True, [1])], "line 1: input_length"),
        ([mooncake(0, 5, [1.5])], "line 1: hash_ids must be a list of 64-bit integers"),
        ([GOOD, bailian(1, 16, [1])], "line 2: only some lines have a chat_id"),
        ([{**GOOD, "timestamp": 1e300}, GOOD], "spans"),
        (json.dumps(GOOD) + '\n{"timestamp": 1, "inp', "line 2: expected one whole JSON object"),
        (AZURE.replace("1200", '"1,200"'), "line 2: ContextTokens is '1,200', which is ambiguous"),
        (AZURE.replace("1200", "1,200"), "line 2: 4 values under 3 column names"),
        (AZURE.replace("2024-05-12 00:00:00+00:00", "05/12/2024"), "line 2: TIMESTAMP must be like"),
        ("a,b\n1,2\n", "no known trace format"),
        ("arrival_s,input_tokens,output_tokens\n", "holds no request"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\x1f\x8b\x08\x00", "not UTF-8"),
        (" \n", "is empty"),
    ],
)
def test_a_faulty_file_is_refused_by_name_line_and_cause(read, content, message):
    with pytest.raises(cascade.CascadeError, match=f"faulty.*{message}"):
        read(content, "faulty")


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from([AZURE, json.dumps(GOOD) + "\n" + json.dumps(GOOD)]), st.integers(0, 150), st.binary(max_size=3))
def test_damage_gives_a_trace_or_a_clear_error(tmp_path_factory, text, at, damage):
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(text.encode()[:at] + damage + text.encode()[at + 1 :])
    with warnings.catch_warnings(action="ignore", category=cascade.CascadeWarning):
        try:
            outcome = f"{path} has {len(cascade.load_trace(path))}"
        except cascade.CascadeError as error:
            outcome = str(error)
    assert outcome.startswith(str(path))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mooncake_conversation.jsonl", (12_031, 144_793_823, 4_122_048, 3536.999, 0.373)),
        ("azure2023_conv.csv", (19_366, 22_361_870, 4_088_665, 3501.722, None)),
        ("bailian_traceA_24rows.jsonl", (24, 23_942, 3623, 2208.743, 0.646)),
    ],
)
def test_public_traces(reference_data, name, expected):
    trace = cascade.load_trace(reference_data / "traces" / name)
    keys = ("requests", "input_tokens", "output_tokens", "duration_s", "ideal_hit_rate")
    assert tuple(trace.summary[key] for key in keys) == pytest.approx(expected, abs=5e-4)
    assert cascade.simulate(cascade.Scenario(trace=trace, model="llama3-70b")).summary["completed"] == expected[0]
