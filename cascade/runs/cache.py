"""Finished runs on disk, one small file each. Files appear whole, so processes can share the folder with no lock."""

import contextlib
import hashlib
import json
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cascade import locations, storage
from cascade.errors import CascadeError, CascadeWarning

LIMIT_VARIABLE = "CASCADE_RUN_CACHE_MB"
_DEFAULT_LIMIT_MB = 500


class RunCache:
    def __init__(self) -> None:
        self.folder = locations.cache_root() / "runs"
        self.limit_bytes = _limit_bytes()
        self._is_writable = True

    def get(self, key: str) -> Any:
        """None if the entry is missing or damaged."""
        path = self._path(key)
        try:
            checksum, _, content = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != _checksum(key, content):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # the least recently used go first
        return json.loads(content)

    def put(self, key: str, value: Any) -> None:
        if not self._is_writable:
            return
        content = json.dumps(value, separators=(",", ":")).encode()
        try:
            storage.write_atomically(self._path(key), _checksum(key, content) + b"\n" + content)
        except CascadeError as error:
            self._is_writable = False
            message = f"Runs are not being cached; CASCADE_CACHE_DIR says where they go. {error}"
            warnings.warn(message, CascadeWarning, stacklevel=2)

    def remember(self, key: str, compute: Callable[[], Any]) -> Any:
        if (value := self.get(key)) is None:
            self.put(key, value := compute())
        return value

    def sizes(self) -> dict[Path, int]:
        """Each entry's bytes, from the least recently used on."""
        return storage.sizes_by_use(self.folder, "*.run")

    def trim(self, most_bytes: float) -> int:
        """Remove the least recently used entries until the rest fit. Returns how many went."""
        return storage.trim(self.sizes(), most_bytes)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.run"


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).hexdigest().encode()


def _limit_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT_MB
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e6
    raise CascadeError(f"{LIMIT_VARIABLE} must be a number of megabytes, not {text!r}.")
