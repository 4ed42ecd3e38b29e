"""The decision log: a line of JSON for each thing that the hook decided about a request."""

import json
import logging
import warnings
from collections import deque
from operator import attrgetter
from pathlib import Path

import polars as pl

from cascade import storage
from cascade.errors import CascadeError, CascadeWarning

FORMAT_VERSION = 1

_OF_THE_MOMENT = {
    "time_s": pl.Float64,
    "event": pl.String,
    "tier": pl.Int64,
    "waited_s": pl.Float64,
    "budget_left_s": pl.Float64,
}
_OF_THE_REQUEST = {
    **dict.fromkeys(("request_id", "class_name", "fallback"), pl.String),
    **dict.fromkeys(("ttft_target_s", "budget_s", "estimate_s", "restore_s", "preempt_s", "prefill_s"), pl.Float64),
    **dict.fromkeys(("input_tokens", "computed_tokens", "in_dram_tokens", "cached_tokens", "limit_tokens"), pl.Int64),
    **dict.fromkeys(("hbm_tokens", "dram_tokens", "nvme_tokens", "recomputed_tokens", "preemptions"), pl.Int64),
    "was_in_tier2": pl.Boolean,
}
_SCHEMA = {
    "engine": pl.Int64,
    **_OF_THE_MOMENT,
    **{name.removesuffix("_name"): kind for name, kind in _OF_THE_REQUEST.items()},
}
_of_the_request = attrgetter(*_OF_THE_REQUEST)

logger = logging.getLogger("vllm.cascade")


class DecisionLog:
    """Appends, and opens the file anew for each batch of rows, so that it can be rotated."""

    def __init__(self, path: storage.PathLike, engine_index: int) -> None:
        self._path, self._engine_index = Path(path), engine_index
        self._rows: deque[tuple[object, ...]] = deque()
        self._is_failing = False
        try:
            self._append([])
        except OSError as error:
            raise CascadeError(
                f"Cannot write the decision log {path}: {error.strerror}. Choose another place."
            ) from None

    def add(self, ticket: object, *of_the_moment: object) -> None:
        self._rows.append((self._engine_index, *of_the_moment, *_of_the_request(ticket)))

    def flush(self) -> None:
        """A full disk costs rows, never the engine."""
        rows = [self._rows.popleft() for _ in range(len(self._rows))]
        if not rows:
            return
        try:
            self._append([{"format_version": FORMAT_VERSION, **dict(zip(_SCHEMA, row, strict=True))} for row in rows])
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                logger.warning("Cascade is losing rows of its decision log: %s", error)
            self._is_failing = True

    def _append(self, rows: list[dict[str, object]]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            is_cut_short = file.tell() and file.seek(-1, 2) >= 0 and file.read(1) != b"\n"
            file.write(b"\n" * bool(is_cut_short) + "".join(f"{json.dumps(row)}\n" for row in rows).encode())


def load_decisions(path: storage.PathLike) -> pl.DataFrame:
    """Read the hook's decision log into a table, with a row for each decision.

    The log may be read while the server runs. A row that was cut short is left out, with a warning.
    """
    rows, cut_lines = [], []
    for number, line in enumerate(storage.read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except json.JSONDecodeError:
            if not '{"format_version"'.startswith(line[:17]):
                raise CascadeError(f"{path}, line {number}: not a row of a decision log.") from None
            cut_lines.append(number)
            continue
        version = row.get("format_version") if isinstance(row, dict) else None
        storage.check_format_version(version, FORMAT_VERSION, f"{path}, line {number}")
        if missing := _SCHEMA.keys() - row.keys():
            raise CascadeError(f"{path}, line {number}: not a row of a decision log: it has no {min(missing)}.")
        rows.append(row)
    if cut_lines:
        message = f"{path}: left out {len(cut_lines)} unfinished rows, the first on line {cut_lines[0]}."
        warnings.warn(message, CascadeWarning, stacklevel=2)
    try:
        return pl.DataFrame({name: [row[name] for row in rows] for name in _SCHEMA}, _SCHEMA)
    except (TypeError, OverflowError) as error:
        raise CascadeError(f"{path} is damaged: {str(error).splitlines()[0]}") from None
