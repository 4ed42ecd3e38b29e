"""From pieces of text to JSON objects: one on each line, or in a document."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import from_json

from cascade import storage
from cascade.traces import limits
from cascade.traces.limits import TraceError
from cascade.traces.text import BYTE_ORDER_MARK, Piece, Record

_IDS_KEY = re.compile(r'"hash_ids": ?\[')
_NEXT_VALUE = re.compile(rf"[^\s{BYTE_ORDER_MARK}]")
_COMMENTS = re.compile(r"(?:\s*+(?:#|//).*\n)++(?=\s*[{\[])")


def without_comments(first: Piece) -> Piece:
    """Those above the JSON become empty lines, which keeps the numbering."""
    comments = _COMMENTS.match(first.text)
    return first._replace(text="\n" * comments[0].count("\n") + first.text[comments.end() :]) if comments else first


def with_long_lines(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Only whole lines: one of JSON may hold a whole session, and be as long as a document."""
    held: list[Piece] = []
    for piece in pieces:
        held.append(piece)
        _check_document_size(sum(len(each.text) for each in held) if len(held) > 1 else 0)
        if piece.text.endswith("\n"):
            yield Piece(held[0].first_line, "".join(each.text for each in held))
            held = []
    if held:
        yield Piece(held[0].first_line, "".join(each.text for each in held))


def parse_lines(piece: Piece) -> list[tuple[int, Record]]:
    """Each object, after the number of its line."""
    with contextlib.suppress(ValueError):
        return _parse_quickly(piece)
    return [(line, _parse_line(content, line)) for line, content in _filled_lines(piece)]


def _filled_lines(piece: Piece) -> list[tuple[int, str]]:
    numbered = enumerate(piece.text.split("\n"), start=piece.first_line)
    return [(line, content) for line, content in numbered if content and not content.isspace()]


def _parse_quickly(piece: Piece) -> list[tuple[int, Record]]:
    """All lines in one call. Any fault is a ValueError, for the slow way to explain.

    Block ids are most of a large trace. They stay text, which `packed_ids` reads without an object for each.
    """
    text, others, ids, end = piece.text, [], [], 0
    while key := _IDS_KEY.search(text, end):
        others.append(text[end : key.start()])
        end = text.index("]", key.end()) + 1
        ids.append(text[key.end() : end - 1])
    lines = _filled_lines(piece._replace(text='"hash_ids":""'.join([*others, text[end:]])))
    records = from_json(f"[{','.join([content for _, content in lines])}]")
    if not {*map(type, records)} <= {dict}:
        raise ValueError
    holders = [record for record in records if record.get("hash_ids") == ""]
    for holder, inner in zip(holders if len(holders) == len(ids) else _holders_of_ids(records), ids, strict=True):
        holder["hash_ids"] = inner
    return list(zip([line for line, _ in lines], records, strict=True))


def _holders_of_ids(values: Iterable[Any]) -> Iterator[Record]:
    """In the order of their `hash_ids` in the text."""
    for value in values:
        if isinstance(value, list):
            yield from _holders_of_ids(value)
        for key, inner in value.items() if isinstance(value, dict) else ():
            if key == "hash_ids" and inner == "":
                yield value
            elif isinstance(inner, list | dict):
                yield from _holders_of_ids([inner])


def _parse_line(content: str, line: int) -> Record:
    """The error quotes nothing, since the line may hold a message."""
    try:
        record, cause = storage.parse_json(content.removeprefix(BYTE_ORDER_MARK)), ""
    except json.JSONDecodeError as error:
        record, cause = None, f" ({error.msg})"
    if not isinstance(record, dict):
        raise TraceError(f"expected one whole JSON object on each line{cause}. Correct the line, or remove it.", line)
    return record


def parse_documents(pieces: Iterable[Piece]) -> list[Any]:
    """JSON that is not laid out in lines: one value, or several where files were joined."""
    texts, characters = [], 0
    for piece in pieces:
        texts.append(piece.text)
        _check_document_size(characters := characters + len(piece.text))
    whole, documents = "".join(texts), []
    try:
        return [storage.parse_json(whole)]
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise TraceError(f"not valid JSON ({error.msg}).", error.lineno) from None
    end, decoder = 0, json.JSONDecoder()
    try:
        while start := _NEXT_VALUE.search(whole, end):
            document, end = decoder.raw_decode(whole, start.start())
            documents.append(document)
    except (ValueError, RecursionError) as error:
        problem = f"not valid JSON ({getattr(error, 'msg', 'a value is too large')})."
        raise TraceError(problem, getattr(error, "lineno", 1)) from None
    return documents


def _check_document_size(characters: int) -> None:
    if characters > limits.MAX_DOCUMENT_CHARACTERS:
        raise TraceError(
            f"is one piece of JSON of over {limits.MAX_DOCUMENT_CHARACTERS:,} characters, which is the limit. "
            "Save it as JSON Lines."
        )
