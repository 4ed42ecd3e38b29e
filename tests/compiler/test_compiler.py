import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
from polars.testing import assert_frame_equal
from random_cases import random_case

import cascade
from cascade.catalog import BUILT_IN_POLICIES
from cascade.compiler import CalledBack
from cascade.compiler.jit import compiled, sources_digest
from cascade.scheduler.planner import Engine, EnginePointers
from cascade.scheduler.policies.sjf import shortest_input


def test_an_edit_to_any_module_with_compiled_code_changes_the_cache_key(tmp_path):
    package = shutil.copytree(Path(cascade.__file__).parent, tmp_path / "cascade")
    compiled = [source for source in package.rglob("*.py") if "@compiled" in source.read_text()]
    digests = {sources_digest(package)}
    for source in compiled:
        source.write_text(source.read_text() + "# edited\n")
        digests.add(sources_digest(package))
    assert len(digests) == len(compiled) + 1 > 10


def test_only_the_engines_that_were_used_lately_are_kept(tmp_path):
    def left_of(days_ago):
        for days in days_ago:
            (folder := tmp_path / "engine" / f"{days:016}").mkdir(parents=True, exist_ok=True)
            (folder / "advance.nbc").touch()
            os.utime(folder, (time.time() - days * 86_400,) * 2)
        environment = {**os.environ, "CASCADE_CACHE_DIR": str(tmp_path)}
        subprocess.run([sys.executable, "-c", "import cascade.estimator"], env=environment, check=True)
        return {folder.name for folder in (tmp_path / "engine").iterdir()}

    (other := tmp_path / "engine" / "not ours").mkdir(parents=True)
    os.utime(other, (0, 0))
    assert left_of([1, 30]) == {sources_digest(), f"{1:016}", "not ours"}
    assert left_of([1, 2, 3]) == {sources_digest(), f"{1:016}", f"{2:016}", "not ours"}


def test_threads_that_import_policies_at_once_keep_them_in_our_cache_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    theirs = numba.config.CACHE_DIR
    with ThreadPoolExecutor(8) as threads:
        hooks = list(threads.map(compiled, [shortest_input.py_func] * 400))
    assert {hook.stats.cache_path for hook in hooks} == {shortest_input.stats.cache_path}
    assert (numba.config.CACHE_DIR, list(tmp_path.iterdir())) == (theirs, [])


INTERPRETED = """
import sys
import cascade

def halves(request, instance, state):
    sys._getframe()  # as a debugger would; Numba cannot compile this
    return request.input_tokens / 2

def careless(request, instance, state):
    return 0, [][0]

folder, *files = sys.argv[1:]
for number, file in enumerate(files):
    cascade.simulate(cascade.Scenario.load_file(file)).save(f"{folder}/{number}")

scenario = cascade.Scenario.load_file(files[0])
cascade.register_policy("halves", cascade.Policy(chunk_size=halves))
assert cascade.simulate(scenario.replace(policy="halves")).summary["completed"]
cascade.register_policy("careless", cascade.Policy(order=careless))
cascade.simulate(scenario.replace(policy="careless"))
"""


def test_without_the_jit_every_policy_gives_the_same_run_and_a_hook_is_plain_python(tmp_path):
    scenarios = [random_case(seed, policy, tmp_path)[1] for seed, policy in enumerate(BUILT_IN_POLICIES)]
    scenarios.append(cascade.Scenario(trace="coder", duration_s=0.5, instances=64, policy="cascade-plus"))
    scenarios.append(scenarios[-1].replace(policy="cascade"))
    files = [tmp_path / f"{number}.yaml" for number in range(len(scenarios))]
    for scenario, file in zip(scenarios, files, strict=True):
        scenario.save(file)
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", INTERPRETED, tmp_path, *files]
    done = subprocess.run(command, env={**os.environ, "NUMBA_DISABLE_JIT": "1"}, capture_output=True, text=True)

    assert re.search(r"(?s)in careless\n.*IndexError.*The order hook `careless` .* raised IndexError", done.stderr)
    for number, scenario in enumerate(scenarios):
        interpreted = cascade.Result.load(tmp_path / str(number)).requests
        assert_frame_equal(interpreted, cascade.simulate(scenario).requests, rel_tol=0, abs_tol=1e-9)


class Fussy(Engine):
    def fits(self, index: int, victims: int) -> bool:
        return index / victims > 1


def test_compiled_code_calls_back_into_python_and_an_exception_waits_for_its_return():
    fits, called_back = numba.njit(lambda engine, victims: engine.fits(6, victims)), CalledBack(Fussy(), EnginePointers)
    assert [fits(called_back.methods, victims) for victims in (4, 7, 0, 4)] == [True, False, False, False]
    with pytest.raises(ZeroDivisionError):
        called_back.raise_any_failure()
    assert fits(called_back.methods, 4)
