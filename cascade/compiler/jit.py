"""The `compiled` decorator, and where its results are kept."""

import contextlib
import hashlib
import shutil
import tempfile
import threading
import time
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

# With NUMBA_DISABLE_JIT=1 everything runs as plain Python, slowly, so that a debugger can step through it.
IS_INTERPRETED = bool(numba.config.DISABLE_JIT)
OPTIONS = {"_nrt": False, "error_model": "numpy"}

# All that compiled code is made of, constants included.
_SOURCES = (
    *("compiler/*.py", "records.py", "estimator.py", "scheduler/**/*.py", "kv/*.py"),
    *("backends/cluster/*.py", "backends/native/loop.py"),
    *("profiles/step_times.py", "traces/prefix_tree.py", "traces/describing.py"),
)
_DIGEST_LENGTH = 16
_MOST_ENGINES = 3  # so that a few environments or branches can take turns
_UNUSED_FOR_S = 14 * 86_400
_ENABLING_CACHE = threading.Lock()


def compiled(function: Function) -> Function:
    """Compile on first use, and keep the result on disk. The function may not allocate arrays.

    Forbidding that lets Numba drop the reference counting that it would do at every call.
    """
    return _compiled(function, nogil=False)


def compiled_without_gil(function: Function) -> Function:
    """The same, for a call long enough that other threads should run meanwhile."""
    return _compiled(function, nogil=True)


def inlined(function: Function) -> Function:
    """For a function with one caller. Numba optimises all callees anew in each caller, so depth is slow to compile."""
    return function if IS_INTERPRETED else cast(Function, numba.njit(inline="always", **OPTIONS)(function))


def compile_for(function: Function, *examples: object) -> Function:
    """Compile it now, for arguments like these. What this returns takes only such, and is quicker to call."""
    if IS_INTERPRETED:
        return function
    return cast(Function, cast(Any, function).compile(tuple(map(numba.typeof, examples))))


def _compiled(function: Function, *, nogil: bool) -> Function:
    if IS_INTERPRETED:
        return function
    # Only a hook is ever called through a pointer, and that entry point takes time to compile.
    is_hook = function.__code__.co_varnames[:3] == ("request", "instance", "state")
    dispatcher = numba.njit(nogil=nogil, no_cfunc_wrapper=not is_hook, **OPTIONS)(function)
    _share_one_version(dispatcher)
    # Pickled by name, so that another machine uses its own compiled copy.
    dispatcher.__reduce_ex__ = lambda protocol: function.__qualname__
    # A private function is kept on disk as a part of those that call it.
    if not function.__name__.startswith("_") and (folder := _cache_folder()):
        # Numba reads this setting only while caching is being enabled, so other users of it are unaffected.
        with _ENABLING_CACHE:
            theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
            try:
                dispatcher.enable_caching()
            finally:
                numba.config.CACHE_DIR = theirs
        _recompile_if_damaged(dispatcher._cache)
    return cast(Function, dispatcher)


def _recompile_if_damaged(kept: Any) -> None:
    load = kept.load_overload

    def load_or_forget(signature: Any, context: Any) -> Any:
        try:
            return load(signature, context)
        except Exception:  # a damaged pickle can raise anything
            kept.flush()
            return None

    kept.load_overload = load_or_forget


def sources_digest(package: Path = locations.PACKAGE) -> str:
    """The cache's key. Numba's own misses an edit in a module that a cached function calls into."""
    digest = hashlib.sha256(numba.__version__.encode())
    for pattern in _SOURCES:
        for source in sorted(package.glob(pattern)):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:_DIGEST_LENGTH]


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
        folder.touch()
    except OSError as error:
        message = (
            f"Cannot keep the compiled engine in {root} ({error.strerror}), so every process will compile it. "
            "Set CASCADE_CACHE_DIR to a folder that you can write to."
        )
        warnings.warn(message, CascadeWarning, stacklevel=2)
        return None
    _prune(folder.parent)
    return folder


def _prune(engines: Path) -> None:
    """Every upgrade, and every edit of the engine, leaves a compiled copy behind."""
    with contextlib.suppress(OSError):  # another process may be pruning too
        used_s = {folder: folder.stat().st_mtime for folder in engines.glob("[0-9a-f]" * _DIGEST_LENGTH)}
        for place, folder in enumerate(sorted(used_s, key=used_s.__getitem__, reverse=True)):
            if place >= _MOST_ENGINES or used_s[folder] < time.time() - _UNUSED_FOR_S:
                shutil.rmtree(folder, ignore_errors=True)
