"""What the benchmarks share: timing whole processes, and printing each figure beside its target."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

CASCADE_RUN = (sys.executable, "-m", "cascade", "run")
TINY = ("--trace", "reasoning", "--duration-s", "10")
REPEATS = 3


class Finished(NamedTuple):
    stdout: str
    wall_s: float
    cpu_s: float
    peak_gb: float


def measure(
    command: Sequence[object], environment: Mapping[str, str] | None = None, folder: Path | None = None
) -> Finished:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        began_s = time.perf_counter()
        env = {**os.environ, **(environment or {})}
        process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, env=env, cwd=folder)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - began_s
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed:\n{stderr.read()}")
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Finished(stdout.read(), wall_s, usage.ru_utime + usage.ru_stime, peak_bytes / 1e9)


def warm_up() -> None:
    measure([*CASCADE_RUN, "--duration-s", 10, "--policy", "cascade", "--policy", "cascade-literal"])
    measure([*CASCADE_RUN, "--duration-s", 10])


def report(what: str, value: float, unit: str, *, at_most: float | None = None, at_least: float | None = None) -> None:
    verdict = ""
    if at_most is not None:
        verdict = f"at most {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    if at_least is not None:
        verdict = f"at least {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    print(f"{what:<58}{value:>11,.2f} {unit:<6}{verdict}", flush=True)
