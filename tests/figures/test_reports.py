"""`cascade figures`, through papermill and into a browser."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from cascade import CascadeError
from cascade.cli.app import main
from cascade.figures.build import build
from cascade.figures.pages import write_index
from cascade.figures.plan import FIGURES, Task, plan

HOSTILE_CLASS = "<img src=x onerror=document.title=1>|*$a$*"
SMALL = ["-p", "models", "llama3-70b", "-p", "overrides", "{duration_s: 100}"]


def figures(*arguments, **options):
    command = [sys.executable, "-m", "cascade", "figures", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Two runs into one folder: a synthetic trace with intervals, then the user's own file."""
    folder = tmp_path_factory.mktemp("user")
    rows = (f"{index / 4},{300 + 1013 * index % 9000},20,{HOSTILE_CLASS}" for index in range(300))
    (folder / "mine.csv").write_text("\n".join(["arrival_s,input_tokens,output_tokens,class", *rows]))
    first = figures(
        "fig12", *SMALL, "-p", "seeds", "2", "-p", "quick", "false", "-p", "policies", "fcfs,cascade", cwd=folder
    )
    second = figures(
        "16", "--quick", *SMALL, "-p", "traces", "mine.csv", "-p", "operating_point", "as-stated", cwd=folder
    )
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, "reports/index.html\n"), (
        first.stderr + second.stderr
    )
    return folder / "reports"


@pytest.mark.slow
def test_a_figure_gets_every_file_and_the_scorecard_keeps_both_runs(reports):
    endings = {path.suffix for path in reports.glob("fig12_by_length.*")}
    assert endings == {".html", ".ipynb", ".png", ".svg", ".pdf", ".csv", ".tex", ".json"}
    entries = json.loads((reports / "scorecard.json").read_text())
    assert {(entry["figure"], entry["stand_in"], entry["quick"]) for entry in entries} == {
        ("fig12_by_length", True, False),
        ("fig16_attainment", False, True),
    }
    flat = {entry["operating_point"]: entry for entry in entries if entry["id"] == "fcfs-in-every-bin"}
    assert flat["as-stated"]["verdict"] == "differs"
    assert "The load is lighter than the paper's" in flat["as-stated"]["why"]
    assert flat["matched"]["ours_range"][1] > 0.5
    assert all(entry["claim"] in (reports / "README.md").read_text() for entry in entries)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "texts"),
    [
        ("index.html", ["holds", "differs", "cascade-literal", "traces are synthetic", "largely set by that choice"]),
        ("fig12_by_length.html", ["synthetic trace", "matched: the load", "2 seeds", "Versions: cascade"]),
        ("fig16_attainment.html", ["mine.csv (trace file)", "as-stated: every trace", HOSTILE_CLASS]),
    ],
)
def test_a_page_shows_whole_with_no_network(reports, browser, page, texts):
    tab, asked = browser.new_context(offline=True).new_page(), []
    tab.on("request", lambda request: asked.append(request.url))
    tab.on("console", lambda message: asked.append(message.text))  # where a blocked request shows
    tab.goto((reports / page).as_uri())
    assert asked == [(reports / page).as_uri()]
    widths = tab.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == (2 if page == "index.html" else 1)
    assert min(widths) > 500
    assert [text for text in texts if text not in tab.inner_text("body")] == []
    links = tab.evaluate("[...document.links].map(link => link.getAttribute('href'))")
    assert [link for link in links if link[0] != "#" and not (reports / link).exists()] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fig12", "fig08_godput"], "Did you mean 'fig08_goodput'"),
        (["fig03"], "no notebook for fig03"),
        (["-p", "polices", "fcfs"], "Did you mean 'policies'"),
        (["-p", "models", "llama3-71b"], "Did you mean 'llama3-70b'"),
        (["-p", "traces", "gone.jsonl"], "Cannot read gone.jsonl"),
        (["-p", "overrides", "{hardware: h100}"], "does not fit"),
        (["-p", "seeds"], "Give seeds once, with a value"),
    ],
)
def test_a_mistake_is_an_error_before_anything_runs(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["cascade", "figures", *arguments])
    with pytest.raises(SystemExit, match=r"^2$"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_failing_notebook_leaves_the_other_reports_and_a_status(tmp_path, table_trace):
    """No load saturates two requests, which stops Figure 12 and does not bear on Figure 4."""
    trace = table_trace((0, 100, 2), (1, 100, 2))
    done = figures("fig12", "fig04", "--quick", *SMALL, "-p", "traces", trace, "--out", tmp_path / "out")
    assert done.returncode == 1
    assert "fig12_by_length failed: No load makes FCFS" in done.stderr
    assert "<img" in (tmp_path / "out/fig04_deep_tier.html").read_text()
    assert "fig12_by_length failed" in (tmp_path / "out/index.html").read_text()
    assert [path.name for path in (tmp_path / "out").glob("fig12*")] == ["fig12_by_length.failed.ipynb"]


@pytest.mark.slow
def test_a_kernel_that_dies_leaves_the_figures_last_report(reports, tmp_path):
    out = shutil.copytree(reports, tmp_path / "out")
    notebook = nbformat.read(FIGURES / "fig12_by_length.ipynb", as_version=4)
    notebook.cells[2].source = "import os; os._exit(1)"
    nbformat.write(notebook, tmp_path / "fig12_by_length.ipynb")
    assert "kernel died" in build([Task(tmp_path / "fig12_by_length.ipynb", {})], out)["fig12_by_length"]
    assert (out / "fig12_by_length.html").read_bytes() == (reports / "fig12_by_length.html").read_bytes()


def test_somebody_elses_readme_is_not_overwritten(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(CascadeError, match="Choose another --out"):
        build(plan(["fig04"], {}), tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_a_version_1_figure_is_still_indexed(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "formats/v1/fig12_by_length.json", tmp_path)
    write_index(tmp_path, ["fig12_by_length"], {})
    stored = json.loads((tmp_path / "fig12_by_length.json").read_text())
    assert json.loads((tmp_path / "scorecard.json").read_text()) == stored["claims"] != []


@pytest.mark.slow
def test_nbval_fails_when_a_result_changes(tmp_path):
    """Only the chart is kept, whose picture nbval ignores: its digest must give the change away."""
    shutil.copy(FIGURES.parent / "conftest.py", tmp_path)
    (folder := tmp_path / "figures").mkdir()
    notebook = nbformat.read(FIGURES / "fig04_deep_tier.ipynb", as_version=4)
    del notebook.cells[3:]
    nbformat.write(notebook, folder / "same.ipynb")
    notebook.cells[1].source = notebook.cells[1].source.replace("overrides = {}", "overrides = {'nvme_gb_per_s': 12.1}")
    nbformat.write(notebook, folder / "changed.ipynb")
    notebook.cells = [nbformat.v4.new_code_cell("assert figure")]  # a name from the others, whose kernel it shares
    nbformat.write(notebook, folder / "undefined.ipynb")
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "-v", "-p", "no:cacheprovider"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    assert "2 failed, 3 passed" in output
    assert "FAILED figures/changed.ipynb::Cell 1" in output
    assert "name 'figure' is not defined" in output
