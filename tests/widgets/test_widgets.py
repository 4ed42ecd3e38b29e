"""The widgets, driven by setting their values."""

import json
import shlex
import statistics
import threading

import ipywidgets
import pytest
from typer.testing import CliRunner

import cascade
from cascade.cli.app import app
from cascade.cli.notebooks import copy_missing_notebooks
from cascade.widgets import BudgetExplorer, Inspector, WhatIf
from cascade.widgets.parts import Background

SMALL = cascade.Scenario(trace="mixed", duration_s=60, instances=1)


def set_values(widget, **values):
    for name, value in values.items():
        widget.controls[name].value = value


def test_the_explorer_restores_less_as_the_budget_drains():
    explorer, restored = BudgetExplorer(), []
    set_values(explorer, nvme_gb_per_s=3, ttft_slo_s=15)
    for waited_s in (0, 5, 10, 14.5):
        set_values(explorer, waited_s=waited_s)
        restored.append(explorer.decision.chosen.restored_tokens)
        if waited_s < 14:
            assert explorer.canvas.datasets["parts"][-1]["end_s"] == pytest.approx(15)
            assert explorer.decision.tier == 1
    assert explorer.decision.restore_all.restored_tokens == restored[0] > restored[1] > restored[2] > restored[3]
    assert (explorer.decision.tier, restored[3]) == (2, explorer.controls["dram_tokens"].value)


def test_the_explorer_chooses_as_the_engine_does(tmp_path):
    """The third request finds its prefix on NVMe alone, on an idle instance."""
    rows = [(0, range(32)), (100, range(100, 132)), (200, [*range(31), 200])]
    lines = (
        json.dumps({"timestamp": 1000 * at, "input_length": 16384, "output_length": 1, "hash_ids": list(ids)})
        for at, ids in rows
    )
    (tmp_path / "trace.jsonl").write_text("\n".join(lines))
    scenario = cascade.Scenario(
        trace=tmp_path / "trace.jsonl",
        instances=1,
        hbm_kv_tokens=16384,
        dram_gb=0,
        nvme_gb_per_s=10,
        guardband=1.2,
        slo={"default": {"ttft_s": 1.5}},
    )
    row, explorer = cascade.simulate(scenario).requests.row(2, named=True), BudgetExplorer(scenario)
    set_values(
        explorer,
        prompt_tokens=16384,
        hbm_tokens=0,
        dram_tokens=0,
        nvme_tokens=31 * 512,
        decodes=0,
        waited_s=0,
        ttft_slo_s=1.5,
    )
    assert 0 < row["nvme_tokens"] == explorer.decision.chosen.restored_tokens < 31 * 512
    assert row["restore_s"] == pytest.approx(explorer.decision.chosen.restore_s)


@pytest.mark.parametrize("end", ["min", "max"])
def test_the_explorer_with_every_slider_at_its_end(end):
    explorer = BudgetExplorer()
    for control in explorer.controls.values():
        control.value = getattr(control, end, control.value)
    assert explorer.decision.chosen.restored_tokens == 0
    json.dumps(explorer.canvas.datasets, allow_nan=False)


def test_the_what_if_shows_what_its_exports_reproduce():
    what_if = WhatIf(SMALL)
    before = what_if.comparison["cascade"].summary
    set_values(what_if, pin=True, instances=2, load=1.5, guardband="1.5", nvme_gb="0", tier2_share=0.01)
    set_values(what_if, **{"coder ttft_s": "0.7", "policy fcfs": False, "policy sjf": True})
    shown = [{**result.summary, "engine_cpu_s": 0} for result in what_if.comparison.values()]
    assert [summary["policy"] for summary in shown] == ["cascade", "sjf"]
    assert shown[0]["violation_rate"] != before["violation_rate"]
    assert {row["series"] for row in what_if.canvas.datasets["usage"]} == {
        "fcfs, pinned",
        "cascade, pinned",
        "cascade, now",
        "sjf, now",
    }

    assert "--guardband 1.5" in what_if.command
    program, *arguments = shlex.split(what_if.command)
    printed = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False)
    assert program == "cascade"
    assert [{**summary, "engine_cpu_s": 0} for summary in json.loads(printed.stdout)] == shown
    scenario = cascade.Scenario.from_yaml(what_if.yaml)
    assert scenario == what_if.comparison["sjf"].scenario
    assert scenario.slo["coder"].ttft_s == 0.7


@pytest.mark.filterwarnings("ignore::cascade.errors.CascadeWarning")
def test_the_what_if_takes_a_model_with_experts_and_vllms_defaults_and_its_command_gives_the_same_run():
    what_if = WhatIf(SMALL.replace(async_scheduling=False), ["fcfs"])
    set_values(
        what_if, model="Qwen/Qwen3.5-35B-A3B", preset="vllm", tensor_parallel=1, attention_dp=2, expert_parallel=2
    )
    shown = what_if.comparison["fcfs"]
    assert (shown.scenario.dram_gb, shown.scenario.chunk_size, shown.summary["gpus"]) == (0, 16_384, 2)
    assert "--no-async-scheduling" in what_if.command
    printed = CliRunner().invoke(app, [*shlex.split(what_if.command)[1:], "--json"], catch_exceptions=False)
    assert json.loads(printed.stdout)[0]["ttft_mean_s"] == shown.summary["ttft_mean_s"]


def test_the_explorer_restores_one_copy_of_mla_and_the_state_of_a_hybrid():
    def restore_s(model):
        explorer = BudgetExplorer(cascade.Scenario(model=model, kv_dtype="bf16"))
        set_values(explorer, prompt_tokens=32_768, hbm_tokens=0, dram_tokens=0, nvme_tokens=16_768, nvme_gb_per_s=12)
        return explorer.decision.restore_all.restore_s

    assert restore_s("nvidia/DeepSeek-V3.1-NVFP4") == pytest.approx(0.0011 + 16_768 * 70_272 * (1 / 12e9 + 1 / 225e9))
    size_bytes = 16_768 * 2 * 30_720 + 192_061_440  # four GPUs have two copies of its two KV heads
    assert restore_s("nvidia/Qwen3.5-397B-A17B-NVFP4") == pytest.approx(
        0.0011 + size_bytes * (1 / 12e9 + 1 / 900e9), rel=0.06
    )


def test_the_what_if_holds_derived_targets_still_when_the_hardware_changes(table_trace, tmp_path):
    scenario = cascade.Scenario(trace=table_trace((0, 3000, 9), (0, 1000, 9)), model="llama3-70b", instances=1)
    what_if = WhatIf(scenario, ["fcfs"])
    targets = what_if.comparison["fcfs"].provenance["slo"]
    set_values(what_if, hardware="h200")
    shown = what_if.comparison["fcfs"]
    assert (shown.scenario.hardware, shown.provenance["slo"]) == ("h200", targets)
    assert cascade.simulate(scenario.replace(hardware="h200")).provenance["slo"] != targets
    assert cascade.simulate(cascade.Scenario.from_yaml(what_if.yaml)).provenance["slo"] == targets
    CliRunner().invoke(app, [*shlex.split(what_if.command)[1:], "--out", str(tmp_path / "run")], catch_exceptions=False)
    assert cascade.Comparison.load(tmp_path / "run")["fcfs"].provenance["slo"] == targets


def test_the_what_if_keeps_its_last_run_through_an_error_and_takes_a_file(table_trace):
    what_if = WhatIf(SMALL.replace(slo={"coder": {"ttft_s": 1}}))
    shown = what_if.comparison
    set_values(what_if, file="<i>missing</i>.csv")
    assert what_if.comparison is shown
    assert "Cannot read &lt;i&gt;missing" in what_if.message.value
    set_values(what_if, file=str(table_trace((0, 100, 2, "<b>"), (1, 100, 2, "<b>"))))
    assert what_if.comparison["fcfs"].summary["requests"] == 2
    assert what_if.message.value == ""
    set_values(what_if, **{"<b> ttft_s": "0.0001"})
    assert what_if.comparison["fcfs"].summary["violation_rate"] == 1
    assert "coder ttft_s" not in what_if.controls


def test_the_what_if_runs_an_own_policy_as_last_registered(table_trace):
    what_if = None
    for sign, order in [(1, [1, 2, 0]), (-1, [0, 2, 1])]:
        cascade.register_policy(
            "by-size",
            cascade.Policy(order=lambda request, instance, state: (0, sign * request.input_tokens)),  # noqa: B023
        )
        what_if = what_if or WhatIf(
            cascade.Scenario(trace=table_trace((0, 3000, 2), (0, 1000, 2), (0, 2000, 2)), instances=1), ["by-size"]
        )
        set_values(what_if, load=2 + sign)
        assert what_if.comparison["by-size"].requests["ttft_s"].arg_sort().to_list() == order


def test_use_over_time_adds_up_to_what_the_requests_did():
    what_if = WhatIf(SMALL.replace(load=0.3), ["fcfs"])
    requests, usage = what_if.comparison["fcfs"].requests, what_if.canvas.datasets["usage"]
    spans_s = [60 * (row["minutes"] - before["minutes"]) for before, row in zip(usage, usage[1:], strict=False)]  # noqa: RUF007
    waited_s = sum(row["waiting"] * span_s for row, span_s in zip(usage[1:], spans_s, strict=True))
    assert waited_s == pytest.approx(requests["queue_s"].sum() + requests["restore_s"].sum(), rel=0.1)
    assert 0 < max(row["hbm"] for row in usage) <= 1
    assert 0 < max(row["link"] for row in usage) <= 1 + 1e-9


def test_a_newer_job_cancels_the_older():
    background, shown, older_ended = Background(), [], threading.Event()

    def endless(report):
        try:
            while True:
                report(0.5)
        finally:
            older_ended.set()

    background.start(endless, shown.append)
    background.start(lambda report: "newer", shown.append)
    background.wait()
    assert older_ended.wait(30)
    assert (shown, background.message.value) == (["newer"], "")


def test_the_inspector_lists_violations_by_cause():
    result = cascade.simulate(SMALL.replace(load=0.5))
    inspector = Inspector(result)
    assert inspector.explanation.request["cause"]
    assert inspector.explanation.other.policy == "fcfs"
    _, cause = inspector.controls["cause"].options[-1]
    set_values(inspector, cause=cause, against="")
    assert (inspector.explanation.request["cause"], inspector.explanation.other) == (cause, None)
    set_values(inspector, request=0)
    assert inspector.explanation.request == result.requests.row(0, named=True)


def test_the_inspector_of_a_run_in_which_nobody_missed(play):
    assert "It met its SLO" in repr(Inspector(play((0, 100, 2))).explanation)


def test_notebooks_are_copied_but_never_over_an_edit(tmp_path):
    count = copy_missing_notebooks(tmp_path)
    assert count == len(list(tmp_path.rglob("*.ipynb"))) > 15
    (tmp_path / "explore.ipynb").write_text("mine")
    (tmp_path / "figures/tables.ipynb").unlink()
    assert copy_missing_notebooks(tmp_path) == 1
    assert (tmp_path / "explore.ipynb").read_text() == "mine"


def test_the_inspector_shows_a_class_as_typed(play):
    result = play(*[(0, 8000, 2, "<script>x</script>")] * 3, slo={"default": {"ttft_s": 0.5}})
    inspector = Inspector(result)
    assert inspector.explanation.request["class"] == "<script>x</script>"
    page = "".join(child.value for child in inspector.children if isinstance(child, ipywidgets.HTML))
    assert ("<script>" in page, "&lt;script&gt;x" in page) == (False, True)


def test_the_what_if_divides_its_instances_into_pools_and_shows_which_of_them_is_full():
    what_if = WhatIf(SMALL.replace(model="llama3-70b", instances=6, load=1.5), ["fcfs"])
    assert "pools" not in (what_if.comparison and what_if.canvas.datasets)
    assert what_if.controls["kv_transfer_gb_per_s"].layout.display == "none"

    def peaks(**values):
        set_values(what_if, **values)
        assert what_if.comparison["fcfs"].summary["gpus"] == 24
        rows = what_if.canvas.datasets["pools"]
        parts = ("prefill_pool", "handoff_link", "decode_pool")
        return [part for part in parts if statistics.median(row[part] for row in rows if row["minutes"] < 1) > 0.95]

    assert peaks(prefill_instances=1) == ["prefill_pool"]
    assert peaks(prefill_instances=5) == ["decode_pool"]
    assert peaks(prefill_instances=3, load=0.6, kv_transfer_gb_per_s="1") == ["handoff_link"]
    assert "--instances 3 --prefill-instances 3 --kv-transfer-gb-per-s 1" in what_if.command
    assert what_if.controls["kv_transfer_gb_per_s"].layout.display is None

    set_values(what_if, prefill_instances=0)
    assert "kv-transfer" not in what_if.command
    set_values(what_if, prefill_instances=6)
    assert what_if.comparison["fcfs"].scenario.instances == 6
    assert "Leave at least one to decode" in what_if.message.value


def test_the_inspector_draws_a_hand_off():
    scenario = SMALL.replace(prefill_instances=1, kv_transfer_gb_per_s=1, load=0.05, policy="fcfs")
    inspector = Inspector(cascade.simulate(scenario))
    assert "KV transfer" in inspector.explanation.timeline["state"]
    assert "KV transfer" in json.dumps({**inspector.canvas.widget.children[0].spec, "datasets": None})
