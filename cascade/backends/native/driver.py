"""The engine as Python sees it: compile it, run it in slices, and collect what happened."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numba
import numpy as np
import polars as pl
from numba.core import event

from cascade.backends.experiment import Experiment
from cascade.backends.metrics import Outcomes
from cascade.backends.native.loop import advance
from cascade.backends.native.state import REJECTED, Cluster, new_cluster
from cascade.backends.native.watchers import Watcher
from cascade.progress import Progress
from cascade.scheduler.hooks import HOOKS_TYPE, Hooks, blamed

# Compiled code ignores Ctrl-C, so it comes back to Python about this often.
_SLICE_S = 0.05
_COMPILING = threading.Lock()

_LEDGER_COLUMNS = (
    *("first_token_s", "last_token_s", "max_token_gap_s", "queue_s", "restore_s", "preempt_s", "prefill_s"),
    *("hbm_tokens", "dram_tokens", "nvme_tokens", "was_in_tier2", "decode_preemptions"),
    *("arrival_decodes", "arrival_context_tokens", "planned_reuse_tokens"),
)


def run(experiment: Experiment, report: Progress, watcher: Watcher | None = None) -> Outcomes:
    """`report` is called many times a second, and stops the run by raising."""
    began_cpu_s = time.thread_time()
    cluster = watcher.prepare(new_cluster(experiment)) if watcher else new_cluster(experiment)
    cpu_s = time.thread_time() - began_cpu_s
    advance_by, hooks = compile_engine(cluster), experiment.hooks

    report(0)
    events = 10 if watcher else 1000
    while cluster.clock.ended < len(cluster.requests):
        began_cpu_s = time.thread_time()
        with _ctrl_c_deferred(), blamed(hooks, cluster.state):
            advance_by(cluster, hooks, events)
        slice_s = time.thread_time() - began_cpu_s
        cpu_s += slice_s
        most = watcher.look(cluster, events) if watcher else 4 * events
        events = max(1, min(most, int(events * _SLICE_S / max(slice_s, 1e-6))))
        report(int(cluster.clock.ended))
    return outcomes_of(cluster, cpu_s)


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """One that came while Numba unpacked the arguments would turn into some other exception."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    pressed = []
    handler = signal.signal(signal.SIGINT, lambda number, frame: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)


def compile_engine(cluster: Cluster) -> Callable[[Cluster, Hooks, int], None]:
    """`advance`, taking any policy's hooks as function pointers."""
    with _COMPILING, event.install_listener("numba:compile", _CompileNotice()):
        entry = cast(Any, advance).compile((numba.typeof(cluster), HOOKS_TYPE, numba.int64))
    return cast(Callable[[Cluster, Hooks, int], None], entry)


class _CompileNotice(event.Listener):  # type: ignore[misc]
    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"] is advance:
            print("Compiling the engine. This happens once, and takes about half a minute.", file=sys.stderr)

    def on_end(self, ended: Any) -> None:
        """Numba requires both."""


def outcomes_of(cluster: Cluster, cpu_s: float) -> Outcomes:
    requests, ledgers, claims = (np.asarray(table) for table in (cluster.requests, cluster.ledgers, cluster.kv.claims))
    from_requests = ("arrival_s", "budget_s", "generated_tokens", "preemptions")
    columns = {
        **{name: requests[name] for name in from_requests},
        **{name: ledgers[name] for name in _LEDGER_COLUMNS},
        "instance": claims["instance"],
        "rejected": ledgers["phase"] == REJECTED,
    }
    table = pl.DataFrame({name: np.ascontiguousarray(column) for name, column in columns.items()})
    return Outcomes(table, cpu_s)
