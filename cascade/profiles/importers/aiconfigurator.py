"""A profile from the kernel tables of NVIDIA's AIConfigurator, and of AISimulate for all but dense layers."""

import importlib.metadata
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic import ValidationError

from cascade import catalog, locations, storage
from cascade.errors import CascadeError, CascadeWarning
from cascade.profiles.hardware import (
    AttentionFit,
    AttentionTable,
    Collective,
    Coverage,
    GemmTable,
    HardwareProfile,
    KernelFigures,
    save_profile,
)
from cascade.profiles.importers import aisimulate
from cascade.profiles.importers.kernel_tables import (
    LARGEST_DECODE_BATCH,
    PRECISIONS,
    SHORTEST_CONTEXT,
    System,
    collectives,
    read_table,
)
from cascade.profiles.importers.measurements import fit_relative, rounded
from cascade.profiles.step_times import Floats, along

_VLLM_VERSION = "0.24.0"
# A product takes the same time for any number of tokens within a tile, so the median of a tile's measurements is free
# of the stalls that hit single ones: on B200, up to 20 µs on a 10 µs kernel.
_TILE_TOKENS = 32
# Both sides of 128 and 256 stay, because a kernel's time jumps where it needs one more tile.
_TOKENS = [32, 64, 128, 129, 192, 256, 257, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192, 16384]
_NARROWEST = 256
_ATTENTION_SHAPE = ("window_size", "kv_cache_dtype", "head_dim", "num_heads", "num_key_value_heads")


def import_system(name: str) -> HardwareProfile:
    """A system of the installed package, by its name there or by a shipped profile's."""
    recipes = catalog.shipped("systems")
    recipe = recipes.get(name) or next((each for each in recipes.values() if each["system"] == name), {"system": name})
    if not (system := _installed("aiconfigurator-core", "aiconfigurator_core", recipe["system"], _VLLM_VERSION)):
        raise CascadeError(
            f"{name} is not a file or a shipped profile, and AIConfigurator's tables are not installed. "
            'Run: pip install "cascade-serving[profiles]"'
        )
    systems = sorted(folder.parent.name for folder in system.path.parent.glob("*/gemm"))
    if recipe["system"] not in systems:
        raise CascadeError(f"{name} is not a file, nor a system with tables. AIConfigurator has {', '.join(systems)}.")
    newer = _installed("aisimulate", "aisimulate_core", recipe["system"], aisimulate.VLLM_VERSION)
    if not newer:
        message = f"This profile is for dense models only. For the others, first run: {aisimulate.INSTALL}"
        warnings.warn(message, CascadeWarning, stacklevel=2)
    return _Tables(system, newer).profile(name, recipe)


def import_folder(folder: Path) -> HardwareProfile:
    """A system's folder, `systems/data/SYSTEM`, with its data sheet at `systems/SYSTEM.yaml`."""
    path = folder.resolve()
    # AIConfigurator's own tables of experts and MLA are of older kernels, which are far slower.
    newer = System(path, "AISimulate", aisimulate.VLLM_VERSION) if "aisimulate_core" in path.parts else None
    return _Tables(System(path, "AIConfigurator", _VLLM_VERSION), newer).profile(path.name, {})


def _installed(distribution: str, package: str, system: str, vllm_version: str) -> System | None:
    try:
        found = importlib.metadata.distribution(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
    data = Path(str(found.locate_file(f"{package}/systems/data")))
    return System(data / system, f"{distribution} {found.version}", vllm_version)


class _Tables:
    def __init__(self, system: System, newer: System | None) -> None:
        self._system, self._newer = system, newer

    def profile(self, name: str, recipe: dict[str, Any]) -> HardwareProfile:
        system = self._system
        packages = " and ".join(each.package for each in (system, self._newer) if each)
        try:
            folder = system.find("comm", "custom_allreduce")
            all_reduce = self._all_reduce(folder, "measured") if folder else {}
            for gpus, other in recipe.get("all_reduce_from", {}).items():
                kind = "measured" if other.startswith(f"{system.path.name}/") else "assumed"
                all_reduce[gpus] = self._all_reduce(system.path.parent / other, kind)[gpus]
            gemm = self._gemm(self._folder("gemm", "gemm"))
            attention, sequences, context_tokens = self._attention(self._folder("attention", "context_attention"))
            profile = HardwareProfile(
                name=name,
                credit=f"Derived from {packages}, copyright NVIDIA Corporation, under the Apache License 2.0.",
                figures=KernelFigures.usual_but_for(self._sheet_figures() | recipe.get("figures", {})),
                gemm=gemm,
                attention=attention,
                all_reduce=all_reduce,
                coverage=Coverage(batch_tokens=gemm.tokens[-1], sequences=sequences, context_tokens=context_tokens),
            )
            return _with_newer_tables(profile, self._newer, recipe) if self._newer else profile
        except ValidationError as error:
            raise CascadeError(f"{system.path} is incomplete: {storage.describe_invalid(error)}") from None

    def _gemm(self, folder: Path) -> GemmTable:
        rows = _products(folder)
        tokens, widths = (rows[axis].unique().sort().to_list() for axis in "mn")
        grids = {
            precision: _full_grid(measured, tokens, widths)
            for dtype, precision in PRECISIONS.items()
            if len(measured := rows.filter(gemm_dtype=dtype))
        }
        source = f"{self._system.source(folder)}, as the median of each tile of {_TILE_TOKENS} tokens"
        return GemmTable(kind="measured", source=source, tokens=tokens, widths=widths, latency_us=grids)

    def _attention(self, folder: Path) -> tuple[AttentionTable, int, int]:
        """With the largest batch of decodes, and the longest prompt, that it rests on."""
        tokens, context, batch = pl.col("isl"), pl.col("step"), pl.col("batch_size")
        columns = (*_ATTENTION_SHAPE, "batch_size", "isl", "step")
        prefill = read_table(folder, "context_attention", *columns).filter(batch == 1, tokens >= SHORTEST_CONTEXT)
        decode = read_table(folder, "generation_attention", *columns).filter(
            batch <= LARGEST_DECODE_BATCH, context >= SHORTEST_CONTEXT
        )
        if prefill.is_empty() or decode.is_empty():
            raise CascadeError(f"{folder} lacks the times of lone prompts, or of decodes.")
        table = AttentionTable(
            kind="measured",
            source=f"{self._system.source(folder)}, fitted by least squares on relative error",
            prefill=_fit_attention(prefill.with_columns(items=tokens, pairs=tokens * tokens / 2)),
            decode=_fit_attention(decode.with_columns(items=batch, pairs=batch * context)),
        )
        return table, decode.select(batch.max()).item(), prefill.select(tokens.max()).item()

    def _all_reduce(self, folder: Path, kind: str) -> dict[int, Collective]:
        rows = read_table(folder, "custom_allreduce", "backend", "num_gpus", "message_size")
        rows = rows.filter(backend="vllm_graph" if "vllm_graph" in rows["backend"] else "vllm_eager")
        return collectives(rows, kind, self._system.source(folder))

    def _sheet_figures(self) -> dict[str, Any]:
        path = self._system.path.parent.parent / f"{self._system.path.name}.yaml"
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
        source = f"{self._system.package}: {path.name}"
        return {name: {"value": value, "kind": kind, "source": source} for name, (value, kind) in figures.items()}

    def _folder(self, family: str, kernel: str) -> Path:
        if not (folder := self._system.find(family, kernel)):
            raise CascadeError(
                f"{self._system.path / family} has no {kernel}_perf.parquet that was measured under vLLM."
            )
        return folder


def _with_newer_tables(profile: HardwareProfile, system: System, recipe: dict[str, Any]) -> HardwareProfile:
    gemm, folder = profile.gemm, system.find("gemm", "gemm")
    # Older tables of these products time their launches, and are over ten times too slow.
    if folder and folder.name == system.vllm_version and len(rows := _products(folder).filter(gemm_dtype="fp8_block")):
        grids = {**gemm.latency_us, "fp8_block": _full_grid(rows, gemm.tokens, gemm.widths)}
        source = f"{gemm.source}; fp8_block from {system.source(folder)}"
        gemm = gemm.model_copy(update={"latency_us": grids, "source": source})
    rack = system._replace(path=system.path.with_name(recipe["rack_from"])) if "rack_from" in recipe else None
    tables = aisimulate.tables_of(system, gemm, rack)
    if "attention_from" in recipe:
        other = import_system(recipe["attention_from"])
        by_arithmetic = other.gemm.multiplications_per_s("bf16") / gemm.multiplications_per_s("bf16")
        by_bandwidth = other.figures.hbm_gb_per_s.value / profile.figures.hbm_gb_per_s.value
        for kind in ("latent", "recurrent"):
            tables[kind] = aisimulate.borrowed(getattr(other, kind), by_arithmetic, by_bandwidth)
    return profile.model_copy(update={"gemm": gemm, **tables})


def _products(folder: Path) -> pl.DataFrame:
    rows = read_table(folder, "gemm", "gemm_dtype", "m", "n", "k").filter(pl.min_horizontal("n", "k") >= _NARROWEST)
    tile = (pl.col("m") - 1) // _TILE_TOKENS
    return rows.with_columns(pl.col("us").median().over("gemm_dtype", "n", "k", tile)).filter(
        pl.col("m").is_in(_TOKENS)
    )


def _full_grid(measured: pl.DataFrame, tokens: list[int], widths: list[int]) -> Any:
    """By n, k and tokens. A shape that was not measured lies between its neighbours, or grows with its width."""
    axes = {"n": widths, "k": widths, "m": tokens}
    on_grid = measured.filter(pl.col(axis).is_in(knots) for axis, knots in axes.items())
    grid = np.full((len(widths), len(widths), len(tokens)), np.nan)
    grid[tuple(np.searchsorted(knots, on_grid[axis].to_numpy()) for axis, knots in axes.items())] = on_grid["us"]
    for axis, knots in enumerate(axes.values()):
        grid = np.apply_along_axis(_without_gaps, axis, grid, np.array(knots))
    return np.vectorize(rounded)(grid).tolist()


def _without_gaps(times: Floats, knots: Any) -> Floats:
    is_known = ~np.isnan(times)
    return along(knots, knots[is_known], times[is_known]) if is_known.any() else times


def _fit_attention(rows: pl.DataFrame) -> list[AttentionFit]:
    rows = rows.filter(pl.col("kv_cache_dtype").is_in(list(PRECISIONS))).sort(*_ATTENTION_SHAPE, "items", "pairs")
    fits = []
    for (window, dtype, head_dim, heads, kv_heads), measured in rows.group_by(_ATTENTION_SHAPE, maintain_order=True):
        items, pairs = measured["items"].to_numpy(), measured["pairs"].to_numpy()
        pairs = np.minimum(pairs, items * window) if window else pairs
        base_us, item_us, pair_us = map(rounded, fit_relative(measured["us"], items, pairs))
        shape = {"kv_dtype": PRECISIONS[dtype], "head_dim": head_dim, "heads": heads, "kv_heads": kv_heads}
        by_pairs = {"context_us": 0.0, "window_us" if window else "context_us": pair_us}
        fits.append(AttentionFit(**shape, window=window, base_us=base_us, item_us=item_us, **by_pairs))
    return fits


if __name__ == "__main__":
    for hardware in catalog.hardware_names():
        save_profile(import_system(hardware), locations.DATA / "hardware" / f"{hardware}.json")
