"""Odd paths, full disks, too little memory, damaged caches and interrupted saves."""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command import COMMAND, run

import cascade
from cascade import storage

TINY = ["run", "--duration-s", "2", "--policy", "fcfs"]


def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path):
    assert run(*TINY, "--out", "~results", "--export", "~results/t.csv", cwd=tmp_path).returncode == 0
    assert list(cascade.Comparison.load(tmp_path / "~results")) == ["fcfs"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [TINY, ["model", "show", "llama3-70b", "--json"]])
def test_a_full_disk_on_standard_output_is_one_message(arguments):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*COMMAND, *arguments], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "No space left on device" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_cluster_too_large_for_memory_is_refused_with_a_remedy():
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9, 6 * 10**9))

    sizes = ["--instances", 10_000, "--max-batch-size", 16_384, "--chunk-size", 16_384]
    done = run("run", "--duration-s", 600, *sizes, preexec_fn=cap)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "Lower instances or max_batch_size" in done.stderr


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
def test_a_truncated_file_of_the_engine_is_compiled_again(tmp_path, ending):
    program = "from cascade.scheduler.budget import budget_s; print(budget_s(3.0, 1.0), len(budget_s.stats.cache_hits))"

    def printed():
        environment = {**os.environ, "CASCADE_CACHE_DIR": str(tmp_path)}
        return subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True).stdout

    printed()
    (kept,) = tmp_path.rglob(f"*budget_s*.{ending}")
    os.truncate(kept, kept.stat().st_size // 2)
    assert (printed(), printed()) == ("2.0 0\n", "2.0 1\n")


@pytest.mark.parametrize("is_over_a_release", [False, True])
def test_a_save_that_stops_anywhere_never_loads_as_a_mix(tmp_path, monkeypatch, is_over_a_release):
    scenario, write = cascade.Scenario(duration_s=2), storage.write_atomically
    old, new = (cascade.compare(scenario.replace(instances=size), ["fcfs", "cascade"]) for size in (1, 2))
    old.save(tmp_path / "old")
    if is_over_a_release:
        (tmp_path / "old/comparison.json").write_text(json.dumps({"format_version": 1, "policies": list(old)}))
    found = []
    for files in range(8):
        folder, left = shutil.copytree(tmp_path / "old", tmp_path / str(files)), iter(range(files))
        monkeypatch.setattr(
            storage, "write_atomically", lambda *each, left=left: next(left, None) is None or write(*each)
        )
        new.save(folder)
        try:
            found.append({result.scenario.instances for result in cascade.Comparison.load(folder).values()})
        except cascade.CascadeError:
            found.append("refused")
    assert found == [{1}, *["refused"] * 6, {2}]
