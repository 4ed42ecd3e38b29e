"""The command, as a process."""

import json
import signal
import subprocess
import sys

import pytest
from command import COMMAND, run

import cascade

SMALL = ["--trace", "reasoning", "--duration-s", "60"]


def test_with_no_arguments_it_compares_four_policies_on_the_stand_in():
    done = run("run")
    assert done.returncode == 0
    for text in ("mixed (synthetic trace): 269,681", "fcfs", "edf", "sjf", "Goodput", "Jain", "p99", "NVMe"):
        assert text in done.stdout


def test_flags_override_a_file_and_the_results_are_saved(tmp_path):
    (tmp_path / "s.yaml").write_text("trace: reasoning\nduration_s: 60\nload: 2\ninstances: 5\npolicy: sjf\n")
    flags = ["--instances", 2, "--qps", 3, "--blocking-restore", "--slo", "reasoning=2,0.04", "--nvme-gb", 0]
    done = run("run", tmp_path / "s.yaml", *flags, "--json", "--out", tmp_path / "out")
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
        ([*SMALL, "--out", f"{__file__}/results"], "Cannot write"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(arguments, message):
    done = run("run", *arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def test_trace_inspect(table_trace):
    done = run("trace", "inspect", table_trace((1, 100, 5), (3.5, 50, 7)), "--json")
    expected = {"format": "table", "requests": 2, "duration_s": 2.5, "input_tokens": 150, "ideal_hit_rate": None}
    assert expected.items() <= json.loads(done.stdout).items()
    assert "synthetic trace" in run("trace", "inspect", "reasoning").stdout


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


def test_the_mooncake_comparison(reference_data):
    trace = reference_data / "traces" / "mooncake_conversation.jsonl"
    done = run("run", "--trace", trace, "--model", "llama3-70b", "--hardware", "gb200", "--instances", 4, "--json")
    for summary in json.loads(done.stdout):
        assert (summary["completed"], summary["stand_in"]) == (12_031, False)
        assert 0.36 < summary["prefix_hit_rate"] < 0.375  # the trace's ideal is 0.373
