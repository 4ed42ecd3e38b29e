"""The `compiled` decorator, and where its results are kept."""

import hashlib
import tempfile
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from cascade import locations
from cascade.cache import cache_root
from cascade.errors import CascadeWarning

Function = TypeVar("Function", bound=Callable[..., Any])

# All that compiled code is made of, constants included.
_SOURCES = (
    *("compiler/*.py", "records.py", "estimator.py", "scheduler/*.py", "kv/*.py"),
    *("backends/native/*.py", "profiles/step_times.py", "traces/prefix_tree.py", "traces/describing.py"),
)


def compiled(function: Function) -> Function:
    """Compile on first use, and keep the result on disk. The function may not allocate arrays.

    Forbidding that lets Numba drop the reference counting that it would do at every call.
    """
    dispatcher = numba.njit(nogil=True, _nrt=False, error_model="numpy")(function)
    _share_one_version(dispatcher)
    # Pickled by name, so that another machine uses its own compiled copy.
    dispatcher.__reduce_ex__ = lambda protocol: function.__qualname__
    if folder := _cache_folder():
        # Numba reads this setting only while caching is being enabled, so other users of it are unaffected.
        theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            dispatcher.enable_caching()
        finally:
            numba.config.CACHE_DIR = theirs
    return cast(Function, dispatcher)


def sources_digest(package: Path = locations.PACKAGE) -> str:
    """The cache's key. Numba's own misses an edit in a module that a cached function calls into."""
    digest = hashlib.sha256(numba.__version__.encode())
    for pattern in _SOURCES:
        for source in sorted(package.glob(pattern)):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _share_one_version(dispatcher: Any) -> None:
    """Stop Numba from compiling the function again for each constant and integer width that callers pass."""
    resolve = dispatcher.get_call_template

    def widened(argument: Any) -> Any:
        return numba.int64 if isinstance(argument, numba.types.Integer) else numba.types.unliteral(argument)

    dispatcher.get_call_template = lambda arguments, keywords: resolve(tuple(map(widened, arguments)), keywords)


@cache
def _cache_folder() -> Path | None:
    root = cache_root()
    folder = Path(root, "engine", sources_digest())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        message = (
            f"Cannot keep the compiled engine in {root} ({error.strerror}), so every process will compile it. "
            "Set CASCADE_CACHE_DIR to a folder that you can write to."
        )
        warnings.warn(message, CascadeWarning, stacklevel=2)
        return None
    return folder
