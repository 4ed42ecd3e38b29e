"""The public traces: where they are kept, and fetching them by checksum."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cascade import catalog, storage
from cascade.cache import cache_root, checksum_at
from cascade.errors import CascadeError, unknown_name

_TIMEOUT_S = 30
_CHUNK_BYTES = 1 << 16


class PublicFile(NamedTuple):
    trace: str
    url: str
    bytes: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def path(self) -> Path:
        return folder() / self.name

    def is_at(self, path: Path) -> bool:
        return path.is_file() and path.stat().st_size == self.bytes and checksum_at(path) == self.sha256


def folder() -> Path:
    return cache_root() / "public"


def files_of(trace: str) -> dict[str, PublicFile]:
    """By class."""
    known = catalog.shipped("public_traces")
    if trace not in known:
        raise unknown_name("public trace", trace, known)
    return {name: PublicFile(trace, **about) for name, about in known[trace]["files"].items()}


def fetched_path(file: PublicFile) -> str:
    if not file.path.is_file():
        raise CascadeError(f"{file.name} has not been fetched. Run: cascade trace fetch {file.trace}")
    return str(file.path)


def download(file: PublicFile, mirror: str | None = None) -> None:
    """`mirror` is the address of a folder that has the file under its own name."""
    import pooch

    url = f"{mirror.rstrip('/')}/{file.name}" if mirror else file.url
    if not url.startswith(("http://", "https://")):
        raise CascadeError(f"A mirror's address starts with http:// or https://, unlike {mirror!r}.")
    storage.check_writable(folder())
    pooch.get_logger().setLevel(logging.WARNING)
    fetch = pooch.HTTPDownloader(progressbar=True, chunk_size=_CHUNK_BYTES, timeout=_TIMEOUT_S)
    remedy = f"Nothing was kept. Try again, or download it yourself and run: cascade trace fetch --from {file.name}"
    try:
        pooch.retrieve(url, f"sha256:{file.sha256}", file.name, folder(), downloader=fetch)
    except OSError as error:  # which includes all that `requests` raises
        raise CascadeError(f"Cannot download {url}: {_cause(error)}. {remedy}") from None
    except ValueError:
        raise CascadeError(f"{url} does not have the pinned checksum. {remedy}") from None


def _cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    if type(error).__name__ == "IncompleteRead":
        return "the connection was cut"
    return str(getattr(error, "strerror", None) or error).partition(" for url")[0]


def adopt(path: Path, wanted: Iterable[PublicFile]) -> None:
    """Copy a file that the user has downloaded, or all such in a folder. Their checksums tell which they are."""
    if not path.exists():
        raise CascadeError(f"Cannot read {path}: there is no such file or folder. Check the path.")
    candidates = sorted(path.iterdir()) if path.is_dir() else [path]
    found = {file: candidate for file in wanted for candidate in candidates if file.is_at(candidate)}
    if not found:
        raise CascadeError(
            f"{path} {'holds no file that has' if path.is_dir() else 'does not have'} the checksum of a public trace. "
            "A download may be cut short, or be a Git LFS pointer. Other traces need no fetching: use --trace."
        )
    for file, candidate in found.items():
        storage.write_atomically(file.path, storage.read_bytes(candidate))
