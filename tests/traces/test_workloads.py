"""Combining, cutting, scaling, sampling and saving traces."""

import json
import random
import shlex
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from random_cases import random_rows
from typer.testing import CliRunner

import cascade
from cascade import cache, catalog
from cascade.backends.experiment import prepare
from cascade.cli.app import app
from cascade.traces import reading
from cascade.traces.describing import hit_rate_by_cache_size
from cascade.widgets.what_if_exports import as_command

CLASSES = list(catalog.shipped("paper")["classes"])


def conversations(count, *, seconds=72, named=True):
    """Four turns each, of 2 to 5 blocks, after a system prompt of one."""
    rows = []
    for number in range(count):
        for turn in range(4):
            ids = [0, *range(10 * number + 1, 10 * number + turn + 2)]
            row = {"arrival_s": (4 * number + turn) * seconds / (4 * count - 1), "input_tokens": 16 * len(ids)}
            rows.append(row | {"output_tokens": 1 + number, "hash_ids": ids} | ({"session": number} if named else {}))
    return rows


def command(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def class_counts(trace):
    return Counter(trace.class_names[index] for index in trace.class_index)


def test_files_become_classes_with_their_own_hashes_and_targets(saved):
    path = saved(conversations(5), "a.jsonl")
    scenario = cascade.Scenario(
        trace={"chat": path, "batch": path}, slo={"chat": {"ttft_s": 1}, "batch": {"ttft_s": 60}}
    )
    experiment = prepare(scenario)
    assert class_counts(experiment.trace) == {"chat": 20, "batch": 20}
    assert experiment.trace.ideal_hit_rate == cascade.load_trace(path).ideal_hit_rate == (5 * 9 + 4) / (5 * 14)
    assert experiment.ttft_target_s[:2].tolist() == [1, 60]
    assert len(set(experiment.trace.conversation)) == 10
    assert cascade.Scenario.from_yaml(scenario.to_yaml()) == scenario


def test_files_of_any_formats_combine_and_a_stand_in_among_them_shows(read):
    plain = pl.DataFrame({"arrival_s": [5, 6], "input_tokens": 9, "output_tokens": 1, "tenant": "t", "ttft_slo_s": 3})
    trace = cascade.load_trace(
        {"a": read(conversations(1)), "b": plain, "c": cascade.load_trace("reasoning").window(0, 9)}
    )
    assert (trace.stand_in, trace.block_size, trace.tenant_names) == (True, 16, ("default", "t"))
    assert trace.arrival_s[trace.ttft_slo_s == 3].tolist() == [0, 1]
    with pytest.raises(cascade.CascadeError, match="DataFrame has no arrivals"):
        cascade.load_trace({"a": plain, "b": plain.drop("arrival_s")})


def test_the_papers_mixtures_are_built_from_any_four_files(saved):
    files = {
        name: saved(conversations(count), f"{name}.jsonl") for name, count in zip(CLASSES, (99, 50, 30, 9), strict=True)
    }
    whole = cascade.load_trace("mixed", paper_traces=files)
    assert (list(class_counts(whole).values()), whole.stand_in) == ([396, 200, 120, 36], False)
    assert class_counts(cascade.load_trace("coder", paper_traces=files)) == {"coder": 120}

    # 72 s is a hundredth of the paper's window, in which Table II has 23,756 requests.
    heavy, again, other = (cascade.load_trace("reasoning-heavy", paper_traces=files, seed=seed) for seed in (0, 0, 1))
    assert class_counts(heavy) == {"chatbot": 40, "tool-agent": 40, "coder": 40, "reasoning": 119}
    assert heavy.duration_s <= 72
    assert heavy.ideal_hit_rate == pytest.approx(whole.ideal_hit_rate, abs=0.02)  # copies share nothing
    assert "drew 119 requests from 36, repeating some, for reasoning" in heavy.notes
    assert heavy.arrival_s.tolist() == again.arrival_s.tolist() != other.arrival_s.tolist()
    with pytest.raises(cascade.CascadeError, match="needs a file for each of chatbot"):
        cascade.Scenario(paper_traces={"chatbot": files["chatbot"]})


def test_a_window_and_a_rate(table_trace):
    path = table_trace(*((at, 10 + at, 1) for at in range(10)))
    experiment = prepare(cascade.Scenario(trace=path, start_s=3, duration_s=4, qps=8))
    cut = cascade.load_trace(path).window(3, 4).at_rate(8)
    assert experiment.trace.input_tokens.tolist() == cut.input_tokens.tolist() == [13, 14, 15, 16]
    assert experiment.arrival_s.tolist() == cut.arrival_s.tolist() == pytest.approx([0, 1 / 6, 2 / 6, 3 / 6])
    with pytest.raises(cascade.CascadeError, match=r"No request .* It lasts 9 s"):
        prepare(cascade.Scenario(trace=path, start_s=10))


@pytest.mark.parametrize("named", [True, False], ids=["by session", "by shared prefixes"])
def test_a_sample_keeps_conversations_whole(read, named):
    whole = read(conversations(200, named=named))
    sample = whole.sample(0.1, seed=3)
    assert list(Counter(sample.output_tokens.tolist()).values()) == [4] * 20
    assert sample.ideal_hit_rate == (20 * 9 + 19) / (20 * 14)
    assert set(sample.output_tokens) != set(whole.sample(0.1, seed=4).output_tokens)


def test_a_sample_follows_bailians_parents(read):
    parents = [-1, 0, -1, 1, 2, 2, 6]  # the last is its own parent
    rows = [
        {"chat_id": chat, "parent_chat_id": parent, "timestamp": chat, "input_length": 1 + chat, "output_length": 1}
        for chat, parent in enumerate(parents)
    ]
    assert read(rows).conversation.tolist() == [0, 0, 2, 0, 2, 2, 6]


def test_a_sample_of_a_public_trace_keeps_its_reuse(reference_data):
    whole = cascade.load_trace(reference_data / "traces" / "mooncake_conversation.jsonl")
    rates = [whole.sample(0.2, seed=seed).ideal_hit_rate for seed in range(20)]
    assert np.mean(rates) == pytest.approx(whole.ideal_hit_rate, abs=0.02)


def test_the_hit_rate_at_each_cache_size_is_that_of_an_lru_list_of_blocks(read):
    rows = [row | {"input_length": 16 * len(row["hash_ids"])} for row in random_rows(random.Random(1), 300)]
    curve = hit_rate_by_cache_size(trace := read(rows))
    assert len(curve) > 3
    assert curve["hit_rate"][-1] == trace.ideal_hit_rate
    for cache_tokens, hit_rate in curve.iter_rows():
        held, hits = OrderedDict(), 0
        for row in rows:
            blocks = [tuple(row["hash_ids"][: end + 1]) for end in range(len(row["hash_ids"]))]
            hits += sum(block in held for block in blocks)
            for block in reversed(blocks):
                held[block] = held.pop(block, None)
            while len(held) > cache_tokens // 16:
                held.popitem(last=False)
        assert hit_rate == 16 * hits / trace.input_tokens.sum()


def test_a_sweep_tells_apart_all_that_changes_the_requests(saved, empty_cache):
    path = saved(conversations(30), "a.jsonl")
    whole, base = cascade.load_trace(path), cascade.Scenario(trace=path, instances=1)
    traces = [whole, whole.window(0, 36), whole.sample(0.1), {"a": path, "b": path}, {"a": path, "b": whole}]
    assert cascade.sweep(base, trace=traces)["requests"].to_list() == [120, 60, 12, 240, 240]
    assert cascade.sweep(base.replace(sample=0.2), seed=[0, 1])["offered_tokens_per_s"].n_unique() == 2
    assert cascade.sweep(base, trace_time_unit=["s", "ms"])["arrival_window_s"].to_list() == [72, 0.072]
    saved(conversations(10), "a.jsonl")
    assert cascade.sweep(base, trace=[traces[3]])["requests"].to_list() == [80]


def test_a_saved_scenario_loads_the_same_trace_or_none(saved):
    path = saved("when,a,b\n0,1,2\n500,3,4", "odd.csv")
    trace = cascade.load_trace(path, time_unit="ms", columns={"arrival": "when", "input": "a", "output": "b"})
    assert prepare(cascade.Scenario.from_yaml(cascade.Scenario(trace=trace).to_yaml())).arrival_s.tolist() == [0, 0.5]
    with pytest.raises(cascade.CascadeError, match="Cannot read"):
        prepare(cascade.Scenario.from_yaml(cascade.Scenario(trace=trace.window(0.1)).to_yaml()))


def test_our_own_format_keeps_everything_and_notices_an_edit(read, tmp_path):
    rows = [
        row | {"class": "=c", "tenant": str(at % 3), "ttft_slo_s": at or None}
        for at, row in enumerate(conversations(4))
    ]
    untimed = read([{"session_id": 1, "delay": 5, "input_length": 9, "output_length": 1}] * 2)
    for trace in (untimed, cascade.load_trace("reasoning").window(0, 60), read(rows)):
        trace.save(path := tmp_path / "saved.parquet")
        again = cascade.load_trace(path)
        for name in vars(trace).keys() - {"name", "file_sha256", "recipe", "prefixes"}:
            np.testing.assert_equal(getattr(again, name), getattr(trace, name))
        np.testing.assert_equal(vars(again.prefixes), vars(trace.prefixes))

    table, metadata = pl.read_parquet(path), pl.read_parquet_metadata(path)
    del metadata["ARROW:schema"]
    table.with_columns(prompt_run=pl.col("prompt_run") + 99).write_parquet(path, metadata=metadata)
    with pytest.raises(cascade.CascadeError, match="has changed since Cascade wrote it"):
        cascade.load_trace(path)
    table.write_parquet(path, metadata=metadata | {"format_version": "99"})
    with pytest.raises(cascade.CascadeError, match="Upgrade"):
        cascade.load_trace(path)


def test_format_version_1_still_opens():
    trace = cascade.load_trace(Path(__file__).parents[1] / "formats" / "v1" / "trace.parquet")
    assert (trace.arrival_s.tolist(), trace.ideal_hit_rate) == ([0, 0.5, 2], 32 / 120)
    assert (trace.class_names, trace.tenant_names, trace.ttft_slo_s[0]) == (("batch", "chat"), ("a", "b"), 2)


def test_a_large_file_is_read_once_until_it_or_an_option_changes(saved, empty_cache, monkeypatch):
    reads, assemble = [], reading.assemble
    monkeypatch.setattr(reading, "assemble", lambda *arguments: reads.append(1) or assemble(*arguments))
    monkeypatch.setattr(cache, "LARGE_FILE_BYTES", 0)
    path = saved("arrival_s,input_tokens,output_tokens\n0,5,1\n1,0,1\n2,7,1")

    def load(**options):
        with pytest.warns(cascade.CascadeWarning, match="skipped 1 of 3 .* line 3"):
            return cascade.load_trace(path, **options).summary

    assert load() == load()
    assert len(reads) == 1
    assert (load(time_unit="ms")["duration_s"], len(reads)) == (0.002, 2)
    path.write_text(path.read_text().replace("7", "8"))
    assert (load()["input_tokens"], len(reads)) == (13, 3)
    for entry in cache.TraceCache().sizes():
        entry.write_bytes(entry.read_bytes()[:-20])
    assert (load()["input_tokens"], len(reads)) == (13, 4)
    assert "Removed 3 files of large traces" in command("cache", "clear")
    assert not cache.TraceCache().sizes()


def test_the_cache_tells_apart_equal_files_whose_names_give_other_classes(read, empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "LARGE_FILE_BYTES", 0)
    rows = [{"chat_id": 0, "timestamp": 0, "input_length": 9, "output_length": 1}]
    names = [read(rows, name).class_names for name in ("qwen_traceA.jsonl", "qwen-thinking.jsonl", "mine.jsonl")]
    assert names == [("chatbot",), ("reasoning",), ("default",)]


def test_the_commands_convert_inspect_and_run_a_workload_with_its_names_as_typed(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("sent,n,output_tokens,tenant\n0,10,1,[red]x\n500,20,2,:smile:\n9000,1,1,\x1b[2J", "=SUM(A1).csv")
    mapping = ["--trace-columns", "arrival_ms=sent,input=n"]
    converted = command("trace", "convert", "=SUM(A1).csv", *mapping, "--load", 2, "--out", "[red].parquet")
    assert converted == "Saved 3 requests in [red].parquet\n"

    saved(conversations(3), "chat.jsonl")
    traces = ["<script>=[red].parquet", "chat.jsonl"]
    shown = command("trace", "inspect", *traces, "--chart", "chart.svg")
    expected = [
        "[red].parquet + chat.jsonl: 15 requests",
        "<script>",
        "[red]x",
        ":smile:",
        r"\x1b[2J",
        "Rate over",
        "1,024 tokens",
    ]
    assert [text for text in expected if text not in shown] == []
    assert "&lt;script&gt;" in (tmp_path / "chart.svg").read_text()

    details = json.loads(command("trace", "inspect", "[red].parquet", "--json", "--detail"))
    assert (details["duration_s"], details["input_percentiles"]["p50"]) == (4.5, 10)
    assert [spell["qps"] for spell in details["rate_over_time"]] == pytest.approx([2 / 1.5, 0, 1 / 1.5])

    scenario = cascade.Scenario(
        trace={"=a": "=SUM(A1).csv"}, trace_columns={"arrival_ms": "sent", "input": "n"}, start_s=0.1
    )
    done = command(*shlex.split(as_command(scenario, ["fcfs"]))[1:], "--json")
    assert [(summary["requests"], list(summary["violation_rate_by_class"])) for summary in json.loads(done)] == [
        (2, ["=a"])
    ]
