"""One profile from all of a user's sources: kernel times from one, and figures from the rest."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from cascade import catalog, storage
from cascade.errors import CascadeError, unknown_name
from cascade.profiles.deployment import load_profile
from cascade.profiles.hardware import HardwareProfile
from cascade.profiles.importers import aiconfigurator, layer_tables
from cascade.profiles.importers.links import Benchmark, read_benchmark
from cascade.profiles.layers import LayerProfile, MeasuredDeployment
from cascade.profiles.server import ServerProfile
from cascade.scenario import Scenario


class Imported(NamedTuple):
    profile: HardwareProfile | LayerProfile
    notes: list[str]  # what was inferred


def import_profile(
    sources: Sequence[str], deployment: Mapping[str, Any], figures: Mapping[str, float], existing: Path | None = None
) -> Imported:
    """`deployment` holds those of a MeasuredDeployment's fields that the user gave.

    Benchmarks alone amend the `existing` profile, or else the shipped one for their GPU.
    """
    read = {source: read_benchmark(Path(source)) if os.path.isfile(source) else None for source in sources}  # noqa: PTH113
    benchmarks = [benchmark for benchmark in read.values() if benchmark]
    of_kernels, notes = [source for source, benchmark in read.items() if not benchmark], []
    for source in filter(os.path.isfile, of_kernels):
        if "format_version" not in storage.read_json_object(source):
            raise CascadeError(f"{source} is not a profile, nor the output of nvbandwidth or fio.")
    if len(of_kernels) > 1:
        raise CascadeError(f"Both {of_kernels[0]} and {of_kernels[1]} would give the kernel times. Name one of them.")
    if not of_kernels:
        named = next(filter(None, map(_gpu_of, benchmarks)), Scenario.model_fields["hardware"].default)
        of_kernels = [str(existing or named)]
        notes.append(f"The rest is from {of_kernels[0]}. For other kernel times, name their source too.")
    profile = _kernel_times(of_kernels[0], deployment, notes)

    changes: dict[str, Any] = {}
    for benchmark in benchmarks:
        changes |= _figures_for(profile, benchmark)
    for name, value in figures.items():
        if name not in type(profile.figures).model_fields:
            raise unknown_name("figure", name, type(profile.figures).model_fields)
        changes[name] = {"value": value, "kind": "spec", "source": "given on import"}
    try:
        changed = type(profile.figures)(**(dict(profile.figures) | changes))
    except ValidationError as error:
        raise CascadeError(storage.describe_invalid(error)) from None
    if changed.hbm_gb.kind == "assumed":
        notes.append(f"The GPU's memory is assumed to be {changed.hbm_gb.value:g} GB. Give it with --figure hbm_gb=GB.")
    return Imported(profile.model_copy(update={"figures": changed}), notes)


def has_layer_tables(folder: Path) -> bool:
    return any((folder / name).exists() for name in layer_tables.FILES)


def _kernel_times(source: str, deployment: Mapping[str, Any], notes: list[str]) -> HardwareProfile | LayerProfile:
    path = storage.expanded(source)
    if source not in catalog.hardware_names():
        if has_layer_tables(path):
            return layer_tables.import_layers(path, _measured_deployment(path, deployment, notes))
        if (path / "gemm").is_dir():
            return aiconfigurator.import_folder(path)
        if path.is_dir():
            raise CascadeError(
                f"{source} has neither {', '.join(layer_tables.FILES)}, nor the gemm folder of a system of "
                "AIConfigurator, as in systems/data/h100_sxm."
            )
        if not catalog.is_path(source):
            return aiconfigurator.import_system(source)
    if isinstance(profile := load_profile(source), ServerProfile):
        raise CascadeError(
            f"{source} is a calibrated server's profile, whose speeds were measured end to end, so it cannot be "
            "amended. Run `cascade live calibrate` again instead."
        )
    return profile


def _measured_deployment(folder: Path, given: Mapping[str, Any], notes: list[str]) -> MeasuredDeployment:
    if "model" not in given:
        raise CascadeError(f"{folder} holds the times of one model's layers. Say which with --model.")
    named = layer_tables.tensor_parallel_in_name(folder)
    usual = {"tensor_parallel": named or 1, "weights": "bf16", "kv_dtype": "bf16"}
    checked = Scenario(**{**usual, **given})
    if named not in (None, checked.tensor_parallel):
        raise CascadeError(
            f"The name of {folder} says that it was measured at TP{named}, not TP{checked.tensor_parallel}. "
            "Correct --tensor-parallel, or rename the folder."
        )
    if taken := [f"--{name.replace('_', '-')} {value}" for name, value in usual.items() if name not in given]:
        notes.append(f"The tables are taken as measured with {' '.join(taken)}.")
    fields = {name: getattr(checked, name) for name in MeasuredDeployment.model_fields}
    if checked.model not in catalog.model_names() and not catalog.is_hub_id(
        checked.model
    ):  # so that the profile works from any folder
        fields["model"] = str(storage.expanded(checked.model).resolve())
    return MeasuredDeployment(**fields)


def _gpu_of(benchmark: Benchmark) -> str | None:
    words = re.findall(r"[a-z0-9]+", benchmark.gpu.lower())
    return next((name for name in catalog.hardware_names() if name in words), None)


def _figures_for(profile: HardwareProfile | LayerProfile, benchmark: Benchmark) -> dict[str, Any]:
    gpu = _gpu_of(benchmark)
    if gpu and isinstance(profile, HardwareProfile) and gpu != profile.name.partition("_")[0]:
        raise CascadeError(f"{benchmark.path} was measured on {gpu}, and the kernel times on {profile.name}.")
    figures = {name: figure for name, figure in benchmark.figures.items() if hasattr(profile.figures, name)}
    if not figures:
        raise CascadeError(
            f"{benchmark.path} has only speeds between GPUs, and {profile.name} has its all-reduce times."
        )
    return figures
