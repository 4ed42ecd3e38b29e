"""`cascade profile import` and `show`, and runs that go beyond a profile."""

import importlib.metadata
import json
import shutil
import warnings
from pathlib import Path

import pytest
from layer_tables import write_layer_tables
from typer.testing import CliRunner

import cascade
from cascade.backends.experiment import prepare
from cascade.cli.app import app
from cascade.estimator import step_s
from cascade.profiles.deployment import deploy, load_profile
from cascade.profiles.hardware import HardwareProfile
from cascade.profiles.layers import LayerProfile
from cascade.profiles.overheads import fitted_overheads
from cascade.profiles.server import ServerProfile

FORMATS = Path(__file__).parents[1] / "formats" / "v1"
SYSTEMS = Path(importlib.metadata.distribution("aiconfigurator-core").locate_file("aiconfigurator_core/systems"))


def profile_command(*arguments):
    return CliRunner().invoke(app, ["profile", *map(str, arguments)], catch_exceptions=False, env={"COLUMNS": "200"})


@pytest.fixture
def imported(tmp_path):
    def run(*arguments):
        profile_command("import", *arguments, "--out", tmp_path / "mine.json")
        return str(tmp_path / "mine.json")

    return run


@pytest.fixture
def tables(tmp_path):
    return write_layer_tables(tmp_path / "gpu")


@pytest.fixture
def saved(tmp_path):
    def write(name, content, before=""):
        (tmp_path / name).write_text(before + json.dumps(content))
        return tmp_path / name

    return write


def nvbandwidth(gpu="NVIDIA H100 80GB HBM3", status="Passed", **tests):
    cases = [{"name": name, "status": status, "bandwidth_matrix": matrix} for name, matrix in tests.items()]
    return {"nvbandwidth": {"GPU Device list": [f"0: {gpu} (00000000:19:00)"], "testcases": cases}}


def fio(*jobs, direct="1"):
    listed = [{"groupid": group, "error": 0, "read": {"bw_bytes": speed}} for group, speed in jobs]
    return {"fio version": "fio-3.36", "global options": {"direct": direct}, "jobs": listed}


def step_us(hardware, *batch):
    return 1e6 * step_s(prepare(cascade.Scenario(hardware=hardware, duration_s=1)).new_policy_state(), *batch)


def test_a_step_is_the_sum_of_its_layers(imported, tables):
    hardware = imported(tables, "--model", "llama3.1-8b")

    def by_hand(tokens, decodes, attention_us):
        layer = 436 + 2 * 3 + 4 + 2 + 8 * tokens / 10 + attention_us
        return 32 * layer + (7 + 5 + 2 * tokens / 10) + 1070 + max(2, fitted_overheads().sequence_s * 1e6) * decodes

    assert step_us(hardware, 8, 8000, 0, 0.0) == pytest.approx(by_hand(8, 8, 10 + 4 + 32), rel=1e-4)
    mixed_us = 12 + 0.02 * 200 + 1e-4 * 200 * 1100 + 8 + 80
    assert step_us(hardware, 8, 8000, 200, 200 * 1100.0) == pytest.approx(by_hand(208, 8, mixed_us), rel=1e-4)


def test_a_folders_name_gives_its_parallelism_and_all_reduces_are_added(imported, tables, saved):
    alone_us = step_us(imported(tables, "--model", "llama3.1-8b"), 100, 0, 0, 0.0)
    peers = saved("peers.json", nvbandwidth(device_to_device_memcpy_write_ce=[["N/A", "40.0"], ["42.0", "N/A"]]))
    hardware = imported(tables.rename(tables.with_name("gpu-tp4")), peers, "--model", "llama3.1-8b")
    assert cascade.Scenario(hardware=hardware).tensor_parallel == 4
    all_reduces_us, logits_us = 64 * (6 * 20 + 1.5 * 100 * 4096 * 2 / 41e3), 0.75 * 100 * 128_256 * 2 / 41e3
    assert step_us(hardware, 100, 0, 0, 0.0) - alone_us == pytest.approx(all_reduces_us + logits_us)
    assert {"all_reduce_overhead_s", "hbm_gb"} <= set(assumed := deploy(cascade.Scenario(hardware=hardware)).assumed)
    assert "all_reduce_gb_per_s" not in assumed


@pytest.mark.parametrize(
    "fields", [{"model": "qwen3-32b"}, {"tensor_parallel": 2}, {"weights": "fp8"}, {"kv_dtype": "fp8"}]
)
def test_times_by_layer_serve_no_other_deployment(imported, tables, fields):
    with pytest.raises(cascade.CascadeError, match=rf"mine\.json was imported with {next(iter(fields))}"):
        deploy(cascade.Scenario(hardware=imported(tables, "--model", "llama3.1-8b"), **fields))


@pytest.mark.parametrize("name", ["dense.csv", "attention.csv", "per_sequence.csv"])
def test_a_table_that_is_cut_short_anywhere_is_named_or_still_gives_the_right_times(imported, tables, name):
    right_us = step_us(imported(tables, "--model", "llama3.1-8b"), 8, 8000, 200, 1e5)
    whole, refused = (tables / name).read_text(), 0
    for length in {*range(0, len(whole), len(whole) // 12), *range(len(whole) - 8, len(whole))}:
        (tables / name).write_text(whole[:length])
        try:
            assert step_us(imported(tables, "--model", "llama3.1-8b"), 8, 8000, 200, 1e5) == pytest.approx(
                right_us, rel=0.005
            )
        except cascade.CascadeError as error:
            refused += 1
            assert name in str(error)  # noqa: PT017
    assert refused >= 12


def test_tables_as_a_spreadsheet_saves_them_give_the_same_profile(imported, tables):
    clean = load_profile(imported(tables, "--model", "llama3.1-8b"))
    for path in tables.iterdir():
        text = path.read_text().replace(",", " ; ").replace(".", ",").replace("time_us", "Time_us")
        path.write_text(f"Profiled on Monday\r\n\r\n{text}\r\n;;\r\n", encoding="utf-16")
    assert load_profile(imported(tables, "--model", "llama3.1-8b")) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\nlayer,tokens\no_proj,1", " is not the table expected. It needs the columns layer, tokens, time_us"),
        ("layer,tokens,time_us,Time us\no_proj,1,2,3", " is not the table expected"),
        ("layer,tokens,time_us\n,,\n", " has no rows under its header"),
        ("Title\nlayer,tokens,time_us\n\no_proj,1", ", line 4: time_us is missing"),
        ("layer,tokens,time_us\no_proj,1,2,5", ", line 2: 4 values under 3 column names"),
        ('layer,tokens,time_us\n"o_proj",1,0', ", line 2: time_us must be a positive number"),
    ],
)
def test_a_faulty_table_is_refused_by_name_line_and_cause(imported, tables, content, message):
    (tables / "dense.csv").write_text(content)
    with pytest.raises(cascade.CascadeError, match=rf"dense\.csv{message}"):
        imported(tables, "--model", "llama3.1-8b")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Say which with --model"),
        (["--model", "llama3-70b"], r"dense\.csv does not look like llama3-70b"),
        (["--model", "llama3.1-8b", "--tensor-parallel", "3"], "do not divide among 3"),
        (["--model", "llama3.1-8b", "h100"], "would give the kernel times"),
        (["--model", "llama3.1-8b", "--figure", "hbm_gib=24"], "Did you mean 'hbm_gb'"),
        (["--model", "llama3.1-8b", "--figure", "hbm_gb=-1"], r"hbm_gb\.value: should be greater than 0"),
    ],
)
def test_a_mismatch_is_refused_and_nothing_is_written(imported, tables, arguments, message):
    with pytest.raises(cascade.CascadeError, match=message):
        imported(tables, *arguments)
    assert not (tables.parent / "mine.json").exists()


@pytest.mark.parametrize("system", sorted(path.parent.name for path in SYSTEMS.glob("data/*/gemm")))
def test_every_system_with_tables_imports_and_is_no_faster_than_its_memory(imported, system):
    hardware = imported(system)
    scenario = cascade.Scenario(
        hardware=hardware, model="llama3.1-8b", tensor_parallel=2, weights="bf16", kv_dtype="bf16"
    )
    reading_weights_s = 7.5 / load_profile(hardware).figures.hbm_gb_per_s.value
    assert 1 < deploy(scenario).step_times.by_tokens_s[1] / reading_weights_s < 3.5


def test_a_systems_folder_imports_and_a_damaged_table_is_named(imported, tmp_path):
    folder = shutil.copytree(SYSTEMS / "data" / "a100_sxm", tmp_path / "systems" / "data" / "a100_sxm")
    shutil.copy(SYSTEMS / "a100_sxm.yaml", tmp_path / "systems")
    assert load_profile(imported(folder)).gemm.latency_us == load_profile(imported("a100_sxm")).gemm.latency_us
    (table,) = folder.glob("gemm/vllm/*/gemm_perf.parquet")
    table.write_bytes(table.read_bytes()[:5000])
    with pytest.raises(cascade.CascadeError, match=r"gemm_perf\.parquet is not a whole table"):
        imported(folder)
    with pytest.raises(cascade.CascadeError, match=r"l4 is not a file, nor a system with tables.* l40s"):
        imported("l4")


def test_benchmarks_amend_the_profile_of_their_gpu_one_after_another(imported, saved):
    imported(saved("links.json", nvbandwidth(host_to_device_memcpy_ce=[["55.0", "53.0"]])))
    hardware = imported(saved("disk.json", fio((0, 3e9), (0, 4e9), (1, 5e9)), before="note: both iodepth >= 1\n"))
    assert load_profile(hardware).gemm == load_profile("h100").gemm
    deployment = deploy(cascade.Scenario(hardware=hardware, tensor_parallel=4))
    assert deployment.dram_link.seconds_per_byte == pytest.approx(1 / (4 * 54e9))
    assert deployment.nvme_link.seconds_per_byte == pytest.approx(1 / 7e9)
    assert "nvme_gb_per_s" not in deployment.assumed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (nvbandwidth(status="Waived", host_to_device_memcpy_ce=[["55"]]), "has no passed test"),
        (nvbandwidth(host_to_device_memcpy_ce=[["fast"]]), "is not a benchmark's whole output"),
        (nvbandwidth(host_to_device_memcpy_ce=[["nan"]]), "a speed of nan"),
        (
            nvbandwidth("NVIDIA B200", host_to_device_memcpy_ce=[["55"]]),
            "was measured on b200, and the kernel times on h100",
        ),
        ({"nvbandwidth": {}}, "testcases is missing"),
        ({"fio version": "3", "jobs": [{"read": {"bw": 0}}]}, "measured no reads"),
        ({"fio version": "3", "jobs": [{"error": 5, "jobname": "a"}]}, "ended with error 5"),
        ({"something": "else"}, "is not a profile, nor the output of nvbandwidth or fio"),
    ],
)
def test_a_faulty_benchmark_is_named(imported, saved, content, message):
    with pytest.raises(cascade.CascadeError, match=rf"bench\.json.*{message}"):
        imported("h100", saved("bench.json", content))


def test_a_benchmark_cut_short_is_named_and_reading_the_page_cache_is_warned_of(imported, saved):
    path = saved("disk.json", fio((0, 3e10), direct="0"))
    with pytest.warns(cascade.CascadeWarning, match="page cache"):
        imported("h100", path)
    path.write_text(path.read_text()[:-9])
    with pytest.raises(cascade.CascadeError, match=r"disk\.json is not valid JSON, and may be cut short"):
        imported("h100", path)


def test_show_gives_every_figure_with_its_source_and_keeps_text_as_text(imported, saved):
    hardware = imported("gb200", saved("[red]disk.json", fio((0, 7e9))), "--figure", "dram_gb=512")
    entries = {entry.pop("name"): entry for entry in json.loads(profile_command("show", hardware, "--json").stdout)}
    assert entries.keys() > type(load_profile("gb200").figures).model_fields.keys()
    assert entries["dram_gb"] == {"value": 512, "kind": "spec", "source": "given on import"}
    kinds = [entries[name]["kind"] for name in ("nvme_gb_per_s", "all_reduce, 8 GPUs", "sequence_overhead_s")]
    assert kinds == ["measured", "assumed", "fitted"]
    shown = profile_command("show", hardware, "--model", "llama3-70b").stdout
    assert "[red]disk.json: the sum of fio's" in shown
    assert "llama3-70b at TP4, nvfp4 weights: a lone prompt" in shown


@pytest.mark.parametrize(
    ("name", "kind"), [("profile.json", HardwareProfile), ("layers.json", LayerProfile), ("server.json", ServerProfile)]
)
def test_each_stored_kind_opens_with_every_value_and_shows(name, kind):
    profile = load_profile(str(FORMATS / name))
    assert type(profile) is kind
    assert profile.model_dump(mode="json", exclude_unset=True) == json.loads((FORMATS / name).read_text())
    assert "measured" in profile_command("show", FORMATS / name).stdout


@pytest.mark.parametrize(
    ("rows", "fields", "reach"),
    [
        ([(0, 30_000, 2)], {}, "contexts of 5,120 tokens"),
        ([(0, 5000, 2)], {"chunk_size": 8192}, "steps of 1,024 tokens"),
        ([(at / 1000, 2, 200) for at in range(400)], {"max_batch_size": 512}, "batches of 64 requests"),
    ],
)
def test_a_run_far_outside_the_measurements_warns_once(imported, tables, table_trace, empty_cache, rows, fields, reach):
    hardware = imported(tables, "--model", "llama3.1-8b")
    scenario = cascade.Scenario(trace=table_trace(*rows), hardware=hardware, instances=1, **fields)
    for run in (cascade.simulate, cascade.compare, lambda scenario: cascade.sweep(scenario, policy=["fcfs", "sjf"])):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run(scenario)
        assert [f"measured up to {reach}. " in str(each.message) for each in caught] == [True]
    assert "extrapolation" not in cascade.simulate(scenario.replace(trace=table_trace((0, 3000, 2)))).provenance
