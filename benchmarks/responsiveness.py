"""How long the first compile takes, and how soon a run stops after Ctrl-C."""

import signal
import subprocess
import tempfile
import time

from measuring import CASCADE_RUN, TINY, measure, report

LONG = ("--instances", "4000")


def stop_after_interrupt_s() -> float:
    with subprocess.Popen([*CASCADE_RUN, *LONG], stderr=subprocess.PIPE, preexec_fn=_heed_interrupts) as process:
        assert process.stderr is not None
        process.stderr.read(1)  # the progress bar: the engine is running
        time.sleep(0.3)
        began_s = time.perf_counter()
        process.send_signal(signal.SIGINT)
        process.communicate()
    if process.returncode != 128 + signal.SIGINT:
        raise SystemExit(f"The run ended with status {process.returncode}, and not by the interrupt.")
    return time.perf_counter() - began_s


def _heed_interrupts() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def main() -> None:
    with tempfile.TemporaryDirectory() as empty:
        cold, warm = (measure([*CASCADE_RUN, *TINY], {"CASCADE_CACHE_DIR": empty}) for _ in range(2))
    report("a tiny run of four policies, first compile included", cold.wall_s, "s", at_most=60)
    report("the same again", warm.wall_s, "s")
    measure([*CASCADE_RUN, *TINY])
    report("from Ctrl-C to exit, worst of five", max(stop_after_interrupt_s() for _ in range(5)), "s", at_most=1)


if __name__ == "__main__":
    main()
