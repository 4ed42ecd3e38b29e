"""A profile from the kernel tables of NVIDIA's AIConfigurator."""

import importlib.metadata
import re
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic import ValidationError

from cascade import catalog, locations, storage
from cascade.errors import CascadeError
from cascade.profiles.hardware import (
    AllReduceTable,
    AttentionFit,
    AttentionTable,
    Coverage,
    GemmTable,
    HardwareProfile,
    KernelFigures,
    save_profile,
)
from cascade.profiles.importers.measurements import fit_relative, rounded
from cascade.profiles.step_times import Floats, along

_VLLM_VERSION = "0.24.0"  # where a system lacks it, the newest
_PRECISIONS = {"nvfp4": "nvfp4", "fp8": "fp8", "bfloat16": "bf16"}
# A product takes the same time for any number of tokens within a tile, so the median of a tile's measurements is free
# of the stalls that hit single ones: on B200, up to 20 µs on a 10 µs kernel.
_TILE_TOKENS = 32
# Both sides of 128 and 256 stay, because a kernel's time jumps where it needs one more tile.
_TOKENS = [32, 64, 128, 129, 192, 256, 257, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192, 16384]
_NARROWEST = 256
_LARGEST_DECODE_BATCH = 512
_SHORTEST_CONTEXT = 127
_ATTENTION_SHAPE = ("kv_cache_dtype", "head_dim", "num_heads", "num_key_value_heads")


def import_system(name: str) -> HardwareProfile:
    """A system of the installed package, by its name there or by a shipped profile's."""
    try:
        package = importlib.metadata.distribution("aiconfigurator-core")
    except importlib.metadata.PackageNotFoundError:
        raise CascadeError(
            f"{name} is not a file or a shipped profile, and AIConfigurator's tables are not installed. "
            'Run: pip install "cascade-serving[profiles]"'
        ) from None
    data = Path(str(package.locate_file("aiconfigurator_core/systems/data")))
    recipes = catalog.shipped("systems")
    recipe = recipes.get(name) or next((each for each in recipes.values() if each["system"] == name), {"system": name})
    systems = sorted(folder.parent.name for folder in data.glob("*/gemm"))
    if recipe["system"] not in systems:
        raise CascadeError(f"{name} is not a file, nor a system with tables. AIConfigurator has {', '.join(systems)}.")
    return _Tables(data / recipe["system"], f"aiconfigurator-core {package.version}").profile(name, recipe)


def import_folder(folder: Path) -> HardwareProfile:
    """A system's folder, `systems/data/SYSTEM`, with its data sheet at `systems/SYSTEM.yaml`."""
    return _Tables(folder.resolve(), "AIConfigurator").profile(folder.resolve().name, {})


class _Tables:
    def __init__(self, system: Path, package: str) -> None:
        self._system, self._package = system, package

    def profile(self, name: str, recipe: dict[str, Any]) -> HardwareProfile:
        try:
            all_reduce = self._all_reduce(self._folder("comm"), "measured") if self._versions("comm") else {}
            for gpus, folder in recipe.get("all_reduce_from", {}).items():
                all_reduce[gpus] = self._all_reduce(self._system.parent / folder, "assumed")[gpus]
            gemm = self._gemm(self._folder("gemm"))
            attention, sequences, context_tokens = self._attention(self._folder("attention"))
            return HardwareProfile(
                name=name,
                credit=f"Derived from {self._package}, copyright NVIDIA Corporation, under the Apache License 2.0.",
                figures=KernelFigures.usual_but_for(self._sheet_figures() | recipe.get("figures", {})),
                gemm=gemm,
                attention=attention,
                all_reduce=all_reduce,
                coverage=Coverage(batch_tokens=gemm.tokens[-1], sequences=sequences, context_tokens=context_tokens),
            )
        except ValidationError as error:
            raise CascadeError(f"{self._system} is incomplete: {storage.describe_invalid(error)}") from None

    def _gemm(self, folder: Path) -> GemmTable:
        rows = _read(folder, "gemm", "gemm_dtype", "m", "n", "k").filter(pl.min_horizontal("n", "k") >= _NARROWEST)
        tile = (pl.col("m") - 1) // _TILE_TOKENS
        rows = rows.with_columns(pl.col("us").median().over("gemm_dtype", "n", "k", tile)).filter(
            pl.col("m").is_in(_TOKENS)
        )
        tokens, widths = (rows[axis].unique().sort().to_list() for axis in "mn")
        grids = {
            precision: np.vectorize(rounded)(_full_grid(measured, tokens, widths)).tolist()
            for dtype, precision in _PRECISIONS.items()
            if len(measured := rows.filter(gemm_dtype=dtype))
        }
        source = f"{self._source(folder)}, as the median of each tile of {_TILE_TOKENS} tokens"
        return GemmTable(kind="measured", source=source, tokens=tokens, widths=widths, latency_us=grids)

    def _attention(self, folder: Path) -> tuple[AttentionTable, int, int]:
        """With the largest batch of decodes, and the longest prompt, that it rests on."""
        tokens, context, batch = pl.col("isl"), pl.col("step"), pl.col("batch_size")
        columns = (*_ATTENTION_SHAPE, "batch_size", "isl", "step")
        prefill = _read(folder, "context_attention", *columns).filter(batch == 1, tokens >= _SHORTEST_CONTEXT)
        decode = _read(folder, "generation_attention", *columns).filter(
            batch <= _LARGEST_DECODE_BATCH, context >= _SHORTEST_CONTEXT
        )
        if prefill.is_empty() or decode.is_empty():
            raise CascadeError(f"{folder} lacks the times of lone prompts, or of decodes.")
        table = AttentionTable(
            kind="measured",
            source=f"{self._source(folder)}, fitted by least squares on relative error",
            prefill=_fit_attention(prefill.with_columns(items=tokens, pairs=tokens * tokens / 2)),
            decode=_fit_attention(decode.with_columns(items=batch, pairs=batch * context)),
        )
        return table, decode.select(batch.max()).item(), prefill.select(tokens.max()).item()

    def _all_reduce(self, folder: Path, kind: str) -> dict[int, AllReduceTable]:
        rows = _read(folder, "custom_allreduce", "backend", "num_gpus", "message_size")
        rows = rows.filter(backend="vllm_graph" if "vllm_graph" in rows["backend"] else "vllm_eager")
        return {
            gpus: AllReduceTable(
                kind=kind,
                source=self._source(folder),
                elements=curve["message_size"].to_list(),
                latency_us=[rounded(time) for time in curve["us"]],
            )
            for (gpus,), curve in rows.sort("num_gpus", "message_size").group_by("num_gpus", maintain_order=True)
        }

    def _sheet_figures(self) -> dict[str, Any]:
        path = self._system.parent.parent / f"{self._system.name}.yaml"
        text = storage.read_text(path)
        try:
            sheet = storage.parse_yaml(text)
            gpu, node, misc = sheet["gpu"], sheet["node"], sheet["misc"]
            figures = {
                "gpus_per_node": (node["num_gpus_per_node"], "spec"),
                "hbm_gb": (gpu["mem_capacity"] / 1e9, "spec"),
                "hbm_gb_per_s": (gpu["mem_bw"] / 1e9, "spec"),
                "dram_gb_per_s_per_gpu": (node["pcie_bw"] / 1e9, "spec"),
                "remote_gb_per_s_per_gpu": (node["inter_node_bw"] / 1e9, "spec"),
                "hbm_reserved_gb": ((misc["other_mem"] + max(misc["nccl_mem"].values())) / 1e9, "assumed"),
                "elementwise_efficiency": (gpu["mem_bw_empirical_scaling_factor"], "assumed"),
                "elementwise_overhead_s": (gpu["mem_empirical_constant_latency"], "assumed"),
            }
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            cause = f"It has no {error.args[0]}." if isinstance(error, KeyError) else error
            raise CascadeError(f"{path} is not a system's whole data sheet. {cause}") from None
        source = f"{self._package}: {path.name}"
        return {name: {"value": value, "kind": kind, "source": source} for name, (value, kind) in figures.items()}

    def _versions(self, kernel: str) -> list[Path]:
        return [folder for folder in (self._system / kernel / "vllm").glob("*") if folder.is_dir()]

    def _folder(self, kernel: str) -> Path:
        if not (versions := self._versions(kernel)):
            raise CascadeError(f"{self._system / kernel} has no tables that were measured under vLLM.")
        return max(versions, key=lambda path: (path.name == _VLLM_VERSION, *map(int, re.findall(r"\d+", path.name))))

    def _source(self, folder: Path) -> str:
        return f"{self._package}: {folder.relative_to(self._system.parent).as_posix()}"


def _read(folder: Path, kernel: str, *columns: str) -> pl.DataFrame:
    path = folder / f"{kernel}_perf.parquet"
    try:
        rows = pl.read_parquet(storage.read_bytes(path))
        # Windowed attention is up to ten times faster, and no modelled architecture uses it.
        rows = rows.filter(window_size=0) if "window_size" in rows.columns else rows
        return rows.select(*columns, us=pl.col("latency") * 1000).filter(pl.col("us") > 0)
    except pl.exceptions.PolarsError as error:
        raise CascadeError(f"{path} is not a whole table of {kernel} times: {str(error).splitlines()[0]}") from None


def _full_grid(measured: pl.DataFrame, tokens: list[int], widths: list[int]) -> Floats:
    """By n, k and tokens. A shape that was not measured lies between its neighbours, or grows with its width."""
    on_grid = measured.filter(pl.col("k").is_in(widths))
    grid = np.full((len(widths), len(widths), len(tokens)), np.nan)
    axes = {"n": widths, "k": widths, "m": tokens}
    grid[tuple(np.searchsorted(knots, on_grid[axis].to_numpy()) for axis, knots in axes.items())] = on_grid["us"]
    for axis, knots in enumerate(axes.values()):
        grid = np.apply_along_axis(_without_gaps, axis, grid, np.array(knots))
    return grid


def _without_gaps(times: Floats, knots: Any) -> Floats:
    is_known = ~np.isnan(times)
    return along(knots, knots[is_known], times[is_known]) if is_known.any() else times


def _fit_attention(rows: pl.DataFrame) -> list[AttentionFit]:
    known = pl.col("head_dim") <= 256, pl.col("kv_cache_dtype").is_in(list(_PRECISIONS))
    rows = rows.filter(*known).sort(*_ATTENTION_SHAPE, "items", "pairs")
    fits = []
    for (dtype, head_dim, heads, kv_heads), measured in rows.group_by(_ATTENTION_SHAPE, maintain_order=True):
        base_us, item_us, context_us = map(rounded, fit_relative(measured["us"], measured["items"], measured["pairs"]))
        shape = {"kv_dtype": _PRECISIONS[dtype], "head_dim": head_dim, "heads": heads, "kv_heads": kv_heads}
        fits.append(AttentionFit(**shape, base_us=base_us, item_us=item_us, context_us=context_us))
    return fits


if __name__ == "__main__":
    for hardware in catalog.hardware_names():
        save_profile(import_system(hardware), locations.DATA / "hardware" / f"{hardware}.json")
