"""Progress on standard error, for runs long enough to need it."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_QUIET_FOR_S = 1.5

Progress = Callable[[int], None]  # takes the number of requests that have ended


@contextmanager
def progress_bar(label: str, requests: int, *, shown: bool) -> Iterator[Progress]:
    with tqdm(
        desc=label,
        total=requests,
        unit=" requests",
        unit_scale=True,
        delay=_QUIET_FOR_S,
        mininterval=0.2 if sys.stderr.isatty() else 1.0,
        miniters=0,
        leave=False,
        disable=not shown or bool(os.environ.get("TQDM_DISABLE")),
    ) as bar:

        def advance_to(ended: int) -> None:
            bar.update(ended - bar.n)

        yield advance_to
