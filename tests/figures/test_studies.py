"""The studies beyond the paper: each table against plain runs."""

import shutil

import polars as pl
import pytest

import cascade
from cascade.figures.capacities import CHUNK_SIZES
from cascade.figures.operating_point import clusters
from cascade.figures.plan import STUDIES, plan
from cascade.figures.recipes.capacity import CarryOver
from cascade.figures.setup import Setup
from cascade.traces import public

NAMES = sorted(path.stem for path in STUDIES.glob("*.ipynb"))
SMALL = {"models": "llama3-70b", "overrides": {"duration_s": 60, "instances": 2}, "seeds": 1}


@pytest.fixture(scope="module")
def cluster():
    return clusters(Setup.checked(SMALL))["llama3-70b", "mixed"]


def summary_of(scenario, **changes):
    return cascade.simulate(scenario.replace(**changes)).summary


def test_the_command_takes_a_study_by_name_or_a_whole_group():
    def planned(*names):
        return [task.name for task in plan(names, {})]

    assert planned("studies") == NAMES
    assert planned("ablation", "8") == ["study_ablation", "fig08_goodput"]
    assert planned() == planned("paper") + NAMES


def test_each_capacity_passes_and_no_other_chunk_size_goes_much_further(cluster):
    def passes(**changes):
        summary = summary_of(cluster, **changes)
        return summary["violation_rate"] <= 0.1 and max(summary["violation_rate_by_length"]) <= 0.2

    table = cascade.Figure("study_capacity", **SMALL, policies="fcfs,qoserve").table
    assert table.select("policy", "chunk").rows() == [("fcfs", "own"), ("qoserve", "own"), ("fcfs", "best")]
    loads = table["fair_capacity_load"]
    for policy, size, load in table.select("policy", "chunk_size", "fair_capacity_load").rows():
        assert passes(policy=policy, chunk_size=size, load=load)
    assert table["capacity_ratio"].to_list() == pytest.approx(list(loads / loads[0]))
    assert not any(passes(policy="fcfs", chunk_size=size, load=1.05 * loads[2]) for size in CHUNK_SIZES)


def test_an_ablation_swaps_one_part(cluster):
    table = cascade.Figure("study_ablation", **SMALL, policies="fcfs,cascade").table
    rates = dict(table.select("variant", "violation_rate").rows())
    cascade.register_policy("undemoting", cascade.get_policy("cascade").replace(tier=cascade.Policy().tier))
    assert len(rates) == 10
    assert rates["without demotion"] == summary_of(cluster, policy="undemoting")["violation_rate"] > rates["cascade"]


def test_each_knob_of_the_sensitivity_study_reaches_the_run(cluster):
    table = cascade.Figure("study_sensitivity", **SMALL, policies="cascade").table
    for field, value in (("guardband", 3), ("estimator_bias", 0.5), ("tier2_share", 0.1)):
        row, summary = table.filter(field=field, value=str(value)), summary_of(cluster, **{field: value})
        assert row["tier2_wait_p50_s"].item() == summary["tier2_wait_p50_s"] != summary_of(cluster)["tier2_wait_p50_s"]


def test_violations_split_by_the_target_that_was_missed(cluster):
    row = cascade.Figure("study_tpot", **SMALL, policies="cascade").table.row(0, named=True)
    requests = cascade.simulate(cluster).requests
    is_late, is_slow = (requests[f"{name}_s"] > requests[f"{name}_slo_s"] for name in ("ttft", "tpot"))
    assert row["ttft_violation_rate"] == pytest.approx(is_late.mean())
    assert row["tpot_violation_rate"] == pytest.approx(is_slow.sum() / len(requests))
    assert row["violation_rate"] == pytest.approx((is_late | is_slow.fill_null(False)).mean())


def test_a_flood_hurts_all_under_fcfs_and_mostly_the_flooder_under_vtc():
    table = cascade.Figure("study_tenants", **SMALL, policies="fcfs,vtc").table.filter(situation="flood")
    plain, fair = table["others_violation_rate"] / table["flooder_violation_rate"]
    assert plain == pytest.approx(1, abs=0.15)
    assert fair < 0.5


def test_the_recorded_traces_join_a_full_run_once_they_are_fetched(reference_data, empty_cache):
    assert CarryOver().adapt(Setup()).traces == ("mixed",)
    public.folder().mkdir()
    (file,) = public.files_of("azure").values()
    shutil.copy(reference_data / "traces" / "azure2023_conv.csv", file.path)
    assert CarryOver().adapt(Setup()).traces == ("mixed", "azure")
    assert CarryOver().adapt(Setup(quick=True)).traces == ("mixed",)


@pytest.mark.parametrize("name", NAMES)
def test_a_study_takes_the_users_own_file_and_other_policies(name, table_trace, tmp_path):
    trace = table_trace(*((at / 4, 300 + 1013 * at % 12_000, 2 + at % 90, "=batch") for at in range(300)))
    study = cascade.Figure(name, models="qwen3-32b", traces=trace, policies="sjf,cascade-plus", quick=True)
    study.save(tmp_path)
    assert "trace.csv (trace file)" in (tmp_path / f"{name}.svg").read_text()
    assert pl.read_csv(tmp_path / f"{name}.csv")["trace"].unique().to_list() == ["trace.csv"]
    assert "cascade-plus" in study.conclusion
