"""The Bailian and Mooncake formats: one JSON object a request, with block hashes."""

import json
from array import array
from pathlib import Path
from typing import Any

from cascade.traces.rows import Row, RowError, parse_number, parse_tokens
from cascade.traces.trace import DEFAULT_CLASS

BAILIAN_BLOCK_SIZE = 16

# The paper's class is the file; a row's own `type` is its modality.
_BAILIAN_CLASSES = {"tracea": "chatbot", "traceb": "tool-agent", "coder": "coder", "thinking": "reasoning"}
_REQUIRED_KEYS = ("timestamp", "input_length", "output_length")


def read_json_lines(text: str, path: Path) -> tuple[str, list[Row]]:
    """The format's name and the rows."""
    rows: list[Row] = []
    is_bailian = False
    for line, content in enumerate(text.split("\n"), start=1):
        if not content.strip():
            continue
        record = _parse_record(content, line)
        if not rows:
            is_bailian = "chat_id" in record or "parent_chat_id" in record
            class_name = _bailian_class(path) if is_bailian else DEFAULT_CLASS
        elif is_bailian != ("chat_id" in record or "parent_chat_id" in record):
            raise RowError(line, "only some lines have a chat_id, so the unit of timestamp is unclear.")
        timestamp = parse_number(record["timestamp"], "timestamp", line)
        rows.append(
            Row(
                line=line,
                arrival_s=timestamp if is_bailian else timestamp / 1000,
                input_tokens=parse_tokens(record["input_length"], "input_length", line),
                output_tokens=parse_tokens(record["output_length"], "output_length", line),
                class_name=class_name,
                block_ids=_pack_ids(record.get("hash_ids"), line),
                turn_id=_turn_id(record.get("chat_id")),
                previous_turn_id=_turn_id(record.get("parent_chat_id")),
            )
        )
    return "bailian" if is_bailian else "mooncake", rows


def _parse_record(content: str, line: int) -> dict[str, Any]:
    try:
        record = json.loads(content)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise RowError(line, f"expected one whole JSON object on each line, found {content.strip()[:40]!r}.")
    record = {key.strip().lower(): value for key, value in record.items()}
    for key in _REQUIRED_KEYS:
        if key not in record:
            raise RowError(line, f"the key {key!r} is missing. Each line needs {', '.join(_REQUIRED_KEYS)}.")
    return record


def _pack_ids(ids: Any, line: int) -> bytes:
    if ids is None:
        return b""
    if isinstance(ids, list):
        for typecode in "Qq":  # hashes come unsigned or signed
            try:
                return array(typecode, ids).tobytes()
            except (TypeError, OverflowError):
                continue
    raise RowError(line, "hash_ids must be a list of 64-bit integers.")


def _turn_id(value: object) -> str | None:
    turn_id = str(value).strip().removesuffix(".0")
    return None if value is None or turn_id == "-1" else turn_id


def _bailian_class(path: Path) -> str:
    words = path.stem.lower().replace("-", "_").split("_")
    return next((_BAILIAN_CLASSES[word] for word in words if word in _BAILIAN_CLASSES), DEFAULT_CLASS)
