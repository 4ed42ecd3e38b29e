"""The files that one trace is read from: a file, a list, a pattern, a folder or an archive."""

import bisect
import glob
import hashlib
import io
import os
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

import numpy as np
import polars as pl

from cascade import storage
from cascade.errors import CascadeError
from cascade.traces import limits, text
from cascade.traces.formats.cascade_parquet import rewound
from cascade.traces.limits import TraceError
from cascade.traces.prefix_tree import Integers

Source = str | Sequence[str]

_ZIP_MAGIC = b"PK\x03\x04"
_TAR_MAGIC, _TAR_MAGIC_AT = b"ustar", 257
_OFFICE_MEMBERS = {"[Content_Types].xml", "mimetype"}


class File(NamedTuple):
    path: str
    label: str  # what messages call it; empty if it is the whole source
    is_named: bool  # by the user, who then expects it to hold requests


def files_of(source: Source) -> list[File]:
    """Each only once. Hidden files in a folder are left out."""
    if isinstance(source, str) and not _is_pattern(source) and not storage.expanded(source).is_dir():
        return [File(source, "", is_named=True)]
    found: dict[str, File] = {}
    for name in [source] if isinstance(source, str) else source:
        is_pattern = _is_pattern(name)
        paths = sorted(glob.glob(str(storage.expanded(name)), recursive=True)) if is_pattern else [name]  # noqa: PTH207
        for path in paths:
            is_folder = storage.expanded(path).is_dir()
            for inner in _in_folder(storage.expanded(path)) if is_folder else [path]:
                label = os.path.relpath(inner, storage.expanded(path)) if path == source else inner
                found.setdefault(
                    os.path.realpath(storage.expanded(inner)), File(inner, label, not (is_folder or is_pattern))
                )
                if len(found) > limits.MAX_FILES:
                    raise CascadeError(f"{name} has more than {limits.MAX_FILES:,} files, which is the limit.")
        if not paths or not found:
            raise CascadeError(
                f"Cannot read {name}: it {'matches' if is_pattern else 'holds'} no file. Check the path."
            )
    return list(found.values())


def name_of(source: Source) -> str:
    if isinstance(source, str):
        return source
    names = [Path(path).name for path in source]
    return " + ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1:,} more"


def checksum_of_files(files: list[File], of_file: Callable[[str], str]) -> str:
    """That of a single file is its SHA-256. Among several, names count too, since they give order and classes."""
    if not files[0].label:
        return of_file(files[0].path)
    return hashlib.sha256(repr([(file.label, of_file(file.path)) for file in files]).encode()).hexdigest()


def _is_pattern(name: str) -> bool:
    return any(sign in name for sign in "*?[") and "\0" not in name and not os.path.lexists(storage.expanded(name))


def _in_folder(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise CascadeError(f"Cannot read {error.filename}: {error.strerror}. Check the path.")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        paths = (Path(parent, name) for name in sorted(names) if not _is_hidden(name))
        yield from (str(path) for path in paths if path.is_file())


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_archive(file: BinaryIO) -> bool:
    if rewound(file).read(len(_ZIP_MAGIC)) == _ZIP_MAGIC:
        return True
    with text.unpacking_faults():
        start = text.decompressed(rewound(file)).read(tarfile.BLOCKSIZE)
    return start[_TAR_MAGIC_AT:].startswith(_TAR_MAGIC) and b"\0" in start


def members_of(archive: BinaryIO) -> Iterator[tuple[str, BinaryIO]]:
    """Each file's name and content. Nothing is unpacked to disk, and links are not followed."""
    packed_bytes, unpacked_bytes = archive.seek(0, os.SEEK_END), 0
    with text.unpacking_faults():
        for count, (name, size, content) in enumerate(_entries(archive), start=1):
            text.check_unpacked_size(
                unpacked_bytes := unpacked_bytes + size, packed_bytes, limits.MAX_ARCHIVE_EXPANSION
            )
            if count > limits.MAX_FILES:
                raise TraceError(f"has more than {limits.MAX_FILES:,} files, which is the limit.")
            if size > limits.MAX_PIPED_BYTES:
                raise TraceError(f"holds a file of over the limit of {limits.MAX_PIPED_BYTES / 1e9:g} GB. Unpack it.")
            path = Path(name)
            if content and not _is_hidden(path.name) and "__MACOSX" not in path.parts:
                yield path.as_posix(), io.BytesIO(content.read(size))


def _entries(archive: BinaryIO) -> Iterable[tuple[str, int, IO[bytes] | None]]:
    if rewound(archive).read(len(_ZIP_MAGIC)) == _ZIP_MAGIC:
        with zipfile.ZipFile(archive) as zipped:
            if _OFFICE_MEMBERS & {*zipped.namelist()}:
                raise TraceError(storage.NOT_TEXT, 1)
            for entry in zipped.infolist():
                yield entry.filename, entry.file_size, None if entry.is_dir() else zipped.open(entry)
        return
    stream = text.decompressed(rewound(archive))
    with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as tar:
        for member in tar:
            yield member.name, member.size, tar.extractfile(member) if member.isfile() else None
    stream.read(tarfile.RECORDSIZE)  # to its end, where a compressed archive has its checksum


class Places:
    """Where in which file each row stands. One count of lines runs on through all the files."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.labels: list[str] = []
        self._words: list[str] = []
        self._before: list[int] = []  # by file: the lines of the earlier ones
        self._last = 0

    def begin(self, label: str, word: str) -> None:
        """`word` is for what the file's lines count."""
        self.labels.append(label)
        self._words.append(word)
        self._before.append(self._last)

    def counted_on(self, lines: pl.Series) -> pl.Series:
        self._last = self._before[-1] + lines[-1]
        limits.check_row_count(self._last - 2 * len(self.labels))  # besides headers
        return lines + self._before[-1]

    def files_at(self, lines: pl.Series) -> Integers:
        """Each line's file, by the order of their names."""
        return np.argsort(np.argsort(self.labels))[np.searchsorted(self._before, lines.to_numpy()) - 1]

    def describe(self, line: int) -> str:
        at = bisect.bisect_left(self._before, line) - 1
        return f"{self._words[at]} {line - self._before[at]}" + (f" of {self.labels[at]}" if self.labels[at] else "")

    def located(self, error: TraceError) -> CascadeError:
        if error.line is None:
            return error.in_file(self.name)
        return CascadeError(f"{self.name}, {self.describe(error.line)}: {error}")
