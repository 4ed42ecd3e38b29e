"""Reading users' files with clear errors, and writing files whole or not at all."""

import contextlib
import io
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import webencodings
import yaml
from pydantic import ValidationError
from pydantic_core import from_json

from cascade.errors import CascadeError

PathLike = str | os.PathLike[str]

MAX_NESTING = 201  # that of pydantic's JSON parser, which cannot be set
MAX_YAML_VALUES = 1_000_000  # with every alias spelt out
NOT_TEXT = (
    "not UTF-8 text. Save it as UTF-8. If it is an archive or is compressed, unpack it; "
    "if it is an Excel workbook, save the sheet as CSV."
)

_NOT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++')
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?(?:0[\d_]+|[\d_]+:[\d_:.]+)")
_TOO_DEEP = f"nested more than {MAX_NESTING} deep, which is the limit"


def expanded(path: PathLike) -> Path:
    """With ~ as the home folder. As in a shell, ~name stays as it is unless there is such a user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[BinaryIO]:
    """Unbuffered, so that a library which reads the descriptor itself leaves its position true."""
    if "\0" in os.fspath(path):
        raise CascadeError(f"Cannot read {path}: no path holds a null character.")
    try:
        with expanded(path).open("rb", buffering=0) as file:
            yield file
    except OSError as error:
        raise CascadeError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_bytes(path: PathLike) -> bytes:
    with opened(path) as file:
        return file.read()


def read_text(path: PathLike) -> str:
    return "".join(decode([read_bytes(path)], path))


def decode(chunks: Iterable[bytes], name: object) -> Iterator[str]:
    """UTF-8, unless a byte-order mark says UTF-16. Every kind of line ending becomes a newline."""
    line, newlines = 1, io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for text in map(newlines.decode, webencodings.iter_decode(chunks, "utf-8", "strict")[0]):
            yield text
            line += text.count("\n")
    except UnicodeDecodeError as error:
        line += max(error.object.count(ending, 0, error.start) for ending in (b"\n", b"\r"))
        raise CascadeError(f"{name}, line {line}: {NOT_TEXT}") from None
    yield newlines.decode("", final=True)


def read_json_object(path: PathLike) -> dict[str, Any]:
    try:
        content = parse_json(read_text(path))
    except json.JSONDecodeError as error:
        raise CascadeError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    if not isinstance(content, dict):
        raise CascadeError(f"{path}: expected a JSON object, found {type(content).__name__}.")
    return content


def parse_json(text: str) -> Any:
    """Whatever is wrong with the text, the error is a JSONDecodeError."""
    with contextlib.suppress(ValueError, TypeError):
        return from_json(text)  # twice as quick, but it refuses half a surrogate pair and says less of a fault
    depth = 0
    for bracket in _NOT_BRACKETS.sub("", text):
        if (depth := depth + (1 if bracket in "[{" else -1)) > MAX_NESTING:
            raise json.JSONDecodeError(_TOO_DEEP, text, 0)
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise json.JSONDecodeError("a number has too many digits", text, 0) from None


class _Loader(yaml.SafeLoader):
    """PyYAML lets the last of two keys win, reads 010 as 8, and 1:30 as 90."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in lines:
                places = f"lines {lines[key.value]} and {key.start_mark.line + 1}"
                raise ValueError(f"{key.value!r:.60} is given twice, in {places}. Keep one.")
            lines[key.value] = key.start_mark.line + 1
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """As text, a field of numbers takes the one for ten, and refuses the other."""
        is_text = kind is yaml.ScalarNode and _OCTAL_OR_BASE_60.fullmatch(value)
        return self.DEFAULT_SCALAR_TAG if is_text else super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


def parse_yaml(text: str) -> Any:
    """Plain data only: a tag that would construct an object, or call anything, is an error."""
    try:
        _check_yaml_size(text)
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # the last three from a value's own tag
        raise CascadeError(f"Not valid YAML: {' '.join(str(error).split())}") from None


def _check_yaml_size(text: str) -> None:
    """A few lines of aliases to aliases can stand for billions of values."""
    sizes: dict[str | None, int] = {}  # by anchor
    values, open_collections = 0, []
    for event in yaml.parse(text, yaml.SafeLoader):
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before = open_collections.pop()
            sizes[anchor] = values - values_before
        if len(open_collections) > MAX_NESTING:
            raise ValueError(f"{_TOO_DEEP}.")
        if values > MAX_YAML_VALUES:
            raise ValueError(f"over {MAX_YAML_VALUES:,} values, which is the limit.")


def check_format_version(found: object, newest: int, source: PathLike) -> None:
    if found is None:
        raise CascadeError(f"{source} has no format_version, so Cascade did not write it.")
    if type(found) is not int or found < 1:
        raise CascadeError(f"{source}: format_version must be a whole number from 1, not {found!r:.40}.")
    if found > newest:
        raise CascadeError(
            f"{source} has format_version {found!r}, and this Cascade reads up to {newest}. Upgrade cascade-serving."
        )


def describe_invalid(error: ValidationError) -> str:
    """Pydantic's first complaint, as one sentence."""
    problem = error.errors()[0]
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    field = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"{field} is missing."
    complaint = problem["msg"].removeprefix("Input ").removeprefix("Value ")
    return f"{field}: {complaint[0].lower()}{complaint[1:]}, not {problem['input']!r:.80}."


@contextlib.contextmanager
def drafted(path: PathLike) -> Iterator[BinaryIO]:
    """A file to write, which takes the path's place only once it is whole."""
    target = expanded(path)
    draft = target.parent / f".{target.name}.{uuid.uuid4().hex}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None


def write_atomically(path: PathLike, content: bytes) -> None:
    with drafted(path) as file:
        file.write(content)


def write_json(path: PathLike, content: dict[str, Any] | list[Any]) -> None:
    write_atomically(path, as_json(content))


def as_json(content: dict[str, Any] | list[Any]) -> bytes:
    return f"{json.dumps(content, indent=2, allow_nan=False, ensure_ascii=False)}\n".encode()


def check_writable(folder: PathLike) -> None:
    """Fail before a long run rather than after it. Leaves nothing behind."""
    target = expanded(folder).absolute()
    try:
        tempfile.TemporaryFile(dir=next(filter(Path.exists, [target, *target.parents]))).close()
    except OSError as error:
        raise _unwritable(folder, error) from None


def _unwritable(path: PathLike, error: OSError) -> CascadeError:
    return CascadeError(f"Cannot write to {path}: {error.strerror or error}. Choose another place.")
