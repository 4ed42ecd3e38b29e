"""What the figures compute: operating points, intervals, verdicts, and their files."""

import csv
import json
from pathlib import Path

import polars as pl
import pytest

import cascade
from cascade import catalog
from cascade.backends.experiment import prepare
from cascade.charts.rendering import as_svg, specification
from cascade.figures import operating_point
from cascade.figures.claims import verdict
from cascade.figures.operating_point import clusters, offered_work
from cascade.figures.plan import FIGURES, STUDIES, notebooks_in
from cascade.figures.recipe import leads
from cascade.figures.recipes import RECIPES
from cascade.figures.runs import over_seeds, scenarios, t_quantile, with_goodput_ratio
from cascade.figures.setup import Setup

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
        ({"unit": "ratio", "at_least": 2.4}, [2.0], "holds"),
        ({"unit": "ratio", "at_least": 2.4}, [9.0], "holds"),
        ({"unit": "ratio", "at_least": 2.4}, [1.7], "partly"),
        ({"unit": "ratio", "at_least": 2.4}, [1.5], "differs"),
        ({"unit": "ratio", "about": 0.05}, [0.0], "differs"),
        ({"unit": "ratio", "about": 0.05}, [0.5], "differs"),
        ({"unit": "rate", "between": [0.5, 0.7]}, [0.45, 0.75], "holds"),
        ({"unit": "rate", "between": [0.5, 0.7]}, [0.6, 0.0], "partly"),
        ({"unit": "rate", "between": [0.5, 0.7]}, [0.6, 0.0, 0.0], "differs"),
        ({"unit": "rate", "at_most": 0.15}, [0.29, 0.29], "partly"),
        ({"unit": "count", "at_most": 4000}, [0.0], "holds"),
        ({"unit": "of_target", "at_least": 1}, [0.99], "partly"),
    ],
)
def test_the_rule(claim, values, expected):
    assert verdict(values, claim) == expected


def test_the_literal_policy_is_ranked_in_cascades_place():
    policies = ["fcfs", "cascade", "cascade-literal"]
    table = pl.DataFrame({"trace": [*"aaabbb"], "policy": policies * 2, "score": [1, 3, 2, 5, 4, 3]})
    assert [leads(table, name, pl.col("score"), "trace").item() for name in policies[1:]] == [0.5, 0.5]


def test_the_matched_load_makes_fcfs_violate_as_in_the_paper():
    (cluster,) = clusters(Setup.checked({**SMALL, "seeds": 2})).values()
    rates = [cascade.simulate(cluster.replace(policy="fcfs", seed=seed)).summary["violation_rate"] for seed in (0, 1)]
    assert cluster.instances == 6
    assert sum(rates) / 2 == pytest.approx(0.6, abs=0.02)


def test_other_traces_get_mixeds_work_on_each_instance():
    def work_each(point):
        placed = clusters(Setup.checked({**SMALL, "traces": "mixed,coder,chatbot", "operating_point": point})).values()
        return [offered_work(cluster) * cluster.load / cluster.instances for cluster in placed]

    mixed, *others = work_each("matched")
    assert others == pytest.approx([mixed] * 2, rel=0.01)
    mixed, *others = work_each("as-stated")
    assert [mixed / 2 < work <= mixed for work in others] == [True, True]  # rounding up never doubles a cluster


def test_a_chart_states_the_load_that_ran_and_what_is_assumed():
    parameters = {**SMALL, "traces": "coder", "policies": "fcfs"}
    (cluster,) = clusters(Setup.checked(parameters)).values()
    (mixed,) = clusters(Setup.checked({**parameters, "traces": "mixed"})).values()
    subtitle = " ".join(cascade.Figure("fig12_by_length", **parameters).chart.title.subtitle)
    assert f"load factor {cluster.load:.3g}×" in subtitle
    assert f"{mixed.load:.3g}×" not in subtitle
    assert "the NVMe speed, are assumed" in subtitle


def test_offered_work_tells_where_a_cluster_saturates():
    scenario = cascade.Scenario(trace="tool-agent", model="llama3-70b", instances=1, duration_s=300, policy="fcfs")
    full_load = 1 / offered_work(scenario)
    below, above = (
        cascade.simulate(scenario.replace(load=full_load * share)).summary["violation_rate"] for share in (0.7, 1.3)
    )
    assert below < 0.05
    assert above > 0.8


def test_offered_work_is_cached_until_its_formula_is_edited(tmp_path, monkeypatch):
    scenario, edited = cascade.Scenario(trace="tool-agent", duration_s=30), tmp_path / "operating_point.py"
    before = offered_work(scenario)
    monkeypatch.setattr(operating_point, "_offered_work", lambda scenario: 2 * before)
    assert offered_work(scenario) == before
    edited.write_text("another formula")
    monkeypatch.setattr(operating_point, "__file__", str(edited))
    assert offered_work(scenario) == 2 * before


def test_a_trace_that_no_load_saturates(table_trace):
    with pytest.raises(cascade.CascadeError, match="Set operating_point to as-stated"):
        cascade.Figure("fig12_by_length", **SMALL, traces=table_trace((0, 100, 2), (1, 100, 2)))


def test_a_figures_numbers_are_the_simulations():
    figure = cascade.Figure("fig12_by_length", **SMALL, policies="sjf")
    (cluster,) = clusters(Setup.checked(SMALL)).values()
    scenario = cascade.Scenario(model="llama3-70b", instances=6, duration_s=100, policy="sjf", load=cluster.load)
    scenario = scenario.replace(router="prefix-aware")
    assert figure.table["violation_rate"].n_unique() > 3
    assert figure.table["violation_rate"].to_list() == cascade.simulate(scenario).summary["violation_rate_by_length"]


def test_figure_4_puts_the_prefix_where_it_says():
    table = cascade.Figure("fig04_deep_tier", models="qwen2.5-72b-mha", policies="fcfs").table.filter(hit_rate=0.5)
    gigabytes = 32_768 * 1_310_720 / 1e9
    by_hand = [0, 0.0001 + gigabytes / 900, 0.0011 + gigabytes / 900 + gigabytes / 12]
    assert table["tier"].to_list() == ["HBM", "DRAM", "NVMe"]
    assert table["restore_s"].to_list() == pytest.approx(by_hand)


def test_figure_7_is_exact_on_an_idle_cluster(table_trace):
    trace = table_trace(*((10 * index, 700 * index, 2) for index in range(1, 12)))
    table = cascade.Figure(
        "fig07_estimator", **SMALL, traces=trace, policies="cascade", operating_point="as-stated"
    ).table
    errors_s = table["mean_absolute_error_s"].to_list()
    assert errors_s[:3] == pytest.approx([0, 0, 0], abs=1e-9)
    assert min(errors_s[3:]) > 1e-3  # these two assume a busy instance
    assert table["underestimate_rate"].to_list()[3:] == [0, 0]


def test_every_run_of_a_cluster_has_the_same_derived_targets():
    def chunks(cluster):
        return [({}, cluster.replace(chunk_size=size)) for size in (256, 2048)]

    setup = Setup.checked(
        {**SMALL, "models": "qwen3-32b", "policies": "fcfs", "seeds": 2, "operating_point": "as-stated"}
    )
    (cluster,) = clusters(setup).values()
    targets = prepare(cluster).targets
    assert prepare(cluster.replace(chunk_size=256)).targets != targets != prepare(cluster.replace(seed=1)).targets
    assert [prepare(scenario).targets for _, scenario in scenarios(setup, chunks)] == [targets] * 4


@pytest.mark.parametrize("name", NAMES)
def test_a_figure_takes_several_models_traces_and_seeds(name, own_trace):
    figure = cascade.Figure(
        name,
        models="qwen3-32b,llama3-70b",
        traces=[own_trace, "reasoning"],
        policies="sjf",
        seeds=2,
        operating_point="as-stated",
        overrides={"duration_s": 100},
    )
    drawn = as_svg(specification(figure.chart)).decode()
    assert [text for text in ("qwen3-32b", "llama3-70b", "reasoning (synthetic trace)") if text not in drawn] == []
    if intervals := [column for column in figure.table.columns if column.endswith("_low")]:
        known = figure.table.group_by("trace").agg(pl.col(intervals[0]).is_not_null().any())
        assert dict(known.rows()) == {MARKED_UP: False, "reasoning": True}
    else:
        assert not RECIPES[name].has_operating_point


@pytest.mark.parametrize("name", NAMES)
def test_a_figure_of_the_users_own_file_shows_its_name_as_text(name, own_trace, tmp_path):
    figure = cascade.Figure(name, models="qwen3-32b", traces=own_trace, policies="sjf,edf")
    figure.save(tmp_path)
    assert f"{MARKED_UP} (trace file)" in repr(figure)
    pages = [figure._repr_html_(), (tmp_path / f"{name}.svg").read_text()]
    if name != "fig04_deep_tier":  # whose table is of one synthetic request
        pages.append(figure.numbers._repr_html_())
        cells = {cell for row in csv.reader((tmp_path / f"{name}.csv").read_text().splitlines()) for cell in row}
        assert (f"'{MARKED_UP}" in cells, [cell for cell in cells if cell.startswith("=")]) == (True, [])
    assert [("<b>" in page, "=&lt;b&gt;mine.csv" in page) for page in pages] == [(False, True)] * len(pages)


def test_classes_show_as_typed(own_trace, tmp_path):
    figure = cascade.Figure("fig16_attainment", models="qwen3-32b", traces=own_trace)
    figure.save(tmp_path)
    assert "&lt;b&gt;chat" in figure.numbers._repr_html_()
    assert set(pl.read_csv(tmp_path / "fig16_attainment.csv")["class"]) == {"'=batch", "<b>chat"}


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"polices": "fcfs"}, "Did you mean 'policies'"),
        ({"policies": "fcfs,cascad"}, "Did you mean 'cascade'"),
        ({"models": []}, "one or more"),
        ({"operating_point": "as_stated"}, "Did you mean 'as-stated'"),
        ({"quick": "perhaps"}, "quick"),
        ({"seeds": 0}, r"write \[0\]"),
        ({"overrides": {"load": 2}}, "Use the parameter operating_point"),
        ({"overrides": {"nvme_gbs": 2}}, "Did you mean 'nvme_gb'"),
    ],
)
def test_a_bad_parameter_is_named(parameters, message):
    with pytest.raises(cascade.CascadeError, match=message):
        cascade.Figure("fig12_by_length", **parameters)


def test_the_committed_scorecard_is_a_full_run_of_every_claim():
    entries = json.loads((Path(__file__).parents[2] / "reports" / "scorecard.json").read_text())
    claims = {key: claim for figure in catalog.shipped("claims").values() for key, claim in figure.items()}
    assert sorted((entry["id"], entry["operating_point"]) for entry in entries) == sorted(
        (key, point) for key in claims for point in ("matched", "as-stated")
    )
    for entry in entries:
        assert not entry["quick"]
        assert entry["claim"] == claims[entry["id"]]["claim"]
        assert (entry["why"] is None) == (entry["verdict"] == "holds")
        assert (entry["verdict"] == "holds") == (verdict(entry["ours_range"], claims[entry["id"]]) == "holds")
        assert entry["figure"] in RECIPES
