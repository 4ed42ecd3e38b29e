"""nbval compares a chart's data, and never its pixels, which depend on the machine's fonts."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

from cascade.charts import rendering

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
DIGEST = re.compile(r"chart of [1-9]\d* rows, digest \w+")


def bar(value, font="sans-serif"):
    return {
        "config": {"font": font},
        "datasets": {"bars": [{"x": value}]},
        "data": {"name": "bars"},
        "mark": "bar",
        "encoding": {"x": {"field": "x", "type": "quantitative"}},
    }


def test_every_saved_picture_comes_with_a_digest_of_its_data():
    pictures = {"alone": 0, "within HTML": 0}
    for path in NOTEBOOKS.glob("**/*.ipynb"):
        outputs = (output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", ()))
        for bundle in (output.data for output in outputs if "data" in output):
            page = bundle.get("text/html", "")
            assert not re.search("<svg|<canvas", page), path.name
            if any(kind.startswith("image/") for kind in bundle):
                pictures["alone"] += 1
                assert DIGEST.search(bundle["text/plain"]), path.name
            for image in re.findall("<img [^>]*>", page):
                pictures["within HTML"] += 1
                assert DIGEST.search(image), path.name
    assert all(pictures.values())


@pytest.mark.slow
def test_other_pixels_pass_and_other_data_fail(tmp_path):
    def cell(saved):
        source = (
            "from IPython.display import HTML\nfrom cascade.charts.rendering import as_html\n"
            f"display(HTML(as_html({bar(1.0)}, 'A bar', 200)))"
        )
        bundle = {
            "text/html": rendering.as_html(saved, "A bar", 200),
            "text/plain": "<IPython.core.display.HTML object>",
        }
        return new_code_cell(source, execution_count=1, outputs=[new_output("display_data", bundle)])

    other_font = bar(1.0, "monospace") | {"background": "ivory"}  # in case the machine has only one font
    assert rendering.as_png(other_font) != rendering.as_png(bar(1.0))
    nbformat.write(new_notebook(cells=[cell(other_font), cell(bar(1.01))]), tmp_path / "saved.ipynb")
    shutil.copy(NOTEBOOKS / "conftest.py", tmp_path)
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "-rA", "saved.ipynb"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    assert "PASSED saved.ipynb::Cell 0" in report
    assert "FAILED saved.ipynb::Cell 1" in report
    assert "mismatch 'text/html'" in report
