"""The same experiment on Vidur's event loop. Only this file can be imported without Vidur."""

import importlib.metadata
import importlib.util
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from cascade.backends.cluster.bookkeeping import Outcomes
from cascade.backends.experiment import Experiment
from cascade.errors import CascadeError
from cascade.progress import Progress

VERSION = "0.0.26"

_NOT_ON_VIDUR = {"prefill_instances": "disaggregation", "draft_tokens": "speculative decoding"}

# Vidur numbers its events and replicas with counters that the whole process shares.
_RUNNING = threading.Lock()


def run(experiment: Experiment, report: Progress) -> Outcomes:
    """`report` is called many times a second, and stops the run by raising."""
    for name, feature in _NOT_ON_VIDUR.items():
        if getattr(experiment.scenario, name):
            raise CascadeError(f"The vidur backend does not model {feature}. Set backend to native, or {name} to 0.")
    with borrowed():
        from cascade.backends.vidur import driver

        return driver.run(experiment, report)


def check_installed() -> None:
    found = importlib.metadata.version("vidur") if importlib.util.find_spec("vidur") else None
    if found != VERSION:
        raise CascadeError(
            f"The vidur backend needs Vidur {VERSION}, {f'not {found}' if found else 'which is not installed'}. "
            'Run: pip install "cascade-serving[vidur]". It has wheels for Linux on x86-64, up to Python 3.13.'
        )


@contextmanager
def borrowed() -> Iterator[None]:
    """Vidur, imported, silent and for this thread alone. Afterwards it is as it was found."""
    check_installed()
    with _RUNNING:
        logger = logging.getLogger("vidur")
        level, handlers, propagate = logger.level, logger.handlers.copy(), logger.propagate
        try:
            from vidur.entities import Replica  # the first import sends its log to standard output

            logger.setLevel(logging.ERROR)
            last_id, Replica._id = Replica._id, -1  # its schedulers take the first replica to be number 0
            try:
                yield
            finally:
                Replica._id = last_id
        finally:
            logger.setLevel(level)
            logger.handlers, logger.propagate = handlers, propagate
