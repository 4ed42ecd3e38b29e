"""How long the first compile and a run's set-up take, and how soon a command stops after Ctrl-C."""

import signal
import subprocess
import tempfile
import time

import numpy as np
import polars as pl
from measuring import CASCADE_RUN, TINY, measure, report

import cascade
from cascade.backends.experiment import prepare

LONG = {"run": ("--instances", "4000"), "capacity": ()}


def stop_after_interrupt_s(command: list[str], after_s: float) -> float:
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=_heed_interrupts) as process:
        assert process.stderr is not None
        process.stderr.read(1)  # the progress bar: the engine is running
        time.sleep(after_s)
        began_s = time.perf_counter()
        process.send_signal(signal.SIGINT)
        process.communicate()
    if process.returncode != 128 + signal.SIGINT:
        raise SystemExit(f"The run ended with status {process.returncode}, and not by the interrupt.")
    return time.perf_counter() - began_s


def set_up_s(classes: int) -> float:
    index = np.arange(1_000_000)
    columns = {
        "arrival_s": index / 100,
        "input_tokens": 100,
        "output_tokens": 9,
        "class": (index % classes).astype(str),
    }
    scenario = cascade.Scenario(trace=pl.DataFrame(columns))
    began_s = time.perf_counter()
    prepare(scenario)
    return time.perf_counter() - began_s


def _heed_interrupts() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def main() -> None:
    with tempfile.TemporaryDirectory() as empty:
        cold, warm = (measure([*CASCADE_RUN, *TINY], {"CASCADE_CACHE_DIR": empty}) for _ in range(2))
    report("a tiny run of four policies, first compile included", cold.wall_s, "s", at_most=60)
    report("the same again", warm.wall_s, "s")
    measure([*CASCADE_RUN, *TINY])
    for name in ("run", "capacity"):
        # A new seed each time, so that no run is in the cache.
        commands = ([*CASCADE_RUN[:-1], name, *LONG[name], "--seed", str(time.time_ns())] for _ in range(5))
        worst_s = max(stop_after_interrupt_s(command, 0.3 + 0.7 * place) for place, command in enumerate(commands))
        report(f"from Ctrl-C to the exit of {name}, worst of five", worst_s, "s", at_most=1)
    set_up_s(10)
    report("set-up of 1,000,000 requests: 10,000 classes ÷ 10", set_up_s(10_000) / set_up_s(10), "×")


if __name__ == "__main__":
    main()
