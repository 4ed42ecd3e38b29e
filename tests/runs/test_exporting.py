"""Tables as CSV and LaTeX, and charts as PDF."""

import polars as pl
import pytest
from command import run

import cascade

SMALL = cascade.Scenario(trace="mixed", duration_s=30, instances=2, model="llama3-70b")


def test_a_users_text_stays_text_in_latex_and_in_a_spreadsheet(tmp_path):
    table = pl.DataFrame({"class": ["=a_b & \\input{x} 5%\n$"], "violation_rate": [0.125], "goodput_ratio": [1.5]})
    cascade.export(table, tmp_path / "t.tex")
    cascade.export(table, tmp_path / "t.CSV")
    lines = (tmp_path / "t.tex").read_text().splitlines()
    assert lines[1:4] == [r"\begin{tabular}{lrr}", r"\toprule", r"class & violation\_rate & goodput\_ratio \\"]
    assert lines[5].startswith(r"=a\_b \& \textbackslash{}input\{x\} 5\%")
    assert lines[5].endswith(r"\$ & 12.5\% & 1.50$\times$ \\")
    assert pl.read_csv(tmp_path / "t.CSV")["class"][0].startswith("'=")


def test_a_comparison_exports_its_breakdowns_and_says_what_it_rests_on(tmp_path):
    comparison = cascade.compare(SMALL, ["fcfs", "cascade"])
    for ending in ("csv", "tex", "pdf"):
        cascade.export(comparison, tmp_path / f"c.{ending}")
    rates = [result.summary["violation_rate_by_class"]["coder"] for result in comparison.values()]
    assert pl.read_csv(tmp_path / "c.csv")["violation_rate_by_class.coder"].to_list() == rates
    text = (tmp_path / "c.tex").read_text()
    assert "% mixed (synthetic trace)" in text
    assert {line.count("&") for line in text.splitlines() if line.endswith("\\\\")} == {2}
    assert (tmp_path / "c.pdf").read_bytes().startswith(b"%PDF")


def test_the_command_refuses_an_unknown_ending_before_it_runs(tmp_path):
    refused = run("capacity", "--trace", tmp_path / "missing.csv", "--export", tmp_path / "table.xlsx")
    assert "End its name in one of .csv, .tex, .pdf" in refused.stderr


def test_a_table_has_no_chart(tmp_path):
    with pytest.raises(cascade.CascadeError, match="has no chart"):
        cascade.export(pl.DataFrame({"a": [1]}), tmp_path / "a.pdf")
