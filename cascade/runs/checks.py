"""One source of measurements beside its simulation, and how far apart they are."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import polars as pl

METRICS = ("ttft", "tpot")

# What a plain vLLM server is, whatever else is said of it.
ONE_VLLM = {"instances": 1, "policy": "fcfs", "dram_gb": 0, "nvme_gb": 0}


class Check(NamedTuple):
    name: str
    kind: Literal["points", "requests"]  # what a row is: a whole benchmark's means, or one request
    rows: pl.DataFrame  # with `measured_` and `simulated_`, `ttft_s` and `tpot_s`
    notes: list[str]

    @property
    def summary(self) -> dict[str, Any]:
        figures = {name: value for metric in METRICS for name, value in errors(self.rows, metric).items()}
        return {"name": self.name, "kind": self.kind, "rows": len(self.rows), **figures, "notes": self.notes}


def errors(rows: pl.DataFrame, metric: str) -> dict[str, float | None]:
    """Errors are simulated ÷ measured − 1: of the mean and the p99, and of single rows, signed or in size."""
    measured, simulated = pl.col(f"measured_{metric}_s"), pl.col(f"simulated_{metric}_s")
    figures: dict[str, pl.Expr] = {}
    for name, of in (("mean", pl.Expr.mean), ("p99", lambda column: column.quantile(0.99, "linear"))):
        figures |= {
            f"measured_{metric}_{name}_s": of(measured),
            f"simulated_{metric}_{name}_s": of(simulated),
            f"{metric}_{name}_error": of(simulated) / of(measured) - 1,
        }
    each = simulated / measured - 1
    figures |= {
        f"{metric}_median_signed_error": each.median(),
        f"{metric}_median_absolute_error": each.abs().median(),
        f"{metric}_p90_absolute_error": each.abs().quantile(0.9, "linear"),
    }
    return rows.filter(measured > 0, simulated > 0).select(**figures).row(0, named=True)


def taken_as(usual: Mapping[str, Any], known: Mapping[str, Any]) -> list[str]:
    """A note on the usual settings that had to stand in, if any did."""
    taken = ", ".join(f"{name} {value}" for name, value in usual.items() if name not in known)
    return [f"Not recorded, and so assumed: {taken}."] if taken else []
