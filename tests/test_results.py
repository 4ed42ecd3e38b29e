"""Metrics, causes, storage and display."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import altair as alt
import polars as pl
import pytest

import cascade
from cascade.backends.metrics import violation_cause

SAMPLES = Path(__file__).parent / "formats"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, None),
        ({"tpot_s": None}, None),
        ({"tpot_s": 0.06}, "tpot"),
        ({"queue_s": 0.9}, "queue"),
        ({"queue_s": 0.5, "restore_s": 0.6}, "restore"),
        ({"preempt_s": 2.0, "tpot_s": 0.06}, "preemption"),
        ({"transfer_s": 0.9}, "transfer"),
        ({"queue_s": 0.9, "restore_s": 0.9}, "compound"),
        ({"prefill_s": 1.2, "alone_s": 1.1, "queue_s": 5.0}, "infeasible"),
        ({"rejected": True}, "rejected"),
        ({"timed_out": True}, "timeout"),
        ({"is_unsent": True}, "unsent"),
    ],
)
def test_causes(fields, cause):
    parts = {"queue_s": 0.0, "restore_s": 0.0, "preempt_s": 0.0, "transfer_s": 0.0, "prefill_s": 0.2}
    row = {**parts, "alone_s": 0.1, "tpot_s": 0.01, "ttft_slo_s": 1, "tpot_slo_s": 0.05}
    row |= dict.fromkeys(("rejected", "timed_out", "is_unsent"), False) | fields
    table = pl.DataFrame([row], schema_overrides={"tpot_s": pl.Float64}).with_columns(ttft_s=pl.sum_horizontal(*parts))
    assert table.select(violation_cause()).item() == cause


def test_the_summary_by_hand(play):
    """200 requests, ten seconds apart, of 50 to 10,000 tokens. The ten longest cannot meet their class's target."""
    rows = [(10 * at, 50 * (at + 1), 5, "doomed" if at >= 190 else "easy") for at in range(200)]
    summary = play(*rows, slo={"easy": {"ttft_s": 5}, "doomed": {"ttft_s": 0.01}}).summary
    assert summary["goodput_tokens_per_s"] == pytest.approx(190 * 5 / 1990)
    assert summary["offered_tokens_per_s"] == pytest.approx(200 * 5 / 1990)
    assert summary["violation_rate"] == summary["tier2_fraction"] == 0.05
    assert summary["violation_rate_by_length"] == [0, 0, 0, 0, 1, 1]
    assert (summary["jain_index"], summary["jain_index_by_class"]) == pytest.approx((4 / 6, 1 / 2))
    assert summary["violations_by_cause"]["infeasible"] == 10


@pytest.mark.parametrize("row", [(0, 100, 1), (0, 200_000, 5)], ids=["one token", "all rejected"])
def test_the_emptiest_runs_still_save_show_and_draw(play, tmp_path, row):
    comparison = cascade.compare(play(row).scenario, ["fcfs", "cascade"])
    comparison.save(tmp_path / "out")
    summary = cascade.Comparison.load(tmp_path / "out")["fcfs"].summary
    assert summary["tpot_mean_s"] is None
    assert summary["violation_rate_by_length"][1:] == [None] * 5
    assert "nan" not in repr(comparison)
    drawn = [
        row for rows in cascade.charts.ttft_distribution(comparison).to_dict()["datasets"].values() for row in rows
    ]
    assert {one["policy"] for one in drawn if "policy" in one} == (set(comparison) if summary["completed"] else set())


def test_a_result_opens_whole_without_its_trace_or_its_policy(play, tmp_path, monkeypatch):
    cascade.register_policy("passing", cascade.Policy())
    result = play((0, 900, 9), (1, 100, 1), policy="passing")
    trace = Path(result.scenario.trace)
    assert result.provenance["trace_sha256"] == hashlib.sha256(trace.read_bytes()).hexdigest()
    assert result.provenance["versions"]["cascade"] == cascade.__version__
    result.save(tmp_path / "out")
    assert cascade.Scenario.load_file(tmp_path / "out" / "scenario.yaml") == result.scenario

    trace.unlink()
    monkeypatch.setattr(cascade.catalog, "policy_names", [])
    loaded = cascade.Result.load(tmp_path / "out")
    assert (loaded.scenario, loaded.summary, loaded.provenance) == (result.scenario, result.summary, result.provenance)
    assert loaded.requests.equals(result.requests)


def test_a_damaged_or_newer_result_is_refused(play, tmp_path):
    play((0, 100, 2)).save(tmp_path)
    (tmp_path / "requests.parquet").write_bytes(b"PAR1")
    with pytest.raises(cascade.CascadeError, match=r"requests\.parquet is damaged"):
        cascade.Result.load(tmp_path)
    (tmp_path / "result.json").write_text('{"format_version": 99}')
    with pytest.raises(cascade.CascadeError, match="Upgrade"):
        cascade.Result.load(tmp_path)


def test_format_version_1_still_opens():
    folder = SAMPLES / "v1"
    result = cascade.Comparison.load(folder / "comparison")["cascade"]
    stored = json.loads((folder / "comparison" / "cascade" / "result.json").read_text())
    assert stored["summary"].items() <= result.summary.items()
    assert len(result.requests) == result.summary["requests"] > 0
    assert "synthetic trace" in repr(result)
    scenario = cascade.Scenario.load_file(folder / "comparison" / "cascade" / "scenario.yaml")
    assert scenario == result.scenario
    rerun = cascade.simulate(scenario.replace(hardware=folder / "profile.json"))
    assert set(result.requests.columns) <= set(rerun.requests.columns)
    assert result.summary.keys() <= rerun.summary.keys()


def test_every_output_of_a_stand_in_says_so(tmp_path):
    comparison = cascade.compare(cascade.Scenario(trace="reasoning", duration_s=30), ["sjf"])
    charts = cascade.charts.violations_by_length(comparison), cascade.charts.ttft_distribution(comparison)
    for text in (repr(comparison), comparison._repr_html_(), *(chart.to_json() for chart in charts)):
        assert "synthetic trace" in text
    comparison.save(tmp_path)
    assert pl.read_parquet_metadata(tmp_path / "sjf" / "requests.parquet")["stand_in"] == "true"
    assert comparison.table["stand_in"].all()


def test_users_text_stays_text(play):
    result = play((0, 9, 2, "<script>x</script>"), (1, 9, 2, "[red]:smile:"), (2, 9, 2, "a\x1b[2Jb"))
    assert "<script>" not in result._repr_html_()
    assert "&lt;script&gt;x" in result._repr_html_()
    assert "[red]:smile:" in repr(result)
    assert "a\\x1b[2Jb" in repr(result)


def test_an_offline_chart_is_a_picture_whose_text_changes_with_its_data():
    def shown(value):
        return alt.Chart(pl.DataFrame({"x": [value]})).mark_bar().encode(x="x:Q")._repr_mimebundle_()[0]

    with alt.renderers.enable("default"):
        cascade.charts.enable_offline()
        assert shown(1.0)["image/png"].startswith("iVBOR")
        assert shown(1.0)["text/plain"] == shown(1.00001)["text/plain"] != shown(1.01)["text/plain"]


def test_the_charts_of_a_comparison_hold_its_figures(play):
    """Two requests that each have a quarter of their target to spare, and a longer one that cannot meet it."""
    rows = (0, 1000, 2), (10, 1000, 2), (20, 9000, 2)
    alone_s = play(*rows).requests["ttft_s"]
    comparison = cascade.compare(play(*rows, slo={"default": {"ttft_s": alone_s[0] / 0.75}}).scenario, "fcfs")
    bars = cascade.charts.violations_by_length(comparison).data
    assert bars.rows() == [("fcfs", "p0-p50", 0), ("fcfs", "p99+", 1)]
    ratios = cascade.charts.ttft_distribution(comparison).layer[0].data["ratio"]
    assert (ratios[0], ratios.median(), ratios[-1]) == pytest.approx((0.75, 0.75, 0.75 * alone_s[2] / alone_s[0]))


def test_a_run_and_its_table_load_no_chart_library_and_no_batch_machinery(table_trace):
    probe = (
        "import atexit, sys; from cascade.cli.app import main;"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main()"
    )
    command = [sys.executable, "-c", probe, "run", "--trace", table_trace((0, 100, 2)), "--policy", "fcfs"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = set(process.stderr.split())
    assert "Goodput" in process.stdout
    assert not loaded & {"altair", "vl_convert", "PIL", "dask", "distributed"}
    assert {name for name in loaded if name.startswith("cascade.runs.")} == {
        "cascade.runs.execution",
        "cascade.runs.simulation",
    }
