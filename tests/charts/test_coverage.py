"""Every table and chart says what it covers: the trace, its window and rate, the targets, and where they came from."""

import polars as pl
import pytest

import cascade
from cascade.charts.rendering import specification

ROWS = [(index / 2, 1000, 10) for index in range(241)]


def words_of(shown):
    if hasattr(shown, "to_dict"):
        return " ".join(specification(shown)["title"]["subtitle"])
    return " ".join(repr(shown).split())


@pytest.fixture
def scenario(table_trace):
    slo = {"default": {"ttft_s": 2}}
    return cascade.Scenario(trace=table_trace(*ROWS), model="llama3-70b", instances=2, duration_s=60, load=2, slo=slo)


def test_whatever_shows_a_cut_trace_says_so_with_its_rate_and_targets(scenario):
    comparison = cascade.compare(scenario, ["fcfs"])
    found = cascade.capacity(scenario, "fcfs", find="instances", seeds=1)
    tables = comparison, found, cascade.compare_splits(scenario, "fcfs"), comparison["fcfs"].explain(0)
    charts = (cascade.charts.violations_by_length(comparison), cascade.charts.ttft_distribution(comparison))
    for shown in (*tables, *charts, cascade.charts.attainment(found), tables[-1].chart):
        assert "trace.csv, cut to the first 60 s of 120 s: 120 requests at 4.03 a second (load 2)" in words_of(shown)
        assert "targets: default 2 s and" in words_of(shown)
        assert "TTFT: as given. TPOT: derived, not given." in words_of(shown)


def test_a_search_for_the_load_says_what_a_load_of_one_is(scenario):
    found = cascade.capacity(scenario.replace(duration_s=1000), "fcfs", seeds=1)
    assert "trace.csv: 241 requests, which a load of 1 sends at 2.01 a second" in words_of(found)


def test_a_table_without_a_heading_has_the_targets_in_columns(scenario, tmp_path):
    cascade.export(cascade.compare(scenario, ["fcfs"]), tmp_path / "t.csv")
    for table in (pl.read_csv(tmp_path / "t.csv"), cascade.sweep(scenario, hardware=["h200"])):
        columns = ("ttft_slo_s.default", "ttft_slo_origin.default", "tpot_slo_origin.default")
        assert table.select(columns).row(0) == (2, "given", "derived")


def test_each_target_has_its_origin(saved):
    rows = [{"arrival_s": 0, "input_tokens": 9, "output_tokens": 2, "class": name} for name in ("coder", "a", "b")]
    rows[1]["ttft_slo_s"] = 3
    fields = {"slo": {"a": {"tpot_s": 1}}, "fallback_slo": {"b": {"ttft_s": 4}}}
    result = cascade.simulate(cascade.Scenario(trace=saved(rows), **fields))
    assert result.provenance["slo_origins"] == {
        "coder": {"ttft_s": "paper", "tpot_s": "paper"},
        "a": {"ttft_s": "trace", "tpot_s": "given"},
        "b": {"ttft_s": "fallback", "tpot_s": "derived"},
    }
    assert "TTFT and TPOT of coder: from the paper's Table III." in words_of(result)


def test_a_quick_figure_has_one_count_and_says_how_the_papers_was_scaled():
    figure = cascade.Figure("fig11_causes", models="qwen2.5-72b-mha", overrides={"duration_s": 200}, seeds=1)
    _, point, paper, ours, *_ = figure.claims.rows[0]
    assert (point, ours) == ("matched", f"{figure.table.filter(policy='fcfs')['violations'].sum():,.0f}")
    share = cascade.simulate(cascade.Scenario(duration_s=200)).summary["requests"] / 269_681
    assert paper == f"{150_000 * share:,.0f} (150,000, scaled to the {share:.1%} of the requests that were played)"
    assert "requests a second. Targets: TTFT 350 ms to 4.23 s, TPOT 50 ms, from the paper's" in words_of(figure.chart)
