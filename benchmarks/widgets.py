"""From a key press on a slider to the redrawn chart, in JupyterLab in Chromium. Run with `PYTHONPATH=tests`."""

import statistics
import tempfile
import time
from typing import Any

from chromium import cascade_lab, chart_of, launch_chromium, slider_of, wait_for_another_chart
from measuring import report, warm_up

# The what-if writes down its engine's time, which a page does not show.
WHAT_IF = """
import cascade
what_if = cascade.widgets.WhatIf({})
def note(_):
    with open("engine_s", "w") as file:
        print(*(each.summary["engine_cpu_s"] for each in what_if._runs["now"].comparison.values()), file=file)
what_if.canvas.widget.children[0].observe(note, "value")
what_if
"""
SCENARIOS = {"two hours": "", "ten minutes": "cascade.Scenario(load=1.1, duration_s=600)"}
LOAD_KEYS = ["ArrowRight"] * 3 + ["ArrowLeft"] * 5  # from 1.1 up to 1.25, and down to 1


def redraw_s(page: Any, label: str, key: str) -> float:
    time.sleep(0.5)
    chart = chart_of(page)
    slider_of(page, label).focus()
    began_s = time.perf_counter()
    page.keyboard.press(key)
    wait_for_another_chart(page, chart)
    return time.perf_counter() - began_s


def main() -> None:
    warm_up()
    with tempfile.TemporaryDirectory() as folder, launch_chromium() as browser, cascade_lab(browser, folder) as lab:
        page = lab.open_widget("import cascade\ncascade.widgets.BudgetExplorer()")
        times_s = [redraw_s(page, "Waited, s", "ArrowRight") for _ in range(20)]
        report("Budget explorer, median of 20", statistics.median(times_s), "s", at_most=0.3)
        report("Budget explorer, slowest", max(times_s), "s", at_most=0.3)
        page.close()
        for name, scenario in SCENARIOS.items():
            page, moves = lab.open_widget(WHAT_IF.format(scenario)), []
            for key in LOAD_KEYS:
                seconds = redraw_s(page, "Load", key)
                time.sleep(0.2)
                moves.append((seconds, [*map(float, (lab.folder / "engine_s").read_text().split())]))
            report(f"What-if on {name}, median", statistics.median(seconds for seconds, _ in moves), "s")
            for label, engine_s in (("of both runs", sum), ("of the slower run", max)):
                shares = [seconds / (1.5 * engine_s(each) + 0.5) for seconds, each in moves]
                report(
                    f"  ÷ (1.5 × the engine's time {label} + 0.5 s), median", statistics.median(shares), "×", at_most=1
                )
                report("  slowest", max(shares), "×", at_most=1)
            page.close()


if __name__ == "__main__":
    main()
