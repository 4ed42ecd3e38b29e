"""Cascade and NVIDIA's AISimulate on the Mooncake trace, taking turns in one run."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from measuring import CASCADE_RUN, REPEATS, Finished, measure, report

AISIMULATE = "aisimulate==0.13.0.dev202610270000000085"
MODEL, INSTANCES, WIDTH, CHUNK, BATCH = "meta-llama/Meta-Llama-3.1-70B", 4, 4, 512, 128
WITH_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}  # as an installed package has
OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}


def install(environment: Path) -> Path:
    if not environment.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin" / "python", "-m", "pip", "install", "--quiet", AISIMULATE], check=True)
    return environment / "bin" / "aisimulate"


def run_aisimulate(program: Path, trace: Path) -> tuple[float, Finished]:
    """Requests a second of the replay alone, as it reports them, and the whole process."""
    source = {"type": "trace", "paths": [str(trace.absolute())], "format": "mooncake", "block_size": 512}
    worker = {
        "parallelism": {"replicas": INSTANCES, "tensor": WIDTH},
        "scheduler": {"max_batched_tokens": CHUNK, "max_sequences": BATCH},
    }
    config = {
        "traffic": {"source": source, "load": {"type": "trace_timestamps"}},
        "engine": {"model": MODEL, "hardware": "gb200", "backend": "vllm", "workers": {"aggregated": worker}},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(json.dumps(config))
        process = measure([program, "predict", "-c", "config.yaml", "--output-dir", "out"], OFFLINE, Path(folder))
        outcome = json.loads(Path(folder, "out", "prediction.json").read_text())
    outcome = outcome.get("summary", outcome)
    return outcome["completed_requests"] / (outcome["wall_time_ms"] / 1000), process


def run_cascade(trace: Path) -> tuple[float, Finished]:
    cluster = ["--model", MODEL, "--hardware", "gb200", "--instances", INSTANCES, "--tensor-parallel", WIDTH]
    cluster += ["--chunk-size", CHUNK, "--max-batch-size", BATCH, "--weights", "bf16", "--kv-dtype", "bf16"]
    cluster += ["--dram-gb", 0, "--nvme-gb", 0]  # as in AISimulate
    process = measure([*CASCADE_RUN, "--trace", trace, *cluster, "--policy", "cascade", "--json"], WITH_BYTECODE)
    (summary,) = json.loads(process.stdout)
    return summary["completed"] / summary["engine_cpu_s"], process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation trace")
    parser.add_argument("--environment", type=Path, default=Path(__file__).parent / ".aisimulate", help="for it")
    arguments = parser.parse_args()
    program = install(arguments.environment)
    run_cascade(arguments.trace)
    rounds = [(run_cascade(arguments.trace), run_aisimulate(program, arguments.trace)) for _ in range(REPEATS)]
    ours, theirs = (
        [median(column) for column in zip(*((rate, run.wall_s, run.cpu_s) for rate, run in runs), strict=True)]
        for runs in zip(*rounds, strict=True)
    )
    for name, (rate, wall_s, cpu_s) in (("Cascade", ours), ("AISimulate", theirs)):
        report(f"{name}, engine", rate, "req/s")
        report(f"{name}, whole process", wall_s, "s")
        report(f"{name}, whole process", cpu_s, "CPU s")
    report("engines", ours[0] / theirs[0], "×", at_least=100)
    report("whole processes, by wall time", theirs[1] / ours[1], "×", at_least=20)
    report("whole processes, by CPU time", theirs[2] / ours[2], "×", at_least=20)


if __name__ == "__main__":
    main()
