"""From a name or a path to a Trace."""

import hashlib
import os
from pathlib import Path

from cascade import catalog, storage
from cascade.errors import CascadeError, unknown_name
from cascade.traces.json_lines import BAILIAN_BLOCK_SIZE, read_json_lines
from cascade.traces.rows import RowError, assemble
from cascade.traces.stand_ins import stand_in
from cascade.traces.tables import read_table
from cascade.traces.trace import Trace


def load_trace(source: storage.PathLike, *, block_size: int | None = None, seed: int = 0) -> Trace:
    """Read a trace file, whose format its content gives away, or synthesize a stand-in by name.

    `block_size` is the number of tokens to one of the file's hashes, where that cannot be inferred.
    `seed` matters to stand-ins only.
    """
    if block_size is not None and block_size < 1:
        raise CascadeError(f"The trace's block size must be at least 1, not {block_size}.")
    if seed < 0:
        raise CascadeError(f"The seed must be at least 0, not {seed}.")
    if isinstance(source, str):
        if source in catalog.trace_names():
            return stand_in(source, seed)
        if not catalog.is_path(source):
            raise unknown_name("trace", source, catalog.trace_names())
    return _read_file(os.fspath(source), block_size)


def _read_file(name: str, block_size: int | None) -> Trace:
    content = storage.read_bytes(name)
    text = storage.decode(content, name)
    if text.startswith("version https://git-lfs"):
        raise CascadeError(
            f"{name} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository, "
            "or download the raw file."
        )
    if not text or text.isspace():
        raise CascadeError(f"{name} is empty.")
    read = read_json_lines if text[:4096].lstrip().startswith("{") else read_table
    try:
        trace_format, rows = read(text, Path(name))
        if trace_format == "bailian":
            block_size = block_size or BAILIAN_BLOCK_SIZE
        return assemble(rows, name, trace_format, block_size, hashlib.sha256(content).hexdigest())
    except RowError as error:
        raise CascadeError(f"{name}, {error}") from None
