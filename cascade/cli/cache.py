"""`cascade cache`."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from cascade.cache import LIMIT_VARIABLE, RunCache, TraceCache


def info() -> None:
    """Show what is cached, and how much disk space it takes."""
    from cascade.traces import public

    runs, traces = RunCache(), TraceCache()
    _print_size("runs", runs.sizes().values(), runs.folder)
    print(f"The limit is {runs.limit_bytes / 1e6:,g} MB; {LIMIT_VARIABLE} sets it.")
    _print_size("files that speed up the loading of large traces", traces.sizes().values(), traces.folder)
    _print_size("fetched files", [path.stat().st_size for path in public.folder().glob("*")], public.folder())


def clear(
    keep_mb: Annotated[float, typer.Option(min=0, help="Keep this many megabytes of the most recently used.")] = 0,
) -> None:
    """Remove cached runs and traces. The compiled engine and the fetched public traces stay."""
    print(f"Removed {RunCache().trim(keep_mb * 1e6):,} runs.")
    if removed := TraceCache().trim(keep_mb * 1e6):
        print(f"Removed {removed:,} files of large traces.")


def _print_size(what: str, sizes: Collection[int], folder: Path) -> None:
    print(f"{len(sizes):,} {what} take {sum(sizes) / 1e6:,.1f} MB in {folder}")
