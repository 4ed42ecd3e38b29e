"""The command. It runs as a process of its own only where that is what is tested."""

import functools
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from command import COMMAND, run

import cascade
from cascade.cli.app import app, invoke

SMALL = ["--trace", "reasoning", "--duration-s", "60"]
SERVER = Path(__file__).parents[1] / "formats/v1/server.json"


@pytest.fixture
def call(capsys, monkeypatch):
    """Like `run`, but in this process."""
    monkeypatch.setenv("COLUMNS", "200")

    def call(*arguments):
        with pytest.raises(SystemExit) as ending:
            invoke(list(map(str, arguments)))
        return subprocess.CompletedProcess(arguments, ending.value.code, *capsys.readouterr())

    return call


@pytest.fixture
def scenario_of(call, tmp_path):
    """The scenario that `cascade run` plays with these arguments."""

    def scenario_of(*arguments):
        assert call("run", *arguments, "--policy", "fcfs", "--out", tmp_path / "out").returncode == 0
        return cascade.Result.load(tmp_path / "out/fcfs").scenario

    return scenario_of


def test_with_no_arguments_it_compares_four_policies_on_the_synthetic_trace(call):
    done = call("run")
    assert done.returncode == 0
    assert re.search(r"mixed \(synthetic.*\): 269,681 requests .*\(load 1.1\)", done.stdout)
    assert re.search(r"fcfs\W+edf\W+sjf\W+cascade", done.stdout)
    for text in ("Goodput", "Jain", "p99", "NVMe"):
        assert text in done.stdout


def test_flags_override_a_file_and_the_results_are_saved(call, tmp_path):
    (tmp_path / "s.yaml").write_text("trace: reasoning\nduration_s: 60\nload: 2\ninstances: 5\npolicy: sjf\n")
    flags = ["--instances", 2, "--qps", 3, "--blocking-restore", "--slo", "reasoning=2,0.04", "--nvme-gb", 0]
    done = call("run", tmp_path / "s.yaml", *flags, "--json", "--out", tmp_path / "out")
    (saved,) = cascade.Comparison.load(tmp_path / "out").values()
    assert json.loads(done.stdout) == [saved.summary]
    assert saved.scenario == cascade.Scenario(
        trace="reasoning",
        duration_s=60,
        policy="sjf",
        instances=2,
        qps=3,
        blocking_restore=True,
        slo={"reasoning": {"ttft_s": 2, "tpot_s": 0.04}},
        nvme_gb=0,
    )


@pytest.mark.filterwarnings("ignore:.*are extrapolated")
def test_a_profile_brings_its_defaults_and_another_takes_them_away(scenario_of, tmp_path):
    on_server = scenario_of("--hardware", SERVER, "--duration-s", 1, "--max-batch-size", 8)
    assert (on_server.instances, on_server.chunk_size, on_server.max_batch_size) == (1, 128, 8)
    on_gpu = scenario_of(tmp_path / "out/fcfs/scenario.yaml", "--hardware", "gb200")
    assert (on_gpu.instances, on_gpu.chunk_size, on_gpu.max_batch_size) == (9, 512, 8)


def test_policy_repeats_and_a_warning_stays_off_standard_output(table_trace):
    done = run("run", "--trace", table_trace((0, 9, 0), (1, 9, 2)), "--policy", "sjf", "--policy", "edf", "--json")
    assert [summary["policy"] for summary in json.loads(done.stdout)] == ["sjf", "edf"]
    assert done.stderr.count("warning: ") == done.stderr.count("skipped 1 of 2") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--policy", "fcfs", "--policy", "cascde"], "Did you mean 'cascade'?"),
        (["--trace", "[red]missing.csv"], "Cannot read [red]missing.csv"),
        (["--instances", "many"], "instances: should be a valid integer"),
        (["--load", "1", "--concurrency", "2"], "at most one of"),
        (["--slo", "fast"], "Write CLASS=TTFT,TPOT"),
        (["--model", "llama3-405b", "--hardware", "h100"], "does not fit"),
        (["missing.yaml"], "Cannot read missing.yaml"),
        (["--hardware", "h100", "--hardware=h200"], "--hardware takes one value, but got 'h100' and 'h200'"),
        (["--blocking-restore", "--no-blocking-restore"], "contradict each other"),
        ([*SMALL, "--out", f"{__file__}/results"], "Cannot write"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(call, arguments, message):
    done = call("run", *arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def _single_valued_options(command, *path):
    for name, child in getattr(command, "commands", {}).items():
        yield from _single_valued_options(child, *path, name)
    for item in command.params:
        if isinstance(item, typer.core.TyperOption) and not (item.multiple or item.is_flag):
            yield path, item.opts


def test_no_option_of_any_command_takes_two_values():
    root = typer.main.get_command(app)
    options = list(_single_valued_options(root))
    assert {(("run",), "--hardware"), (("live", "replay"), "--timeout-s"), (("lab",), "--dir")} <= {
        (path, names[0]) for path, names in options
    }
    for path, names in options:
        command = functools.reduce(lambda group, name: group.commands[name], path, root)
        with pytest.raises(cascade.CascadeError, match=f"{names[0]} takes one value, but got '1' and '2'"):
            command.make_context("cascade", [names[0], "1", names[-1], "2"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --slo a=1 --slo a=2", "--slo sets 'a' twice"),
        ("run --slo 1 --slo default=2", "--slo sets 'default' twice"),
        ("run --fallback-slo a=1 --fallback-slo a=2", "--fallback-slo sets 'a' twice"),
        ("run --trace-columns input=a --trace-columns input=b", "--trace-columns sets 'input' twice"),
        ("run --trace-columns input=a,input=b", "--trace-columns sets 'input' twice"),
        ("run --trace a=chatbot --trace a=coder", "Two traces would be one class"),
        ("profile import h100 --out p.json --figure hbm_gb=1 --figure hbm-gb=2", "--figure sets 'hbm_gb' twice"),
        ("figures -p seeds 1 -p seeds 2", "sets 'seeds' twice"),
        ("figures --quick -p quick False", "sets 'quick' twice"),
        ("""figures --bailian -p overrides {"paper_traces":"stand-ins"}""", "sets 'paper_traces' twice"),
    ],
)
def test_no_key_of_a_repeatable_flag_takes_two_values(call, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    done = call(*arguments.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_the_same_value_twice_is_harmless(scenario_of):
    flags = [*SMALL, "--hardware", "b200", "--blocking-restore", "--slo", "reasoning=2"]
    assert scenario_of(*flags, *flags) == scenario_of(*flags)


def test_trace_inspect(call, table_trace):
    done = call("trace", "inspect", table_trace((1, 100, 5), (3.5, 50, 7)), "--json")
    expected = {"format": "table", "requests": 2, "duration_s": 2.5, "input_tokens": 150, "ideal_hit_rate": None}
    assert expected.items() <= json.loads(done.stdout).items()
    assert "synthetic trace" in call("trace", "inspect", "reasoning").stdout


def test_a_long_run_shows_progress_and_ctrl_c_ends_it_quietly(table_trace):
    endless = table_trace(*[(0, 10, 90_000_000)] * 500)
    limits = ["--max-model-len", "100000000", "--hbm-kv-tokens", "100000000", "--max-batch-size", "1"]
    with subprocess.Popen(
        [*COMMAND, "run", "--trace", endless, *limits],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell would ignore it
    ) as process:
        try:
            seen = b""
            while b"requests" not in seen and (more := process.stderr.read1()):
                seen += more
            process.send_signal(signal.SIGINT)
            _, rest = process.communicate(timeout=60)
        finally:
            process.kill()
    assert b"fcfs:" in seen
    assert (process.returncode, b"Traceback" in rest) == (130, False)


def test_importing_the_package_loads_nothing_heavy():
    probe = "import sys, cascade; print(sorted({'numba', 'numpy', 'polars', 'pydantic'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "[]\n"


def test_a_star_import_leaves_out_what_needs_optional_libraries():
    assert set(dir(cascade)) - set(cascade.__all__) == {"live", "widgets"}


@pytest.mark.parametrize(("flags", "also_unused"), [([], set()), (["--json"], {"rich"})])
def test_a_run_imports_no_library_that_it_does_not_need(flags, also_unused):
    done = run("run", *SMALL, *flags, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))
    drawing = {"altair", "PIL", "vl_convert", "IPython", "ipywidgets", "jinja2", "nbconvert", "nbformat", "papermill"}
    others = {"aiohttp", "distributed", "pandas", "pooch", "prometheus_client", "requests", "vidur"}
    assert (done.returncode, "numba" in imported) == (0, True)
    assert imported & {*drawing, *others, *also_unused} == set()
    assert "scipy.linalg._basic" not in done.stderr


def test_importing_the_command_leaves_garbage_collection_alone():
    script = "import gc; before = gc.get_threshold(); import cascade.cli.app; print(gc.get_threshold() == before)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


@pytest.mark.filterwarnings("ignore:.*are extrapolated")
def test_the_mooncake_comparison(call, reference_data):
    trace = reference_data / "traces" / "mooncake_conversation.jsonl"
    done = call("run", "--trace", trace, "--model", "llama3-70b", "--hardware", "gb200", "--instances", 4, "--json")
    summaries = json.loads(done.stdout)
    assert [summary["policy"] for summary in summaries] == ["fcfs", "edf", "sjf", "cascade"]
    for summary in summaries:
        assert (summary["completed"], summary["stand_in"]) == (12_031, False)
        assert 0.36 < summary["prefix_hit_rate"] < 0.375  # the trace's ideal is 0.373
