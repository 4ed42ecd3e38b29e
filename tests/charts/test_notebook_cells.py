"""The notebooks' cells, as a user changes them."""

import ast

import nbformat
import pytest

import cascade
from cascade import locations


def cells_of(path):
    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def test_no_cell_asserts():
    trees = [ast.parse(cell) for path in locations.NOTEBOOKS.rglob("[!.]*.ipynb") for cell in cells_of(path)]
    assert len(trees) > 100
    assert [ast.unparse(node) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Assert)] == []


@pytest.mark.parametrize("name", ["00_start_here", "capacity", "own_policy"])
def test_changing_only_the_trace_plays_it_whole_at_its_own_rate(name, table_trace, monkeypatch):
    monkeypatch.setattr(cascade.charts, "enable_offline", lambda: None)
    path, names = table_trace((0, 9, 2), (3000, 9, 2)), {}
    for cell in cells_of(locations.NOTEBOOKS / f"{name}.ipynb"):
        if "scenario" not in names:
            exec(cell.replace('trace = "mixed"', f"trace = {str(path)!r}"), names)
    summary = cascade.simulate(names["scenario"]).summary
    assert (summary["requests"], summary["window_s"]) == (2, 3000)
