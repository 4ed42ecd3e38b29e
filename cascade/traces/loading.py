"""From a name, a path, a DataFrame or several of them to a Trace."""

import hashlib
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from cascade import cache, catalog
from cascade.errors import CascadeError, CascadeWarning, unknown_name
from cascade.traces import mixing, public
from cascade.traces.agentic import agentic
from cascade.traces.assembly import Reading
from cascade.traces.files import checksum_of_files, files_of
from cascade.traces.formats.cascade_parquet import holds_synthetic_trace
from cascade.traces.formats.roles import role_and_unit
from cascade.traces.formats.table import PER_SECOND
from cascade.traces.prompts import GROWING, NEW, WHOLE
from cascade.traces.reading import are_one_log, read_dataframe, read_files
from cascade.traces.synthetic import stand_in
from cascade.traces.trace import Trace

PaperTraces = str | Mapping[str, Any]
NamedSource = str | tuple[str, ...] | Mapping[str, str]


def load_trace(
    source: Any,
    *,
    block_size: int | None = None,
    seed: int = 0,
    time_unit: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    paper_traces: PaperTraces = catalog.STAND_INS,
    model: str | None = None,
    prompts: str | None = None,
) -> Trace:
    """Load a trace from a file, from a DataFrame or by its name. The content gives the format.

    - `source`: a path, a pandas or polars DataFrame, or the name of a built-in or fetched trace. A folder, an
      archive, a pattern such as `logs/*.jsonl`, or a list of paths is read as one log. A mapping from class names to
      any of those, or to loaded traces, plays them side by side, one class each.
    - `block_size`: how many tokens one of the file's block hashes covers, where that cannot be inferred.
    - `seed`: the random seed for synthetic traces, and for mixtures that are sampled from files.
    - `time_unit`: the unit of the arrivals, "s", "ms", "us" or "ns", where the file does not tell.
    - `columns`: the columns whose names are not recognised, by role, as in `{"arrival_ms": "sent", "input": "n_in"}`.
      None leaves a role out.
    - `paper_traces`: what the paper's ten traces are made of: "stand-ins" for synthetic traces, "bailian" for the
      fetched Qwen-Bailian files, or a mapping with a file for each class.
    - `model`: which model's requests to keep, from a log of several: a name, a pattern such as "gpt-4*", or "all".
    - `prompts`: what the input lengths of a session's rows count: "whole" prompts, only the "new" text of each turn,
      or "growing" prompts that each start with the turn before. By default, the file decides.

    A faulty file raises `CascadeError`, which names the file, the line and the cause.
    """
    if seed < 0:
        raise CascadeError(f"The seed must be at least 0, not {seed}.")
    reading = _checked_reading(block_size, time_unit, columns or {}, model, prompts)
    source, paper_traces = _plain(source), _plain(paper_traces)
    if isinstance(source, Trace):
        return source
    if _is_built_in(source) and _parts(source, paper_traces) is None:
        return _synthesized(source, seed)
    trace = _load(source, reading, paper_traces, seed)
    if not _is_named(source) or not _is_named(paper_traces):
        return trace
    recipe = {
        "trace": list(source) if isinstance(source, tuple) else source,
        "trace_block_size": trace.block_size if trace.file_sha256 and " + " not in trace.format else block_size,
        "trace_time_unit": time_unit,
        "trace_columns": reading.columns,
        "trace_model": model,
        "trace_prompts": prompts,
        "paper_traces": paper_traces,
        **({"seed": seed} if catalog.is_drawn(source, paper_traces) else {}),
    }
    return replace(trace, recipe=recipe, file_sha256=trace.file_sha256 or checksum_of(source, paper_traces))


def checksum_of(
    source: NamedSource, paper_traces: PaperTraces, of_file: Callable[[str], str] = cache.checksum_at
) -> str | None:
    """The checksum of the trace that would be loaded, from its files alone. None for a synthetic trace."""

    def of_leaf(leaf: Any) -> str | None:
        if isinstance(leaf, public.PublicFile):
            return leaf.sha256
        return None if _is_built_in(leaf) else checksum_of_files(files_of(leaf), of_file)

    checksums = list(map(of_leaf, _leaves(source, paper_traces)))
    return checksums[0] if len(checksums) == 1 else hashlib.sha256(repr(checksums).encode()).hexdigest()


def is_synthetic(source: NamedSource, paper_traces: PaperTraces) -> bool:
    """What `Trace.stand_in` would say, without loading the trace."""
    leaves = (leaf for leaf in _leaves(source, paper_traces) if not isinstance(leaf, public.PublicFile))
    return any(
        _is_built_in(leaf) or any(holds_synthetic_trace(file.path) for file in files_of(leaf)) for leaf in leaves
    )


def are_parts_of_one_log(paths: list[str], columns: Mapping[str, str | None]) -> bool:
    """Whether files that were named without classes belong together. If not, each is a class of its own."""
    return are_one_log(paths, _checked_reading(None, None, columns, None, None))


def _leaves(source: Any, paper_traces: PaperTraces) -> list[Any]:
    """The files and synthetic traces that the trace is made of."""
    if (parts := _parts(source, paper_traces)) is None:
        return [source]
    inner = catalog.STAND_INS if _is_paper_trace(source) else paper_traces
    return [leaf for part in parts.values() for leaf in _leaves(part, inner)]


def _load(source: Any, reading: Reading, paper_traces: PaperTraces, seed: int) -> Trace:
    if isinstance(source, Trace):
        return source
    if isinstance(source, public.PublicFile):
        return _load_public(source)
    parts = _parts(source, paper_traces)
    if parts is None:
        return _synthesized(source, seed) if _is_built_in(source) else _read(source, reading)
    is_paper_trace = _is_paper_trace(source)
    inner = catalog.STAND_INS if is_paper_trace else paper_traces
    classes = {name: _load(part, reading, inner, seed) for name, part in parts.items()}
    if is_paper_trace:
        origin = catalog.shipped("public_traces")[paper_traces]["title"] if isinstance(paper_traces, str) else "files"
        return replace(mixing.mixture(source, classes, seed), name=f"{source} (from {origin})")
    if isinstance(source, str):
        return replace(mixing.as_classes(classes) if len(classes) > 1 else classes.popitem()[1], name=source)
    return mixing.as_classes(classes)


def _parts(source: Any, paper_traces: PaperTraces) -> Mapping[str, Any] | None:
    """What each class is read from, unless the source is one file, one DataFrame or a synthetic trace."""
    if isinstance(source, Mapping):
        if not source or not all(isinstance(name, str) and name.strip() for name in source):
            raise CascadeError("To combine traces, map a name for each class to its trace, as in {'chat': 'a.jsonl'}.")
        return source
    if _is_paper_trace(source) and paper_traces != catalog.STAND_INS:
        catalog.check_paper_traces(paper_traces)
        files = public.files_of(paper_traces) if isinstance(paper_traces, str) else paper_traces
        return {name: files[name] for name in mixing.class_counts(source)}
    return public.files_of(source) if isinstance(source, str) and source in catalog.public_trace_names() else None


def _read(source: Any, reading: Reading) -> Trace:
    if isinstance(source, str):
        if not catalog.is_path(source):
            raise unknown_name("trace", source, catalog.all_trace_names())
        trace = read_files(source, reading)
    elif isinstance(source, tuple):
        if not source or not all(isinstance(path, str) for path in source):
            raise CascadeError("A list of traces must hold paths, and at least one. To combine others, use a mapping.")
        trace = read_files(source, reading)
    elif catalog.is_frame(source):
        trace = read_dataframe(source, reading)
    else:
        raise CascadeError(f"A trace is a name, a path, a DataFrame or a mapping of them, not {type(source).__name__}.")
    for caution in trace.cautions:
        warnings.warn(f"{trace.name}: {caution}", CascadeWarning, stacklevel=4)
    return trace


def _load_public(file: public.PublicFile) -> Trace:
    path = public.fetched_path(file)
    if cache.checksum_at(path) != file.sha256:
        raise CascadeError(f"{path} has changed since it was fetched. Run: cascade trace fetch {file.trace}")
    return _read(path, Reading(None, None, {}))


def _checked_reading(
    block_size: int | None,
    time_unit: str | None,
    columns: Mapping[str, str | None],
    model: str | None,
    prompts: str | None,
) -> Reading:
    if prompts not in (None, WHOLE, NEW, GROWING):
        raise unknown_name("trace_prompts", prompts, (WHOLE, NEW, GROWING))
    if block_size is not None and not 1 <= block_size <= 2**30:
        raise CascadeError(f"The trace's block size must be at least 1 and at most 2**30, not {block_size}.")
    if time_unit is not None and time_unit not in PER_SECOND:
        raise CascadeError(f"The trace's time unit must be s, ms, us or ns, not {time_unit!r}.")
    if len({role_and_unit(str(name))[0] for name in columns}) < len(columns):
        raise CascadeError(f"Two keys of trace_columns name the same role: {', '.join(columns)}. Keep one.")
    names = {ours: "" if name is None else str(name) for ours, name in columns.items()}
    return Reading(block_size, time_unit, names, model, prompts)


def _plain(source: Any) -> Any:
    if isinstance(source, Mapping):
        return {name: _plain(part) for name, part in source.items()}
    if isinstance(source, list | tuple):
        return tuple(map(_plain, source))
    return catalog.path_text(source) if isinstance(source, os.PathLike) else source


def _is_named(source: Any) -> bool:
    """Whether a scenario file could hold it."""
    if isinstance(source, Mapping):
        return all(isinstance(part, str) for part in source.values())
    return isinstance(source, str | tuple)


def _synthesized(name: str, seed: int) -> Trace:
    return agentic(seed) if name == catalog.AGENTIC else stand_in(name, seed)


def _is_built_in(source: Any) -> bool:
    return _is_paper_trace(source) or (isinstance(source, str) and source == catalog.AGENTIC)


def _is_paper_trace(source: Any) -> bool:
    return isinstance(source, str) and source in catalog.trace_names()
