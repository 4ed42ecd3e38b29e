"""The tables of experts, MLA, sparse and linear attention, and of the exchange of tokens, from NVIDIA's AISimulate."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from cascade.models.shape import Latent
from cascade.models.sources import load_model
from cascade.profiles.hardware import AttentionFit, AttentionTable, Collective, ExpertCurve, ExpertTable, GemmTable
from cascade.profiles.importers.kernel_tables import (
    LARGEST_DECODE_BATCH,
    PRECISIONS,
    SHORTEST_CONTEXT,
    System,
    collectives,
    read_table,
    version_of,
)
from cascade.profiles.importers.measurements import fit_relative, rounded
from cascade.profiles.kernels import gemm_us

VLLM_VERSION = "0.25.0"
INSTALL = "pip install --no-deps aisimulate==0.13.0.dev202610270000000085"

_PRECISIONS = {**PRECISIONS, "fp8_block": "fp8_block", "int4_wo": "int4", "w4a16_mxfp4": "mxfp4"}
# The milder of the two skews that were measured. Real routers are not balanced.
_DISTRIBUTION = "power_law_1.01"
_EXPERT_KEYS = {
    **{"moe_dtype": "precision", "hidden_size": "hidden", "inter_size": "width", "num_experts": "experts"},
    **{"topk": "chosen", "moe_tp_size": "slices", "moe_ep_size": "shares"},
}
_MOST_TOKENS, _MOST_GPUS = 16_384, 64
_DEEPSEEK = {"hidden_size": 7168, "topk": 8, "num_experts": 256}  # the shape that every all-to-all table has
_FITTED = ", fitted by least squares on relative error"


def tables_of(system: System, gemm: GemmTable, rack: System | None) -> dict[str, Any]:
    """The fields of a profile, as far as the system has their tables. `rack` was measured across an NVLink rack."""
    return {
        "experts": _experts(system),
        "latent": _modules(system, "mla", "mla", gemm),
        "sparse": _modules(system, "sparse_attention", "dsa", gemm),
        "recurrent": _recurrent(system),
        "gather_scatter": _gather_scatter(system),
        "all_to_all": _all_to_all_in_rack(rack) if rack else _all_to_all_in_node(system),
    }


def borrowed(table: AttentionTable, by_arithmetic: float, by_bandwidth: float) -> AttentionTable:
    """Another GPU's, by the roofline: prefill takes so many times as long, and decode so many."""

    def scaled(fits: list[AttentionFit], factor: float) -> list[AttentionFit]:
        terms = ("item_us", "context_us", "window_us")
        return [fit.model_copy(update={term: rounded(getattr(fit, term) * factor) for term in terms}) for fit in fits]

    source = f"{table.source}, and scaled by the two GPUs' arithmetic and bandwidth"
    prefill, decode = scaled(table.prefill, by_arithmetic), scaled(table.decode, by_bandwidth)
    return AttentionTable(kind="assumed", source=source, prefill=prefill, decode=decode)


def _experts(system: System) -> ExpertTable | None:
    if not (folder := system.find("moe", "moe")):
        return None
    keys = list(_EXPERT_KEYS.values())
    rows = (
        read_table(folder, "moe", *_EXPERT_KEYS, "distribution", "num_tokens")
        .rename(_EXPERT_KEYS)
        .filter(pl.col("precision").is_in(list(_PRECISIONS)), distribution=_DISTRIBUTION)
        .filter(pl.col("num_tokens") <= _MOST_TOKENS, pl.col("slices") * pl.col("shares") <= _MOST_GPUS)
        .group_by(*keys, "num_tokens")
        .agg(pl.median("us"))
        .sort(*keys, "num_tokens")
    )
    tokens = rows["num_tokens"].unique().sort().to_list()
    curves = [
        ExpertCurve(
            precision=_PRECISIONS[dtype],
            **dict(zip(keys[1:], shape, strict=True)),
            latency_us=[rounded(time) for time in curve["us"]],
        )
        for (dtype, *shape), curve in rows.group_by(keys, maintain_order=True)
        if len(curve) == len(tokens)
    ]
    return ExpertTable(
        kind="measured", source=f"{system.source(folder)}, {_DISTRIBUTION}", tokens=tokens, curves=curves
    )


def _modules(system: System, family: str, kernel: str, gemm: GemmTable) -> AttentionTable | None:
    """A row times a whole module. Less its projections, which any model's shapes give, that leaves the attention."""
    if not (folder := system.find(family, f"{kernel}_context_module")):
        return None
    shape = ("model", "op_name", "kv_cache_dtype", "num_heads")
    batch, length, context = pl.col("batch_size"), pl.col("isl"), pl.col("step")
    prefill, decode = (
        read_table(folder, f"{kernel}_{phase}_module", *shape, "gemm_type", "mla_dtype", "batch_size", "isl", "step")
        .filter(pl.col("gemm_type").replace_strict(_PRECISIONS).is_in(list(gemm.latency_us)), mla_dtype="bfloat16")
        .sort(pl.all())
        for phase in ("context", "generation")
    )
    phases = (
        prefill.filter(batch == 1, length >= SHORTEST_CONTEXT).with_columns(
            items=length, pairs=length * (context + length / 2)
        ),
        decode.filter(batch <= LARGEST_DECODE_BATCH, context >= SHORTEST_CONTEXT).with_columns(
            items=batch, pairs=batch * context
        ),
    )
    prefills, decodes = (
        [_fit_module(rows, gemm) for _, rows in phase.group_by(shape, maintain_order=True)] for phase in phases
    )
    source = f"{system.source(folder)}, less the projections{_FITTED}"
    return AttentionTable(kind="measured", source=source, prefill=prefills, decode=decodes)


def _fit_module(rows: pl.DataFrame, gemm: GemmTable) -> AttentionFit:
    first, items, pairs = rows.row(0, named=True), rows["items"].to_numpy(), rows["pairs"].to_numpy()
    model, heads = load_model(first["model"]), first["num_heads"]
    attention = model.groups[0].attention
    assert isinstance(attention, Latent)
    has_indexer = not first["op_name"].endswith("skip_indexer")
    attention = replace(attention, heads=heads, index_heads=attention.index_heads * has_indexer)
    projections_us = np.zeros(len(rows))
    for dtype in rows["gemm_type"].unique():
        each_us = sum(gemm_us(gemm, _PRECISIONS[dtype], matrix, items) for matrix in attention.matrices(model.hidden))
        projections_us += (rows["gemm_type"] == dtype).to_numpy() * each_us
    terms = {"item_us": items}
    if attention.top_k:
        terms["window_us"] = np.minimum(pairs, items * attention.top_k)
    if attention.index_heads or not attention.top_k:
        terms["context_us"] = pairs
    weights = map(rounded, fit_relative(rows["us"], *terms.values(), known=projections_us))
    return AttentionFit(
        kv_dtype=PRECISIONS[first["kv_cache_dtype"]],
        head_dim=attention.kv_rank + attention.rope_dim,
        heads=heads,
        kv_heads=1,
        window=attention.top_k,
        index_heads=attention.index_heads,
        **{"context_us": 0.0, **dict(zip(("base_us", *terms), weights, strict=True))},
    )


def _recurrent(system: System) -> AttentionTable | None:
    """A layer is two kernels, a convolution and the recurrence."""
    if not (folder := system.find("linear_attention", "gdn")):
        return None
    shape, size = ("head_v_dim", "num_v_heads", "num_k_heads"), ("phase", "batch_size", "num_tokens")
    rows = (
        read_table(folder, "gdn", *shape, *size, "kernel_source")
        .group_by(*shape, *size, is_convolution=pl.col("kernel_source").str.contains("conv"))
        .agg(pl.median("us"))
        .group_by(*shape, *size)
        .agg(pl.sum("us"), kernels=pl.len())
        .filter(kernels=2)
        .sort(*shape, *size)
    )

    def fits(phase: pl.DataFrame) -> list[AttentionFit]:
        found = []
        for (head_dim, heads, key_heads), each in phase.group_by(shape, maintain_order=True):
            base_us, item_us = map(rounded, fit_relative(each["us"], each["num_tokens"]))
            sizes = {"head_dim": head_dim, "heads": heads, "kv_heads": key_heads}
            found.append(AttentionFit(kv_dtype="bf16", **sizes, base_us=base_us, item_us=item_us, context_us=0))
        return found

    return AttentionTable(
        kind="measured",
        source=f"{system.source(folder)}{_FITTED}",
        prefill=fits(rows.filter(pl.col("num_tokens") >= SHORTEST_CONTEXT, phase="context", batch_size=1)),
        decode=fits(rows.filter(pl.col("batch_size") <= LARGEST_DECODE_BATCH, phase="generation")),
    )


def _gather_scatter(system: System) -> dict[int, Collective]:
    """For each number of GPUs, from the newest NCCL that was measured with it."""
    curves: dict[int, Collective] = {}
    for folder in sorted((table.parent for table in system.path.glob("comm/nccl/*/nccl_perf.parquet")), key=version_of):
        rows = read_table(folder, "nccl", "op_name", "nccl_dtype", "num_gpus", "message_size")
        rows = rows.filter(pl.col("op_name").is_in(["all_gather", "reduce_scatter"]), nccl_dtype="half")
        curves |= collectives(_summed(rows, "op_name"), "measured", f"{system.source(folder)}, both ways")
    return dict(sorted(curves.items()))


def _all_to_all_in_node(system: System) -> dict[int, Collective]:
    if not (folder := system.find("comm", "moe_a2a")):
        return {}
    rows = read_table(folder, "moe_a2a", *_DEEPSEEK, "comm_backend", "phase", "ep_size", "num_tokens")
    rows = _by_elements(rows, "ep_size").with_columns(pl.col("us") / 1000)  # this table alone is in µs already
    quicker = pl.concat(_summed(each, "phase") for each in rows.partition_by("comm_backend"))
    quicker = quicker.group_by("num_gpus", "message_size").agg(pl.min("us"))
    return collectives(quicker, "measured", f"{system.source(folder)}, DeepEP's quicker mode, both ways")


def _all_to_all_in_rack(rack: System) -> dict[int, Collective]:
    if not (folder := rack.find("comm", "trtllm_alltoall", "trtllm")):
        return {}
    keys = ("op_name", "kernel_source", "moe_dtype", "moe_ep_size", "num_tokens")
    rows = read_table(folder, "trtllm_alltoall", *_DEEPSEEK, *keys).filter(
        kernel_source="NVLinkTwoSided", moe_dtype="fp8"
    )
    source = f"{rack.source(folder)}, both ways; measured under TensorRT-LLM, not vLLM"
    return collectives(_summed(_by_elements(rows, "moe_ep_size"), "op_name"), "assumed", source)


def _by_elements(rows: pl.DataFrame, gpus: str) -> pl.DataFrame:
    elements = pl.col("num_tokens") * pl.col("topk") * pl.col("hidden_size")
    return rows.filter(**_DEEPSEEK).with_columns(num_gpus=pl.col(gpus), message_size=elements)


def _summed(rows: pl.DataFrame, part: str) -> pl.DataFrame:
    """Over the parts, at the sizes that have them all."""
    parts = rows.group_by("num_gpus", "message_size", part).agg(pl.median("us")).sort(part)
    sums = parts.group_by("num_gpus", "message_size").agg(pl.sum("us"), parts=pl.len())
    return sums.filter(parts=rows[part].n_unique()).drop("parts")
