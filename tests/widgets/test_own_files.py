"""What a user brings to the widgets, and takes from them. Nothing of the example's may stay on."""

import json
import shlex
from datetime import UTC, datetime
from pathlib import Path

import ipywidgets
import pytest
from typer.testing import CliRunner

import cascade
from cascade.cli.app import app
from cascade.widgets import BudgetExplorer, Inspector, Planner, WhatIf
from cascade.widgets.parts import with_box

DEMO = cascade.Scenario(trace="mixed", load=1.1, duration_s=20, warmup_s=5, sample=0.5, instances=2)
LOG = "\n".join(["arrival_s,input_tokens,output_tokens", *(f"{index / 2},1000,10" for index in range(201))])


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("log.csv").write_text(LOG)


def shown(what_if, **values):
    for name, value in values.items():
        what_if.controls[name].value = value
    return next(iter(what_if.comparison.values()))


def text_of(widget):
    own = widget.value if isinstance(widget, ipywidgets.HTML) else ""
    return own + "".join(map(text_of, getattr(widget, "children", ())))


def test_a_file_is_played_whole_at_its_own_rate_and_the_example_comes_back_as_it_was():
    what_if = WhatIf(DEMO, ["fcfs"])
    before = shown(what_if).summary
    summary = shown(what_if, file="log.csv").summary
    assert (summary["requests"], summary["window_s"]) == (201, 100)
    assert (what_if.controls["trace"].disabled, what_if.controls["duration_s"].placeholder) == (True, "all, 100")
    assert shown(what_if, load=2).summary["window_s"] == 50
    assert shown(what_if, file="").summary | {"engine_cpu_s": 0} == before | {"engine_cpu_s": 0}


def test_targets_on_a_file_outlast_a_change_of_hardware_and_a_typed_one_a_change_of_path():
    what_if = WhatIf(DEMO, ["fcfs"])
    targets = shown(what_if, file="log.csv").provenance["slo"]
    assert shown(what_if, hardware="h200").provenance["slo"] == targets
    assert "Those not given are for qwen2.5-72b-mha on gb200" in text_of(what_if)
    assert what_if.controls["default ttft_s"].placeholder == f"{targets['default']['ttft_s']:.3g}, derived"
    Path("other.csv").write_text(LOG)
    assert shown(what_if, **{"default ttft_s": "7"}, file="other.csv").provenance["slo"]["default"]["ttft_s"] == 7


def test_the_papers_targets_are_called_so_on_another_model():
    what_if = WhatIf(DEMO, ["fcfs"])
    shown(what_if, model="Qwen/Qwen3-32B")
    assert what_if.controls["chatbot ttft_s"].placeholder == "1.83, the paper's"
    assert "derived" not in text_of(what_if)


def test_a_log_that_needs_its_columns_named_can_be_played_and_the_next_is_read_alike():
    for name in ("a.csv", "b.csv"):
        Path(name).write_text("at,n,m\n0,9,2\n500,9,2")
    what_if = WhatIf(DEMO, ["fcfs"])
    shown(what_if, file="a.csv", trace_columns="arrival=at, input=n, output=m", trace_time_unit="ms", load=2)
    summary = shown(what_if, file="b.csv").summary
    assert (summary["trace"], summary["arrival_window_s"]) == ("b.csv", 0.5)


def test_an_upload_is_kept_as_a_file_and_overwrites_no_other():
    what_if = WhatIf(DEMO, ["fcfs"])

    def upload(text):
        about = {"type": "", "size": len(text), "last_modified": datetime.now(UTC)}
        return shown(what_if, upload=({"name": "../log.csv", "content": memoryview(text.encode()), **about},))

    assert upload(LOG).scenario.trace == "uploads/log.csv"
    assert upload(LOG.rpartition("\n")[0]).summary["requests"] == 200
    assert Path("uploads/log.csv").read_text() == Path("log.csv").read_text() == LOG


@pytest.mark.filterwarnings("ignore:The simulation ignores")
def test_a_pasted_command_gives_the_run_that_the_command_line_does_and_sets_the_controls():
    command = "vllm serve Qwen/Qwen3-235B-A22B -tp 4 --enable-expert-parallel --max-num-seqs 64 --enforce-eager --odd"
    what_if = WhatIf(DEMO.replace(chunk_size=256, dram_gb=9), ["fcfs"])
    result = shown(what_if, file="log.csv", vllm=command)
    expected = cascade.from_vllm(command, trace="log.csv", fallback_slo=result.provenance["slo"])
    assert result.scenario == expected
    assert (what_if.controls["expert_parallel"].value, what_if.controls["max_batch_size"].value) == (4, "64")
    assert "ignores these parts of the vLLM command: --odd" in text_of(what_if)
    assert shown(what_if, instances=3, chunk_size="2,048").scenario == expected.replace(instances=3, chunk_size=2048)
    assert shown(what_if, vllm=command.replace("64", "32")).scenario.instances == 3
    shown(what_if, vllm="ls")
    assert "That is not a vLLM command" in what_if.message.value
    assert "those of the last settings that worked" in what_if.message.value
    assert shown(what_if, vllm="").scenario.chunk_size == 256


def test_sessions_and_timeouts():
    what_if = WhatIf(cascade.Scenario(trace="log.csv", load=1.1, instances=1), ["fcfs"])
    result = shown(what_if, arrivals="sessions", concurrency="40", run_s="5", timeout_s="0.5", retries=1)
    assert (result.scenario.load, result.scenario.concurrency, result.summary["arrival_window_s"]) == (None, 40, 5)
    assert result.summary["retries"] > 0
    plain = shown(what_if, arrivals="open", timeout_s="", load=2).scenario
    assert (plain.concurrency, plain.run_s, plain.retries, plain.load) == (None, None, 0, 2)


def test_the_charts_and_the_heading_say_when_the_cluster_fell_behind(table_trace):
    rows = [(index / 2, 500, 2) for index in range(240)] + [(120 + index / 100, 4000, 2) for index in range(60)]
    slo = {"default": {"ttft_s": 1}}
    what_if = WhatIf(cascade.Scenario(trace=table_trace(*rows), instances=1, nvme_gb=0, slo=slo), ["fcfs"])
    result, data = shown(what_if), what_if.canvas.datasets
    assert [row["missed"] > 0 for row in data["arrivals"]] == [False] * 5 + [True]
    assert max(data["usage"], key=lambda row: row["waiting"])["minutes"] == pytest.approx(2, abs=0.1)
    stored_tokens = sum(tokens // 16 * 16 for _, tokens, _ in rows)
    assert data["usage"][-1]["dram"] == pytest.approx(min(1, stored_tokens / result.provenance["dram_kv_tokens"]), 0.02)
    assert "violations first pass 10% after 1.7 min. Their commonest cause then is queue." in text_of(what_if)
    assert ("KV in DRAM" in text_of(what_if), "KV on NVMe" in text_of(what_if)) == (True, False)


def test_a_lone_miss_at_the_very_end_has_its_cause(table_trace):
    rows = [(index / 4, 100, 2) for index in range(349)] + [(120.2, 30_000, 2)]  # sevenths of 120.2 add up to less
    scenario = cascade.Scenario(trace=table_trace(*rows), instances=1, slo={"default": {"ttft_s": 0.2}})
    what_if = WhatIf(scenario, ["fcfs"])
    shown(what_if)
    assert "after 1.7 min. Their commonest cause then is infeasible." in text_of(what_if)


def test_both_exports_play_every_ticked_policy_from_another_folder(monkeypatch):
    what_if = WhatIf(cascade.Scenario(trace="log.csv", instances=1), ["sjf", "fcfs"])
    expected = [(name, result.summary["ttft_mean_s"]) for name, result in what_if.comparison.items()]
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    Path("run.yaml").write_text(what_if.yaml)
    for arguments in (shlex.split(what_if.command)[1:], ["run", "run.yaml"]):
        printed = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout
        assert [(each["policy"], each["ttft_mean_s"]) for each in json.loads(printed)] == expected


def test_a_pinned_policy_that_is_no_longer_ticked_sits_under_no_other():
    what_if = WhatIf(DEMO, ["fcfs", "cascade"])
    shown(what_if)
    shown(what_if, pin=True, **{"policy fcfs": False})
    assert 'padding-left:2em">cascade, pinned' in text_of(what_if)
    assert 'font-weight:600">fcfs, pinned' in text_of(what_if)


def test_the_planner_drops_the_examples_load_for_another_trace():
    planner = Planner(DEMO.replace(model="Qwen/Qwen3-32B", tensor_parallel=2, prefill_instances=0), {"h200": 1})
    for name, value in {"trace": "log.csv", "ttft_s": "2", "tpot_s": "0.1"}.items():
        planner.controls[name].value = value
    planner.start()
    assert [planner.plan.rows[0]["summary"][key] for key in ("requests", "window_s")] == [201, 100]


@pytest.mark.parametrize(
    ("typed", "value"), [("16,384", 16_384), ("16,38", 300), ("many", 300), ("inf", 300), ("1e9", 20_000)]
)
def test_a_sliders_box_takes_thousands_and_shows_the_value_in_effect(typed, value):
    slider, box = with_box(ipywidgets.IntSlider(300, min=256, max=20_000)).children
    box.value = typed
    assert (slider.value, box.value) == (value, f"{value:,}")


def test_the_explorer_says_when_more_is_cached_than_the_prompt_has():
    explorer = BudgetExplorer()
    assert "more than the prompt" not in text_of(explorer)
    explorer.controls["prompt_tokens"].value = 16_384
    assert "add up to 30,720, more than the prompt" in text_of(explorer)


def test_the_inspectors_labels_follow_its_request_and_a_cut_timeline_says_so(play):
    inspector = Inspector(play((0, 9, 2), (1, 4000, 20_000), (2, 4000, 2), slo={"default": {"ttft_s": 0.05}}))
    assert inspector.explanation.index == inspector.controls["violation"].value == 1
    inspector.export.click()
    assert inspector.explanation
    assert "only the first 60 s of the request" in text_of(inspector)
    events = json.loads(Path("cascade-request-1.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if "cut_off_by_the_window" in event["args"]] == ["decode"]
    for request, listed in ((2, 2), (0, None)):
        inspector.controls["request"].value = request
        assert (inspector.explanation.index, inspector.controls["violation"].value) == (request, listed)
    assert "Saved" not in text_of(inspector)
