"""Cascade and NVIDIA Dynamo's offline replay on the Mooncake trace, taking turns in one run."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from measuring import CASCADE_RUN, REPEATS, Finished, measure, report, warm_up

DYNAMO = "ai-dynamo==1.4.2"
ENGINE = {"block_size": 64, "num_gpu_blocks": 100_000, "max_num_batched_tokens": 512, "max_num_seqs": 128}
OFFLINE = {"DYN_LOG": "warn", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}


def install_dynamo(environment: Path) -> Path:
    if not environment.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    python = environment / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", DYNAMO], check=True)
    return python


def run_dynamo(python: Path, trace: Path) -> tuple[float, Finished]:
    """Requests a second of the replay alone, which keeps one core busy, and the whole process."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        cluster = ["--num-workers", 4, "--router-mode", "kv_router", "--extra-engine-args", json.dumps(ENGINE)]
        replay = [trace, "--replay-mode", "offline", "--trace-block-size", 512, "--report-json", path]
        process = measure([python, "-m", "dynamo.replay", *replay, *cluster], OFFLINE)
        outcome = json.loads(path.read_text())
    return outcome["completed_requests"] / (outcome["wall_time_ms"] / 1000), process


def run_cascade(trace: Path) -> tuple[float, Finished]:
    cluster = ["--model", "llama3-70b", "--hardware", "gb200", "--instances", 4]
    process = measure([*CASCADE_RUN, "--trace", trace, *cluster, "--policy", "cascade", "--json"])
    (summary,) = json.loads(process.stdout)
    return summary["completed"] / summary["engine_cpu_s"], process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation trace")
    parser.add_argument("--environment", type=Path, default=Path(__file__).parent / ".dynamo", help="for Dynamo")
    arguments = parser.parse_args()
    python = install_dynamo(arguments.environment)
    warm_up()
    rounds = [(run_cascade(arguments.trace), run_dynamo(python, arguments.trace)) for _ in range(REPEATS)]
    ours, theirs = (
        [median(column) for column in zip(*((rate, run.wall_s, run.cpu_s) for rate, run in runs), strict=True)]
        for runs in zip(*rounds, strict=True)
    )
    for name, (rate, wall_s, cpu_s) in (("Cascade", ours), ("Dynamo", theirs)):
        report(f"{name}, engine", rate, "req/s")
        report(f"{name}, whole process", wall_s, "s")
        report(f"{name}, whole process", cpu_s, "CPU s")
    report("engines", ours[0] / theirs[0], "×", at_least=30)
    report("whole processes, by wall time", theirs[1] / ours[1], "×", at_least=3)
    report("whole processes, by CPU time", theirs[2] / ours[2], "×", at_least=3)


if __name__ == "__main__":
    main()
