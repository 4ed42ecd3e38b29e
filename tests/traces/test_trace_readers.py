import io
import json
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_cases import write_rows

import cascade


def mooncake(timestamp, tokens, ids, output=4):
    return {"timestamp": timestamp, "input_length": tokens, "output_length": output, "hash_ids": ids}


def bailian(chat_id, tokens, ids):
    return {**mooncake(chat_id, tokens, ids), "chat_id": chat_id, "parent_chat_id": -1}


def workbook():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("[Content_Types].xml"), "<Types/>")
    return file.getvalue()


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
PLAIN = "arrival_s,input_tokens,output_tokens"


def test_a_request_that_can_never_fit_is_rejected_when_that_shows(play):
    rows = [(0, 100, 5), (0.1, 9000, 5), (0.2, 4000, 6000), (0.3, 100, 5)]
    requests = play(*rows, hbm_kv_tokens=8192).requests
    assert (requests["cause"] == "rejected").fill_null(False).to_list() == [False, True, True, False]
    assert requests["generated_tokens"].to_list() == [5, 0, 8193 - 4000, 5]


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
        ("copied from the log\n" + json.dumps(GOOD), "line 1: not JSON"),
        ('[\n{"input_length": 1},\n7]', "request 2: expected a JSON object"),
        ('{"request_throughput": 3}', "--save-detailed"),
        ('{"input_lens": [1], "output_lens": [1]}\n' * 2, "line 2: .*Keep one run in each file"),
        ('{"input_lens": [1, 2], "output_lens": [1]}', "one of output_lens for each"),
        (AZURE.replace("1200", '"1,000"'), "line 2: ContextTokens is '1,000', which is ambiguous"),
        (AZURE.replace("1200", "374.123"), "line 2: ContextTokens must be a whole number"),
        (AZURE.replace(",80,", ",,"), "line 3: ContextTokens is empty"),
        (f'{PLAIN},class\n0,1,1,"a\nb"\n\n1,1,x,c', "line 5: output_tokens must be a finite number, not 'x'"),
        (f'{PLAIN},class\n0,1,1,"never closed\n1,1,1,b', "line 2: not a well-formed table"),
        (f"{PLAIN},class\n0,1,1,a\n1,1,1,\xc9quipe".encode("latin-1"), "line 3: not UTF-8"),
        (f"{PLAIN},Input Tokens\n0,1,1,1\n1,1,1,2", "line 3: input_tokens and Input Tokens differ"),
        (f"{PLAIN},prefix_id,prefix_tokens\n0,10,1,a,11", "line 2: the prefix is longer"),
        (f"{PLAIN},ttft_slo_s\n0,10,1,0", "line 2: ttft_slo_s must be above 0"),
        (f"{PLAIN},hash_ids,block_size\n0,16,1,7,16\n1,32,1,7,32", "line 3: the block size changes"),
        (AZURE.replace("1200", "1,200"), "line 2: 4 values under 3 column names"),
        (AZURE.replace("2024-05-12 00:00:00+00:00", "05/12/2024"), "line 2: TIMESTAMP must be like"),
        ("a,b\n1,2\n", "no known trace format"),
        ("arrival_s,input_tokens,output_tokens\n", "holds no request"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        pytest.param(b"\xff\xfea\0\n\0b", "line 2: not UTF-8", id="UTF-16 cut short"),
        pytest.param(AZURE.encode("utf-16-le"), "line 1: not UTF-8", id="UTF-16 without its mark"),
        (f"{PLAIN},class\r0,1,1,a\r1,1,1,\xc9quipe".encode("mac-roman"), "line 3: not UTF-8"),
        (b"PAR1 and no more", "damaged"),
        pytest.param(workbook(), "save the sheet as CSV", id="workbook"),
        (" \n", "is empty"),
    ],
)
def test_a_faulty_file_is_refused_by_name_line_and_cause(read, content, message):
    with pytest.raises(cascade.CascadeError, match=f"faulty[, ].*{message}"):
        read(content, "faulty")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mooncake_conversation.jsonl", (12_031, 144_793_823, 4_122_048, 3536.999, 0.373)),
        ("azure2023_conv.csv", (19_366, 22_361_870, 4_088_665, 3501.722, None)),
        ("bailian_traceA_24rows.jsonl", (24, 23_942, 3623, 2208.743, 0.646)),
    ],
)
@pytest.mark.filterwarnings("ignore:gb200 was measured up to")
def test_public_traces(reference_data, name, expected):
    trace = cascade.load_trace(reference_data / "traces" / name)
    keys = ("requests", "input_tokens", "output_tokens", "duration_s", "ideal_hit_rate")
    assert tuple(trace.summary[key] for key in keys) == pytest.approx(expected, abs=5e-4)
    assert cascade.simulate(cascade.Scenario(trace=trace, model="llama3-70b")).summary["completed"] == expected[0]


@pytest.mark.filterwarnings("ignore::cascade.errors.CascadeWarning")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("azure2024_conv_10rows.csv", {"format": "azure", "requests": 10, "duration_s": 604_799.994297}),
        ("burstgpt_30rows.csv", {"format": "burstgpt", "requests": 29, "skipped": 1}),
        ("vidur_splitwise_200rows.csv", {"format": "vidur", "requests": 200}),
        ("awkward/block_size_64.jsonl", {"block_size": 64, "ideal_hit_rate": 128 / 448}),
        ("awkward/ids_above_32_bits.jsonl", {"requests": 3, "ideal_hit_rate": 0}),
        ("awkward/same_block_other_prefix.jsonl", {"ideal_hit_rate": 32 / 144}),
        ("awkward/extra_keys_unsorted.jsonl", {"duration_s": 2, "ideal_hit_rate": 512 / 2048}),
        ("awkward/zero_and_one_output.jsonl", {"requests": 2, "skipped": 1}),
        ("awkward/millisecond_gaps.csv", {"requests": 3, "duration_s": 0.009}),
        ("awkward/larger_than_memory.csv", {"requests": 4}),
        ("awkward/spreadsheet_export.csv", {"requests": 2, "duration_s": 0.75, "input_tokens": 2000}),
    ],
)
def test_reference_files(reference_data, name, expected):
    assert expected.items() <= cascade.load_trace(reference_data / "traces" / name).summary.items()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hash_count_fits_no_block_size.jsonl", "line 3"),
        ("missing_arrival.jsonl", "line 2: the key 'timestamp'"),
        ("lfs_pointer.csv", "Git LFS pointer.*git lfs pull"),
    ],
)
def test_faulty_reference_files(reference_data, name, message):
    with pytest.raises(cascade.CascadeError, match=message):
        cascade.load_trace(reference_data / "traces" / "awkward" / name)
