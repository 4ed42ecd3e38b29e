"""What the figures compute: operating points, intervals, verdicts, and their files."""

import json
from pathlib import Path

import polars as pl
import pytest

import cascade
from cascade import catalog
from cascade.figures.claims import verdict
from cascade.figures.plan import FIGURES, STUDIES, notebooks_in
from cascade.figures.recipes import RECIPES
from cascade.figures.runs import over_seeds, t_quantile, with_goodput_ratio

NAMES = sorted(path.stem for path in FIGURES.glob("*.ipynb"))
SMALL = {"models": "llama3-70b", "overrides": {"duration_s": 100}, "seeds": 1}
MARKED_UP = "=<b>mine.csv"  # a formula in a spreadsheet, and a tag on a page


@pytest.fixture(scope="module")
def own_trace(tmp_path_factory):
    """One file for the module, so that the figures share its runs."""
    rows = (
        f"{index / 4},{300 + 1013 * index % 12_000},{2 + index % 90},{'=batch' if index % 3 else '<b>chat'}"
        for index in range(400)
    )
    path = tmp_path_factory.mktemp("user") / MARKED_UP
    path.write_text("\n".join(["arrival_s,input_tokens,output_tokens,class", *rows]))
    return path


def test_every_figure_of_the_paper_has_a_notebook():
    assert [name[3:5] for name in NAMES[:-1]] == [f"{number:02}" for number in (1, 4, 5, *range(7, 17))]
    assert NAMES[-1] == "tables"
    assert list(RECIPES) == sorted(notebooks_in([FIGURES, STUDIES]))


@pytest.mark.parametrize(("degrees", "published"), [(1, 12.706), (2, 4.303), (9, 2.262), (100, 1.984)])
def test_t_quantiles(degrees, published):
    assert t_quantile(degrees) == pytest.approx(published, abs=1e-3)


def test_intervals_by_hand():
    table = pl.DataFrame(
        {"group": [*"aaab"], "seed": [0, 1, 2, 0], "x_s": [9.0, 10, 11, 5], "x_rate": [0.9, 1, 0.95, 0]}
    )
    several, single = over_seeds(table, ["group"], "x_s", "x_rate").to_dicts()
    assert [several[name] for name in ("x_s_low", "x_s", "x_s_high")] == pytest.approx([7.516, 10, 12.484], abs=1e-3)
    assert several["x_rate_high"] == 1
    assert (single["x_s"], single["x_s_low"]) == (5, None)
    decades = over_seeds(table.head(3).with_columns(x_s=pl.Series([1.0, 10, 100])), ["group"], "x_s", logarithmic=True)
    assert decades.row(0)[1:] == pytest.approx([10, 10 ** (1 - 2.484), 10 ** (1 + 2.484)], rel=1e-3)


def test_goodput_is_divided_seed_by_seed():
    table = pl.DataFrame(
        {
            "model": "m",
            "trace": "t",
            "seed": [0, 0, 1, 1, 2, 2],
            "policy": [*"ababab"],
            "goodput_tokens_per_s": [2.0, 6, 4, 8, 0, 1],
        }
    )
    assert with_goodput_ratio(table, pl.col("policy") == "a")["goodput_ratio"].to_list() == [1, 3, 1, 2, None, None]


@pytest.mark.parametrize(
    ("claim", "values", "expected"),
    [
        ({"unit": "ratio", "at_least": 2.4}, [9.0], "holds"),
        ({"unit": "ratio", "at_least": 2.4}, [2.399], "holds"),
        ({"unit": "ratio", "at_least": 2.4}, [2.32], "near"),
        ({"unit": "ratio", "at_least": 2.4}, [2.27], "differs"),
        ({"unit": "ratio", "between": [1.1, 1.5]}, [1.0], "differs"),
        ({"unit": "ratio", "about": 0.05}, [0.0], "differs"),
        ({"unit": "rate", "between": [0.5, 0.7]}, [0.48, 0.6, 0.73], "near"),
        ({"unit": "rate", "between": [0.5, 0.7]}, [0.6, 0.0], "partly"),
        ({"unit": "rate", "between": [0.5, 0.7]}, [0.6, 0.49, 0.0], "differs"),
        ({"unit": "count", "at_most": 4000}, [0.0], "holds"),
        ({"unit": "of_target", "at_least": 1}, [0.99], "near"),
    ],
)
def test_the_rule(claim, values, expected):
    assert verdict(pl.DataFrame({"value": values}), claim) == expected


@pytest.mark.parametrize(("high", "expected"), [(2.5, "holds"), (2.39, "differs"), (None, "differs")])
def test_an_interval_that_reaches_a_claim_meets_it(high, expected):
    values = pl.DataFrame({"value": [2.0], "low": [1.5], "high": [high]})
    assert verdict(values, {"unit": "ratio", "at_least": 2.4}) == expected


def test_a_file_gets_an_interval_around_its_own_value_from_resamples(tmp_path):
    cascade.load_trace("chatbot").window(0, 100).save(tmp_path / "log.parquet")
    parameters = {"models": "llama3-70b", "traces": tmp_path / "log.parquet", "policies": "fcfs"}
    alone, drawn = (cascade.Figure("study_tpot", **parameters, seeds=seeds) for seeds in (1, 3))
    low, own, high = drawn.table.select(f"violation_rate{end}" for end in ("_low", "", "_high")).row(0)
    assert low < own == alone.table["violation_rate"].item() < high
    assert "2 resamples" in repr(drawn)


def test_the_committed_scorecard_is_a_full_run_of_every_claim():
    entries = json.loads((Path(__file__).parents[2] / "reports" / "scorecard.json").read_text())
    claims = {key: claim for figure in catalog.shipped("claims").values() for key, claim in figure.items()}
    assert sorted((entry["id"], entry["operating_point"]) for entry in entries) == sorted(
        (key, point) for key in claims for point in ("matched", "as-stated")
    )
    for entry in entries:
        assert not entry["quick"]
        assert entry["claim"] == claims[entry["id"]]["claim"]
        is_met_outright = verdict(pl.DataFrame({"value": entry["ours_range"]}), claims[entry["id"]]) == "holds"
        assert is_met_outright == (entry["verdict"] == "holds" and entry["why"] is None)
        assert entry["why"] or entry["verdict"] in ("holds", "near")
        assert entry["figure"] in RECIPES
