"""`cascade plan` on the Mooncake trace: its time against one `cascade run`, and its cost against enumeration."""

import argparse
import itertools
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path
from statistics import median
from typing import Any

from measuring import CASCADE_RUN, REPEATS, measure, report, warm_up

import cascade
from cascade.cache import cache_root
from cascade.catalog import ROUTERS
from cascade.runs.batch import run_or_raise
from cascade.runs.planning.space import Space
from cascade.runs.rules import SERVICE, shortfall
from cascade.runs.tuning import BATCH_SIZES, CHUNK_SIZES

MODEL, PRICES = "meta-llama/Llama-3.3-70B-Instruct", {"h200": 3.5, "b200": 5.5}
SLO = {"default": {"ttft_s": 10, "tpot_s": 0.05}}
ONE_POOL = {"prefill_instances": 0, "dram_gb": 0, "nvme_gb": 0}
# Each has the fields that are held, and the values of those that are searched.
SPACES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "GPU, parallelism and chunk size": (
        {**ONE_POOL, "max_batch_size": 256, "router": "load-aware", "policy": "fcfs", "load": 2},
        {"hardware": PRICES, "tensor_parallel": (2, 4, 8, 16), "chunk_size": CHUNK_SIZES},
    ),
    "chunk size, batch size and router": (
        {**ONE_POOL, "model": "Qwen/Qwen3-30B-A3B-Instruct-2507", "hardware": "b200", "policy": "cascade", "load": 8}
        | {"tensor_parallel": 1, "attention_dp": 1},
        {"chunk_size": CHUNK_SIZES, "max_batch_size": BATCH_SIZES, "router": ROUTERS},
    ),
    "one pool or two, and tiers": (
        {"hardware": "b200", "tensor_parallel": 4, "chunk_size": 4096, "max_batch_size": 256, "router": "load-aware"}
        | {"decode_router": "least-loaded", "policy": "fcfs", "nvme_gb": 0, "load": 2},
        {"prefill_instances": range(16), "dram_gb": (0, None)},
    ),
}


def time_against_a_run(trace: Path) -> None:
    workload = ["--trace", trace, "--model", MODEL, "--slo", "default=10,0.05"]
    run_s = median(measure([*CASCADE_RUN, *workload, "--hardware", "h200"]).wall_s for _ in range(REPEATS))
    prices = [word for gpu, price in PRICES.items() for word in ("--gpu-hour-price", f"{gpu}={price}")]
    with tempfile.TemporaryDirectory() as folder:  # the compiled engine, and no cached run
        Path(folder, "engine").symlink_to(cache_root() / "engine")
        command = [sys.executable, "-m", "cascade", "plan", *workload, *prices]
        planned = measure(command, {"CASCADE_CACHE_DIR": folder, "COLUMNS": "1000"})
    configurations, simulated = (
        int(each.replace(",", "")) for each in re.findall(r"([\d,]+) (?:config|deployments were)", planned.stdout)
    )
    report("configurations", configurations, "", at_least=1000)
    report("deployments simulated", simulated, "")
    report("cascade run", run_s, "s")
    report("cascade plan", planned.wall_s, "s")
    report("their ratio", planned.wall_s / run_s, "×", at_most=30)
    report("peak memory of the plan", planned.peak_gb, "GB", at_most=2)


def cost_against_enumeration(trace: Path, name: str, held: dict[str, Any], axes: dict[str, Any]) -> None:
    """Every deployment that is cheaper than the plan's is simulated."""
    asked = cascade.Scenario(**{"trace": trace, "model": MODEL, "slo": SLO, **held})
    found = cascade.plan(asked, gpu_hour_price=PRICES, progress=False)
    space, cost = (
        Space(asked, [asked.hardware] if "hardware" in held else list(PRICES), [], PRICES, 0.15, 0),
        found.rows[0]["cost_per_month"],
    )
    cheaper = []
    for values, instances in itertools.product(itertools.product(*axes.values()), range(1, 65)):
        fields = dict(zip(axes, values, strict=True))
        if (fields | held)["chunk_size"] >= (fields | held)["max_batch_size"]:
            one = asked.replace(preset="vllm", remote_restores=False, instances=instances, **fields)
            cheaper += [one] * (space.cost(one) < cost)
    outcomes = run_or_raise(list(map(space.stressed, cheaper)), None)
    passing = [
        one for one, outcome in zip(cheaper, outcomes, strict=True) if not shortfall(outcome["summary"], SERVICE)
    ]
    alone = [
        cascade.simulate(cascade.Scenario(**json.loads(json.dumps(row["scenario"])))).summary for row in found.rows
    ]
    report(f"{name}: cheaper deployments", len(cheaper), "")
    report(
        f"  {found.rows[0]['gpus']} GPUs, against the optimum",
        cost / min(map(space.cost, passing), default=cost),
        "×",
        at_most=1.03,
    )
    report("  rows that fail when run alone", sum(bool(shortfall(each, SERVICE)) for each in alone), "", at_most=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation trace")
    trace = parser.parse_args().trace
    warnings.simplefilter("ignore", cascade.CascadeWarning)
    warm_up()
    time_against_a_run(trace)
    for name, (held, axes) in SPACES.items():
        cost_against_enumeration(trace, name, held, axes)


if __name__ == "__main__":
    main()
