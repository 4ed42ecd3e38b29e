"""Progress, for runs long enough to need it: on standard error, or in a notebook's cell."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

_QUIET_FOR_S = 1.5

Progress = Callable[[int], None]  # takes how many have ended


def ignore_progress(ended: int) -> None:
    """For a run that nobody watches."""


class _CellLine:
    """A line of a cell's output that can vanish. Jupyter keeps a red strip for whatever went to standard error."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._display: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        bundle = {"text/plain": text.strip()} if text.strip() else {}
        if self._display:
            self._display.update(bundle, raw=True)
        elif bundle:
            self._display = display(bundle, raw=True, display_id=True)  # type: ignore[no-untyped-call]

    def flush(self) -> None:
        """Each write is sent at once."""


def _is_watched_in_a_notebook() -> bool:
    """A program that runs a notebook, such as papermill, allows no input, and shows only standard error."""
    kernel = getattr(ipython.get_ipython(), "kernel", None) if (ipython := sys.modules.get("IPython")) else None
    return bool(hasattr(kernel, "get_parent") and kernel.get_parent().get("content", {}).get("allow_stdin"))  # type: ignore[union-attr]


@contextmanager
def progress_bar(label: str, total: int | None, unit: str, *, shown: bool) -> Iterator[Progress]:
    with tqdm(
        file=_CellLine() if _is_watched_in_a_notebook() else sys.stderr,
        desc=label,
        total=total,
        unit=f" {unit}",
        unit_scale=(total or 0) >= 10_000,
        delay=_QUIET_FOR_S,
        mininterval=0.2 if sys.stderr.isatty() else 1.0,
        miniters=0,
        leave=False,
        disable=not shown or bool(os.environ.get("TQDM_DISABLE")),
    ) as bar:
        has_begun = False

        def advance_to(ended: int) -> None:
            nonlocal has_begun
            if ended or has_begun:
                bar.update(ended - bar.n)
            else:
                bar.unpause()  # compiling is no part of the run's pace
            has_begun = True

        yield advance_to
