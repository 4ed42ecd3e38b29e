"""`cascade cache`."""

from typing import Annotated

import typer

from cascade.sweeps.cache import LIMIT_VARIABLE, RunCache


def info() -> None:
    """Show where runs are cached, and how much room they take."""
    cache = RunCache()
    sizes = cache.sizes()
    print(f"{len(sizes):,} runs take {sum(sizes.values()) / 1e6:,.1f} MB in {cache.folder}")
    print(f"The limit is {cache.limit_bytes / 1e6:,g} MB; {LIMIT_VARIABLE} sets it.")


def clear(keep_mb: Annotated[float, typer.Option(min=0, help="Keep this much of the most recently used.")] = 0) -> None:
    """Remove cached runs. The compiled engine stays."""
    print(f"Removed {RunCache().trim(keep_mb * 1e6):,} runs.")
