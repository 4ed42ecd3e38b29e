"""`cascade cache`."""

from pathlib import Path
from typing import Annotated

import typer

from cascade import storage
from cascade.runs.cache import LIMIT_VARIABLE, RunCache


def info() -> None:
    """Show what is cached, and how much room it takes."""
    from cascade.traces import cache as trace_cache
    from cascade.traces import public

    cache = RunCache()
    _print_size("runs", cache.sizes(), cache.folder)
    print(f"The limit is {cache.limit_bytes / 1e6:,g} MB; {LIMIT_VARIABLE} sets it.")
    _print_size("files of large traces, as they were read,", trace_cache.sizes(), trace_cache.folder())
    _print_size("fetched files", storage.sizes_by_use(public.folder(), "*"), public.folder())


def clear(keep_mb: Annotated[float, typer.Option(min=0, help="Keep this much of the most recently used.")] = 0) -> None:
    """Remove cached runs and traces. The compiled engine and fetched files stay."""
    from cascade.traces import cache as trace_cache

    print(f"Removed {RunCache().trim(keep_mb * 1e6):,} runs.")
    if removed := storage.trim(trace_cache.sizes(), keep_mb * 1e6):
        print(f"Removed {removed:,} files of large traces.")


def _print_size(what: str, sizes: dict[Path, int], folder: Path) -> None:
    print(f"{len(sizes):,} {what} take {sum(sizes.values()) / 1e6:,.1f} MB in {folder}")
