"""What Cascade keeps on disk because it is slow to make again: finished runs, and large traces as they were read."""

import contextlib
import hashlib
import io
import json
import math
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, TypeVar

import platformdirs

from cascade import storage
from cascade.errors import CascadeError, CascadeWarning

Value = TypeVar("Value")

LIMIT_VARIABLE = "CASCADE_RUN_CACHE_MB"
LARGE_FILE_BYTES = 2_000_000  # a smaller one is read in a moment

_DEFAULT_LIMIT_MB = 500
_CLOCK_TICK_S = 2  # of the coarsest file system
# Only these are ever removed: the folder may be one in which the user keeps files too.
_ENTRY_NAMES = "[0-9a-f]" * 64 + ".*"


def cache_root() -> Path:
    """The folder that holds every cache. It can be deleted at any time."""
    return storage.expanded(os.environ.get("CASCADE_CACHE_DIR") or platformdirs.user_cache_dir("cascade"))


class DiskCache:
    """A folder with one file for each key, which is a SHA-256. The least recently used are removed first.

    Files appear whole, so processes can share the folder with no lock.
    """

    SUFFIX: ClassVar[str]

    def __init__(self, name: str, limit_bytes: float, *, warns: bool) -> None:
        self.folder = cache_root() / name
        self.limit_bytes = limit_bytes
        self._warns = warns

    def read(self, key: str, parse: Callable[[BinaryIO], Value]) -> Value | None:
        """None if the entry is missing, or so damaged that `parse` raises a ValueError."""
        try:
            with storage.opened(self._path(key)) as file:
                value = parse(file)
        except ValueError:
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path(key))
        return value

    def write(self, key: str, fill: Callable[[BinaryIO], object]) -> None:
        """A folder that cannot be written to is no error, since without a cache Cascade is only slower."""
        try:
            with storage.drafted(self._path(key)) as file:
                fill(file)
        except CascadeError as error:
            if self._warns:
                self._warns = False
                message = f"{self.folder.name.title()} are not being cached; CASCADE_CACHE_DIR says where they go."
                warnings.warn(f"{message} {error}", CascadeWarning, stacklevel=3)

    def get(self, key: str) -> Any:
        """The plain data that `put` stored, or None if it is missing or damaged."""

        def parse(file: BinaryIO) -> Any:
            checksum, _, content = file.read().partition(b"\n")
            return json.loads(content) if checksum == _entry_checksum(key, content) else None

        return self.read(key, parse)

    def put(self, key: str, value: Any) -> None:
        content = json.dumps(value, separators=(",", ":")).encode()
        self.write(key, lambda file: file.write(_entry_checksum(key, content) + b"\n" + content))

    def remember(self, key: str, compute: Callable[[], Any]) -> Any:
        if (value := self.get(key)) is None:
            self.put(key, value := compute())
        return value

    def sizes(self) -> dict[Path, int]:
        """Each entry's bytes, from the least recently used on."""
        found = {}
        for path in self.folder.glob(_ENTRY_NAMES):
            with contextlib.suppress(OSError):  # another process may have just removed it
                found[path] = path.stat()
        return {path: found[path].st_size for path in sorted(found, key=lambda path: found[path].st_mtime_ns)}

    def trim(self, most_bytes: float) -> int:
        """Remove the least recently used entries until the rest fit. Returns how many went."""
        sizes = self.sizes()
        removed, excess = 0, sum(sizes.values()) - most_bytes
        for path, size in sizes.items():
            if excess <= 0 < most_bytes:
                break
            with contextlib.suppress(OSError):
                path.unlink()
                removed += 1
            excess -= size
        return removed

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}{self.SUFFIX}"


class RunCache(DiskCache):
    """The summaries of finished runs."""

    SUFFIX = ".run"

    def __init__(self) -> None:
        super().__init__("runs", _run_limit_bytes(), warns=True)


class TraceCache(DiskCache):
    """Large trace files as they were last read, and the checksums of large files."""

    SUFFIX = ".trace"

    def __init__(self) -> None:
        super().__init__("traces", 2e9, warns=False)


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def checksum(file: BinaryIO) -> str:
    """The file's SHA-256. That of a large file is remembered for as long as its size and times stay the same."""
    status = None if isinstance(file, io.BytesIO) else os.fstat(file.fileno())
    if status and status.st_size >= LARGE_FILE_BYTES:
        has_settled = time.time() - max(status.st_mtime, status.st_ctime) > _CLOCK_TICK_S  # so a change would show
        if has_settled:
            key = key_of(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            return str(TraceCache().remember(key, lambda: _sha256(file)))
    return _sha256(file)


def checksum_at(path: storage.PathLike) -> str:
    with storage.opened(path) as file:
        return checksum(file)


def _sha256(file: Any) -> str:
    if not file.seekable():
        raise CascadeError(f"{file.name} is a pipe, and this needs to read it more than once. Save it as a file.")
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def _entry_checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).hexdigest().encode()


def _run_limit_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT_MB
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e6
    raise CascadeError(f"{LIMIT_VARIABLE} must be a number of megabytes, not {text!r}.")
