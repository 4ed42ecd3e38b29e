"""A profile from a folder of one layer's times on one GPU, as LLMServingSim's profiler writes them."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from cascade import storage
from cascade.errors import CascadeError, CascadeWarning
from cascade.models.shape import DenseShape, values_of
from cascade.models.sources import load_model
from cascade.profiles.hardware import Coverage
from cascade.profiles.importers.measurements import fit_relative, read_measurements, rounded
from cascade.profiles.layers import AttentionLine, DenseTable, HeadLine, LayerFigures, LayerProfile, MeasuredDeployment
from cascade.profiles.shard import Shard

FILES = ("dense.csv", "attention.csv", "per_sequence.csv")

_PROJECTIONS = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")
_RUNS_A_LAYER = {**dict.fromkeys((*_PROJECTIONS, "act_fn", "rotary_emb", "qk_norm"), 1), "layernorm": 2}
_ONCE_A_STEP = ("embedding", "final_layernorm")
_ATTENTION_KEYS = ("prefill_chunk", "kv_prefill", "n_decode", "kv_decode")
_DIGITS = 5

# Above this, a product of few tokens is bound by reading its weights, and its time tells their size.
_BOUND_BY_WEIGHTS_US = 20
_MISMATCH = 1.2


def tensor_parallel_in_name(folder: Path) -> int | None:
    found = re.search(r"(?<![a-z])tp[-_]?([1-9]\d?)(?!\d)", folder.resolve().name.lower())
    return int(found[1]) if found else None


def import_layers(folder: Path, deployment: MeasuredDeployment) -> LayerProfile:
    if not (shape := DenseShape.of(load_model(deployment.model))):
        raise CascadeError(
            f"Times by layer describe a dense model with full attention, which {deployment.model} is not. "
            "Use a built-in GPU, or measure a server with `cascade live calibrate`."
        )
    shard = deployment.shard_of(shape)
    if not shard.splits_evenly:
        raise CascadeError(
            f"The attention heads of {deployment.model} do not divide among {shard.gpus} GPUs. Check --tensor-parallel."
        )
    dense_path, attention_path, head_path = (folder / name for name in FILES)
    dense = _by_layer(dense_path, "tokens", needed=(*_PROJECTIONS, "layernorm", "act_fn", "rotary_emb"))
    head = _by_layer(head_path, "sequences", needed=("lm_head", "sampler"))
    attention = _attention_rows(attention_path, most_tokens=dense["tokens"][-1])
    _check_is_this_model(dense, head, shard, f"{dense_path} does not look like {deployment.model}")

    def measured(path: Path, how: str = "") -> dict[str, Any]:
        return {"kind": "measured", "source": f"{folder.resolve().name}/{path.name}{how}"}

    fitted = ", fitted by least squares on relative error"
    base_us, sequence_us = _fit(head.drop("sequences").sum_horizontal(), head["sequences"])
    is_mixed = pl.col("prefill_chunk") > 0
    return LayerProfile(
        name=folder.resolve().name,
        deployment=deployment,
        shape=shape,
        figures=LayerFigures.usual_but_for({}),
        dense=DenseTable(
            **measured(dense_path),
            tokens=dense["tokens"].to_list(),
            latency_us=[rounded(time, _DIGITS) for time in _whole_model_us(dense, shape.layers, dense_path)],
        ),
        head=HeadLine(**measured(head_path, fitted), base_us=base_us, sequence_us=sequence_us),
        decode_only=AttentionLine(**measured(attention_path, fitted), **_fit_attention(attention.filter(~is_mixed))),
        mixed=AttentionLine(**measured(attention_path, fitted), **_fit_attention(attention.filter(is_mixed))),
        coverage=Coverage(
            batch_tokens=dense["tokens"][-1],
            sequences=attention.select(pl.max("n_decode")).item(),
            context_tokens=attention.select((pl.col("prefill_chunk") + pl.col("kv_prefill")).max()).item(),
        ),
    )


def _read(path: Path, texts: tuple[str, ...], counts: tuple[str, ...]) -> pl.DataFrame:
    rows = read_measurements(path, texts=texts, counts=counts, times=["time_us"])
    # A cut within the last number leaves a well-formed row, with a time that has lost digits.
    times = rows["time_us"]
    is_whole = times == times.floor()
    has_lost_digits = is_whole[-1] and (2 * is_whole.sum() < len(times) or 3 * times[-1] < times.tail(2)[0])
    if has_lost_digits and not storage.read_text(path).endswith(("\n", "\r")):
        raise CascadeError(
            f"{path}, line {rows['line'][-1]}: seems cut short. If it is whole, end it with a line break."
        )
    return rows


def _by_layer(path: Path, size: str, needed: tuple[str, ...]) -> pl.DataFrame:
    """A column for each layer, and a row for each size. Repeated measurements count by their median."""
    rows = _read(path, ("layer",), (size,)).filter(pl.col(size) > 0).with_columns(pl.col("layer").str.to_lowercase())
    if missing := [name for name in needed if name not in rows["layer"]]:
        raise CascadeError(f"{path} has no times for {', '.join(missing)}. It is cut short, or not a dense decoder's.")
    table = rows.filter(pl.col("layer") != size).pivot(
        "layer", index=size, values="time_us", aggregate_function="median"
    )
    table = table.sort(size).with_columns(pl.exclude(size).interpolate_by(size))
    for layer in table.drop(size):
        if layer.has_nulls():
            lacking = table.filter(layer.is_null())[size][0]
            raise CascadeError(f"{path} has no time for {layer.name} at {lacking} {size}. It may be cut short.")
    if len(table) < 2:
        raise CascadeError(f"{path} needs times for two or more numbers of {size}.")
    return table


def _attention_rows(path: Path, most_tokens: int) -> pl.DataFrame:
    rows, chunk, context = _read(path, (), _ATTENTION_KEYS), pl.col("prefill_chunk"), pl.col("kv_prefill")
    has_decodes = pl.col("n_decode") > 0
    parts = {
        "decodes alone": (chunk == 0) & has_decodes,
        "decodes beside a prefill": (chunk > 0) & has_decodes,
        f"chunks near the {most_tokens:,} tokens of {FILES[0]}": 2 * chunk > most_tokens,
        "its largest chunk at long contexts": (chunk == chunk.max()) & (2 * context >= context.max()),
    }
    for name, is_in_part in parts.items():
        if rows.filter(is_in_part).is_empty():
            raise CascadeError(f"{path} has no times for {name}. It is cut short, or belongs to other tables.")
    return rows


def _check_is_this_model(dense: pl.DataFrame, head: pl.DataFrame, shard: Shard, complaint: str) -> None:
    """By the output head's time against the projections', which tensor parallelism and the GPU leave unchanged."""
    projections_us = [dense[name].head(4).to_numpy().min() for name in _PROJECTIONS]
    if shard.precisions.mlp != "bf16" or min(projections_us) < _BOUND_BY_WEIGHTS_US:
        return
    measured = head["lm_head"].head(4).to_numpy().min() / sum(projections_us)
    (_, *parts), hidden = shard.model.groups[0], shard.model.hidden
    expected = np.prod(shard.head_matrix) / sum(values_of(part.matrices(hidden, shard.gpus)) for part in parts)
    if not 1 / _MISMATCH < measured / expected < _MISMATCH:
        raise CascadeError(
            f"{complaint} in bf16: the output head takes {measured:.2f} times as long as a layer's projections, and "
            f"that model's has {expected:.2f} times their weights. Check --model and --weights."
        )


def _whole_model_us(dense: pl.DataFrame, layers: int, path: Path) -> pl.Series:
    times = dense.drop("tokens")
    if unknown := [name for name in times.columns if name not in (*_RUNS_A_LAYER, *_ONCE_A_STEP)]:
        warnings.warn(
            f"{path} has unknown kernels ({', '.join(unknown)}). Each is assumed to run once in every layer.",
            CascadeWarning,
            stacklevel=2,
        )
    runs = {name: 1 if name in _ONCE_A_STEP else layers * _RUNS_A_LAYER.get(name, 1) for name in times.columns}
    return pl.Series(times.to_numpy() @ np.array(list(runs.values())))


def _fit_attention(rows: pl.DataFrame) -> dict[str, float]:
    chunk, context, decodes, decode_context = (rows[name].cast(pl.Float64) for name in _ATTENTION_KEYS)
    terms = {
        "prefill_token_us": chunk,
        "prefill_pair_us": chunk * (context + chunk / 2),
        "decode_sequence_us": decodes,
        "decode_context_us": decodes * decode_context,
    }
    present = {name: term for name, term in terms.items() if term.sum()}
    weights = zip(["base_us", *present], _fit(rows["time_us"], *present.values()), strict=True)
    return dict.fromkeys(terms, 0.0) | dict(weights)


def _fit(times_us: pl.Series, *terms: pl.Series) -> list[float]:
    return [rounded(weight, _DIGITS) for weight in fit_relative(times_us, *terms)]
