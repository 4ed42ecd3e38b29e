"""A list, a pattern, a folder or an archive makes one trace."""

import gzip
import io
import json
import shutil
import tarfile

import pytest
from log_samples import chat, moment, weka_session, weka_turn
from typer.testing import CliRunner

import cascade
from cascade import cache
from cascade.cli.app import app
from cascade.cli.flags import scenario_from
from cascade.runs.keys import Keys
from cascade.traces import limits


@pytest.fixture
def days(saved, tmp_path):
    """One conversation, whose second turn is in a compressed file that comes first by name."""
    (folder := tmp_path / "logs").mkdir()
    saved([chat(0, 1000, 5, session_id="s")], "logs/monday.jsonl")
    saved(gzip.compress(json.dumps(chat(90, 1500, 5, 1000, session_id="s")).encode()), "logs/friday.jsonl.gz")
    saved("What these are", "logs/README.md")
    saved(b"\0\1", "logs/.DS_Store")
    return folder


def totals(trace):
    return trace.arrival_s.tolist(), trace.summary["sessions"], trace.ideal_hit_rate


def test_sessions_and_prefixes_run_on_across_files(days, tmp_path):
    archives = [shutil.make_archive(tmp_path / "packed", kind, days) for kind in ("tar", "xztar", "zip")]
    for source in (days, f"{days}/*day*", [*days.glob("*day*"), days / "monday.jsonl"], *archives):
        trace = cascade.load_trace(source)
        assert totals(trace) == ([0, 90], 1, 0.4)
        scenario = cascade.Scenario.from_yaml(cascade.Scenario(trace=source).to_yaml())
        assert Keys().trace_checksum(scenario) == trace.checksum


def test_a_file_that_changes_or_joins_a_folder_is_noticed(days, saved, empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "LARGE_FILE_BYTES", 0)
    before = cascade.load_trace(days)
    saved([chat(7, 10, 5)], "logs/tuesday.jsonl")
    joined = cascade.load_trace(days)
    saved([chat(8, 10, 5)], "logs/tuesday.jsonl")
    changed = cascade.load_trace(days)
    assert [trace.arrival_s[1] for trace in (before, joined, changed, cascade.load_trace(days))] == [90, 7, 8, 8]
    assert len({before.checksum, joined.checksum, changed.checksum}) == 3


def test_a_fault_names_its_file_and_a_stray_table_is_warned_of(days, saved):
    saved("price,model\n1,m", "logs/prices.csv")
    with pytest.warns(cascade.CascadeWarning, match="found no requests in 'prices.csv'"):
        cascade.load_trace(days)
    with pytest.raises(cascade.CascadeError, match=r"prices\.csv in .* no known trace format"):
        cascade.load_trace([days / "monday.jsonl", days / "prices.csv"])
    saved([chat(1, 5, 5), chat(2, -5, 5)], "logs/tuesday.jsonl")
    with pytest.raises(cascade.CascadeError, match=r"logs, line 2 of tuesday\.jsonl: usage.prompt_tokens must be"):
        cascade.load_trace(days)


def test_files_of_other_kinds_join_by_their_dates(days, saved):
    saved(f"timestamp,input_tokens,output_tokens\n{moment(-10)},7,1", "logs/gateway.csv")
    trace = cascade.load_trace(days)
    assert (trace.arrival_s.tolist(), trace.input_tokens.tolist()) == ([0, 10, 100], [7, 1000, 1500])


@pytest.mark.parametrize(("later_ms", "hit_rate"), [(5000, 0.5), (0, 0)], ids=["parts of one", "each from 0"])
def test_files_share_block_ids_only_if_they_follow_each_other(saved, later_ms, hit_rate):
    row = {"input_length": 128, "output_length": 1, "hash_ids": [1, 2]}
    paths = [saved([row | {"timestamp": at}], name) for at, name in ((0, "a.jsonl"), (later_ms, "b.jsonl"))]
    assert cascade.load_trace(paths).ideal_hit_rate == hit_rate


def test_an_archives_sessions_are_in_the_order_of_their_names(saved):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, blocks in (("b.json", 2), ("a.json", 1)):
            archive.add(saved([weka_session(weka_turn(0, blocks))], name), f"../{name}")
    assert cascade.load_trace(saved(packed.getvalue())).input_tokens.tolist() == [69, 133]
    with pytest.raises(cascade.CascadeError, match="damaged or cut short"):
        cascade.load_trace(saved(packed.getvalue()[:-60]))


@pytest.mark.parametrize(
    ("limit", "message"),
    [("MAX_FILES", "more than 1 files"), ("MAX_PIPED_BYTES", "Unpack it"), ("MAX_UNPACKED_BYTES", "GB of text")],
)
def test_an_archive_has_limits(days, tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(cascade.CascadeError, match=message):
        cascade.load_trace(shutil.make_archive(tmp_path / "packed", "gztar", days))


def test_nothing_to_read_is_refused(tmp_path):
    for source, message in (
        (tmp_path, "holds no file"),
        (f"{tmp_path}/*.csv", "matches no file"),
        ([], "at least one"),
    ):
        with pytest.raises(cascade.CascadeError, match=message):
            cascade.load_trace(source)


def test_on_the_command_line_parts_of_one_log_join_and_other_files_are_classes(days, saved):
    parts = sorted(map(str, days.glob("*day*")))
    shown = json.loads(CliRunner().invoke(app, ["trace", "inspect", "--json", *parts]).stdout)
    assert (shown["duration_s"], shown["sessions"], shown["logged_hit_rate"]) == (90, 1, 0.4)

    at_once = [str(saved([chat(at, 9, 1), chat(60, 9, 1)], f"{name}.jsonl")) for at, name in enumerate("ab")]
    assert scenario_from(None, {"trace": at_once}).trace == dict(zip("ab", at_once, strict=True))
    assert scenario_from(None, {"trace": [f"x={parts[0]}", f"y={days}"]}).trace == {"x": parts[0], "y": str(days)}
    assert scenario_from(None, {"trace": [json.dumps(at_once)]}).trace == tuple(at_once)
