"""What a cached run keeps of its requests. The whole table would take thousands of times the room."""

from typing import Any

import numpy as np
import polars as pl

from cascade.estimator import fill_alone_s
from cascade.experiment import Experiment

PERCENTILES = (*range(1, 100), 99.5, 99.9)
# A millisecond to a day, five bins to a factor of ten. The outer bins take what lies beyond.
TTFT_EDGES_S = np.logspace(-3, 5, 41)


def distributions(experiment: Experiment, requests: pl.DataFrame) -> dict[str, Any]:
    served = requests.select("class", "input_tokens", "ttft_s", "ttft_slo_s", "queue_s", "warmup")
    served = served.filter(~pl.col("warmup"), pl.col("ttft_s").is_not_null())
    tokens, alone_s = served["input_tokens"].to_numpy().copy(), np.empty(len(served))
    fill_alone_s(experiment.new_policy_state(), tokens, np.zeros_like(tokens), alone_s)
    by_class = served.select("class", "ttft_s").partition_by("class", as_dict=True)
    return {
        "queue_s": _percentiles(served["queue_s"].to_numpy()),
        "intrinsic_budget_s": _percentiles(served["ttft_slo_s"].to_numpy() - alone_s),
        "ttft_by_class": {name: _ttft(part["ttft_s"].to_numpy()) for (name,), part in sorted(by_class.items())},
    }


def _ttft(seconds: np.ndarray) -> dict[str, Any]:
    counts, _ = np.histogram(np.clip(seconds, TTFT_EDGES_S[0], TTFT_EDGES_S[-1]), TTFT_EDGES_S)
    p50_s, p99_s = np.percentile(seconds, [50, 99]).tolist()
    return {"counts": counts.tolist(), "p50_s": p50_s, "p99_s": p99_s}


def _percentiles(values: np.ndarray) -> list[float]:
    # Sorting first is several times quicker than selecting so many ranks.
    return [float(f"{value:.5g}") for value in np.percentile(np.sort(values), PERCENTILES)] if len(values) else []
