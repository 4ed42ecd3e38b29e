"""Cascade's own format: Parquet with a row for each request, and the rest in its metadata.

It reads and writes a Trace's fields by name, so that `Trace.save` can use it.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
import polars as pl

from cascade import storage
from cascade.traces.limits import TraceError, check_row_count
from cascade.traces.prefix_tree import PrefixTree

FORMAT_VERSION = 2

_KEY = "cascade_trace"
_DESCRIPTION = ("format", "class_names", "tenant_names", "block_size", "skipped", "notes", "cautions", "seed")
_IN_VERSION_1 = (
    *("arrival_s", "input_tokens", "output_tokens", "class_index"),
    *("tenant_index", "conversation", "ttft_slo_s", "tpot_slo_s", "gaps_s"),
)
_BY_REQUEST = (*_IN_VERSION_1, "think_s", "latency_s", "agent", "cached_tokens", "extra")
_NAMED = {"class": "class_index", "tenant": "tenant_index"}
# The tree has runs, not requests: each of its two lists stands whole in the first row, as do the waits.
_BY_RUN = {"prefix_parents": "parent", "prefix_end_tokens": "end_tokens"}
_RUNS_BY_REQUEST = ("prompt_run", "answer_run")


@contextlib.contextmanager
def parquet_faults() -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, UnicodeError) as error:
        cause = str(error).partition("\n")[0]
        raise TraceError(f"is damaged or cut short ({cause:.200}). Copy or download it again.") from None


def rewound(file: BinaryIO) -> BinaryIO:
    file.seek(0)
    return file


def write_stored(fields: Mapping[str, Any], file: BinaryIO) -> None:
    numbers = [name for name in _BY_REQUEST if name not in _NAMED.values() and fields[name] is not None]
    columns, tree = [pl.Series(name, fields[name]) for name in numbers], fields["prefixes"]
    for name, index in _NAMED.items():
        if names := fields[f"{name}_names"]:
            columns.append(pl.Series(name, names, pl.Enum(names)).gather(fields[index]))
    lists = {} if fields["waits"] is None else {"waits": fields["waits"].ravel()}
    if len(tree.parent):
        columns += [pl.Series(name, getattr(tree, name)) for name in _RUNS_BY_REQUEST]
        lists |= {name: getattr(tree, field) for name, field in _BY_RUN.items()}
    for name, values in lists.items():
        columns.append(pl.Series(name, values).implode().extend_constant(None, len(tree.prompt_run) - 1))
    about = {**{name: fields[name] for name in _DESCRIPTION}, "sha256": _checksum(fields, FORMAT_VERSION)}
    metadata = {"format_version": str(FORMAT_VERSION), _KEY: json.dumps(about)}
    pl.DataFrame(columns).write_parquet(file, metadata=metadata, compression_level=1, statistics=False)


def is_stored(file: BinaryIO) -> bool:
    with parquet_faults():
        return _KEY in pl.read_parquet_metadata(rewound(file))


def holds_synthetic_trace(path: storage.PathLike) -> bool:
    """Whether the file is synthetic traffic that Cascade saved. A faulty file is reported when it is loaded."""
    with contextlib.suppress(KeyError, TypeError, ValueError), storage.opened(path) as file, parquet_faults():
        return json.loads(pl.read_parquet_metadata(file)[_KEY])["seed"] is not None
    return False


def read_stored(file: BinaryIO, name: str) -> dict[str, Any]:
    with parquet_faults():
        metadata = pl.read_parquet_metadata(rewound(file))
        version = metadata.get("format_version", "")
        storage.check_format_version(int(version) if version.isdecimal() else version, FORMAT_VERSION, name)
        table = pl.scan_parquet(rewound(file))
        check_row_count(table.select(pl.len()).collect().item())
        try:
            about = storage.parse_json(metadata[_KEY])
            fields: dict[str, Any] = {
                key: tuple(about[key]) if isinstance(about[key], list) else about[key] for key in _DESCRIPTION
            }
            fields |= _columns(table, fields)
            is_intact = about["sha256"] == _checksum(fields, int(version))
        except (KeyError, TypeError, ValueError, IndexError, AttributeError):
            is_intact = False
    if not is_intact:
        raise TraceError("has changed since Cascade wrote it. Convert its source again.")
    return fields


def _columns(table: pl.LazyFrame, description: dict[str, Any]) -> dict[str, Any]:
    """One at a time, which halves the memory."""
    present = table.collect_schema().names()

    def column(expression: pl.Expr) -> Any:
        return table.select(expression).collect().to_series().to_numpy()

    def whole_list(name: str) -> Any:
        return table.select(name).head(1).collect().item().to_numpy()

    columns = {name: column(pl.col(name)) for name in _BY_REQUEST if name in present}
    if "waits" in present:
        columns["waits"] = whole_list("waits").reshape(-1, 2)
    for name, index in _NAMED.items():
        if names := description[f"{name}_names"]:
            columns[index] = column(pl.col(name).cast(pl.Enum(names)).to_physical()).astype(np.int64)
    if "prompt_run" not in present:
        return {**columns, "prefixes": PrefixTree.without_runs(len(columns["arrival_s"]))}
    runs = {field: whole_list(name) for name, field in _BY_RUN.items()}
    return {**columns, "prefixes": PrefixTree(**runs, **{name: column(pl.col(name)) for name in _RUNS_BY_REQUEST})}


def _checksum(fields: Mapping[str, Any], version: int) -> str:
    """The engine trusts a trace's numbers, so a file that was edited must not pass for one that Cascade wrote."""
    digest = hashlib.sha256(json.dumps({name: fields[name] for name in _DESCRIPTION}).encode())
    tree = vars(fields["prefixes"]).values() if len(fields["prefixes"].parent) else ()
    names: tuple[str, ...] = (*_BY_REQUEST, "waits")
    if version == 1 and not any(fields.get(name) is not None for name in names[len(_IN_VERSION_1) :]):
        names = _IN_VERSION_1
    for column in (*map(fields.get, names), *tree):
        digest.update(b"none" if column is None else np.ascontiguousarray(column).ravel().data)
    return digest.hexdigest()
