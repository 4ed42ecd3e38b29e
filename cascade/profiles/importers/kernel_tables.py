"""Finding and reading the Parquet tables of one system, as NVIDIA's AIConfigurator and AISimulate lay them out."""

import re
from pathlib import Path
from typing import NamedTuple

import polars as pl

from cascade import storage
from cascade.errors import CascadeError
from cascade.profiles.hardware import Collective
from cascade.profiles.importers.measurements import rounded

PRECISIONS = {"nvfp4": "nvfp4", "fp8": "fp8", "bfloat16": "bf16"}
LARGEST_DECODE_BATCH = 512
SHORTEST_CONTEXT = 127


class System(NamedTuple):
    path: Path
    package: str
    vllm_version: str  # where a family of kernels lacks it, the newest

    def find(self, family: str, kernel: str, framework: str = "vllm") -> Path | None:
        """The folder of the version to use."""
        folders = [table.parent for table in (self.path / family / framework).glob(f"*/{kernel}_perf.parquet")]
        return max(folders, key=lambda folder: (folder.name == self.vllm_version, *version_of(folder)), default=None)

    def source(self, folder: Path) -> str:
        return f"{self.package}: {folder.relative_to(self.path.parent).as_posix()}"


def version_of(folder: Path) -> list[int]:
    return list(map(int, re.findall(r"\d+", folder.name)))


def read_table(folder: Path, kernel: str, *columns: str) -> pl.DataFrame:
    """Those columns, and the latency as `us`. A table without windows has them as 0."""
    path = folder / f"{kernel}_perf.parquet"
    try:
        rows = pl.read_parquet(storage.read_bytes(path))
        rows = rows if "window_size" in rows.columns else rows.with_columns(window_size=0)
        return rows.select(*columns, us=pl.col("latency") * 1000).filter(pl.col("us") > 0)
    except pl.exceptions.PolarsError as error:
        raise CascadeError(f"{path} is not a whole table of {kernel} times: {str(error).splitlines()[0]}") from None


def collectives(rows: pl.DataFrame, kind: str, source: str) -> dict[int, Collective]:
    """From rows of `num_gpus`, `message_size` and `us`."""
    return {
        gpus: Collective(
            kind=kind,
            source=source,
            elements=curve["message_size"].to_list(),
            latency_us=[rounded(time) for time in curve["us"]],
        )
        for (gpus,), curve in rows.sort("num_gpus", "message_size").group_by("num_gpus", maintain_order=True)
    }
