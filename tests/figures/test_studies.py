"""The studies beyond the paper: each table against plain runs."""

import shutil

import polars as pl
import pytest

import cascade
from cascade.figures import agents
from cascade.figures.operating_point import clusters
from cascade.figures.plan import STUDIES, notebook_parameters, plan
from cascade.figures.recipes.capacity import CarryOver
from cascade.figures.recipes.disaggregation import Disaggregation
from cascade.figures.setup import Setup
from cascade.runs.rules import SERVICE, shortfall
from cascade.traces import public

NAMES = sorted(path.stem for path in STUDIES.glob("*.ipynb"))
SMALL = {"models": "llama3-70b", "overrides": {"duration_s": 60, "instances": 2}, "seeds": 1}


@pytest.fixture(scope="module")
def cluster():
    return clusters(Setup.checked(SMALL))["llama3-70b", "mixed"]


@pytest.fixture(scope="module")
def own_trace(tmp_path_factory):
    """One file for the module, so that the studies share its runs. Its targets are derived."""
    rows = (f"{at / 4},{300 + 1013 * at % 12_000},{2 + at % 90}" for at in range(300))
    path = tmp_path_factory.mktemp("user") / "trace.csv"
    path.write_text("\n".join(["arrival_s,input_tokens,output_tokens", *rows]))
    return path


def targets_of(scenario, **changes):
    return cascade.simulate(scenario.replace(**changes)).provenance["slo"]


def summary_of(scenario, **changes):
    return cascade.simulate(scenario.replace(**changes)).summary


def passes(scenario, **changes):
    return not shortfall(summary_of(scenario, **changes), SERVICE)


def test_the_command_takes_a_study_by_name_or_a_whole_group():
    def planned(*names):
        return [task.name for task in plan(names, {})]

    assert planned("studies") == NAMES
    assert planned("ablation", "8") == ["study_ablation", "fig08_goodput"]
    assert planned() == planned("paper") + NAMES


def test_a_report_covers_the_papers_three_models_unless_told_otherwise():
    def models(name, **parameters):
        (task,) = plan([name], parameters)
        return (notebook_parameters(task.notebook) | task.parameters)["models"]

    with_their_own = [name for name in NAMES if models(name) != ["qwen2.5-72b-mha", "llama3-70b", "llama3-405b"]]
    assert with_their_own == [
        "study_agents",
        "study_disaggregation",
        "study_kv_size",
        "study_sensitivity",
        "study_tenants",
    ]
    assert models("capacity", models="qwen3-32b") == ["qwen3-32b"]


def test_each_capacity_passes_under_its_settings_and_the_clusters_own_targets(own_trace):
    parameters = {"models": "qwen3-32b", "traces": own_trace, "policies": "fcfs,sjf", "quick": True}
    table = cascade.Figure("study_capacity", **parameters).table
    (cluster,) = clusters(Setup.checked(parameters)).values()
    held = cluster.replace(slo=targets_of(cluster))
    assert table["chunk"].to_list() == ["best", "own"] * 2
    for row in table.to_dicts():
        settings = {name: row[name] for name in ("policy", "chunk_size", "max_batch_size", "router")}
        assert passes(held, **settings, load=round(row["capacity_load"], 6))
        assert not passes(held, **settings, load=1.05 * row["capacity_load"])
    loads = table["capacity_load"]
    assert table["capacity_ratio"].to_list() == pytest.approx(list(loads / loads[0]))
    assert loads[0] > loads[1]
    assert targets_of(cluster, chunk_size=table["chunk_size"][0]) != targets_of(cluster)


def test_other_hardware_is_held_to_the_same_derived_targets(own_trace):
    held = {"instances": 1, "chunk_size": 512, "max_batch_size": 128}
    parameters = {"models": "qwen2.5-72b-mha", "traces": own_trace, "policies": "fcfs", "overrides": held}
    table = cascade.Figure("study_carry_over", **parameters, quick=True).table
    (cluster,) = clusters(Setup.checked(parameters)).values()
    load = table.filter(change="H100 with PCIe")["capacity_load"].item()
    slower = cluster.replace(policy="fcfs", hardware="h100", slo=targets_of(cluster))
    assert passes(slower, load=load)
    assert not passes(slower, load=1.03 * load)
    assert passes(slower, load=1.03 * load, slo={})  # as it would against targets of its own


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


def test_violations_split_by_the_target_that_was_missed():
    parameters = {**SMALL, "overrides": {**SMALL["overrides"], "slo": {"default": {"tpot_s": 0.02}}}}
    row = cascade.Figure("study_tpot", **parameters, policies="fcfs").table.row(0, named=True)
    (cluster,) = clusters(Setup.checked(parameters)).values()
    requests = cascade.simulate(cluster.replace(policy="fcfs")).requests
    is_late, is_slow = (requests[f"{name}_s"] > requests[f"{name}_slo_s"] for name in ("ttft", "tpot"))
    assert min((is_late & ~is_slow).sum(), (is_slow & ~is_late).sum()) > 0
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
def test_a_study_takes_the_users_own_file_and_other_models_and_policies(name, own_trace, tmp_path):
    study = cascade.Figure(
        name, models="qwen3-32b,llama3-70b", traces=own_trace, policies="sjf,cascade-plus", quick=True
    )
    study.save(tmp_path)
    assert "trace.csv (trace file)" in (tmp_path / f"{name}.svg").read_text()
    clusters_listed = set(pl.read_csv(tmp_path / f"{name}.csv").select("model", "trace").rows())
    assert clusters_listed == {("qwen3-32b", "trace.csv"), ("llama3-70b", "trace.csv")}
    assert "cascade-plus" in study.conclusion
    assert '"Targets": "Targets' not in (tmp_path / f"{name}.json").read_text()


@pytest.mark.filterwarnings("ignore::cascade.errors.CascadeWarning")
def test_each_row_of_the_study_of_agents_passes_at_its_capacity_and_a_variant_changes_only_its_part():
    overrides = {
        "arrivals": "sessions",
        "run_s": 600,
        "length_scale": 0.25,
        "hbm_kv_tokens": 200_000,
        "chunk_size": 512,
        "max_batch_size": 128,
    }
    parameters = {"models": "llama3-70b", "traces": "agentic", "overrides": overrides, "quick": True}
    table = cascade.Figure("study_agents", **parameters, policies="fcfs,cascade-plus").table.filter(change="HBM alone")
    clients = dict(table.filter(policy="cascade-plus").select("variant", "capacity").rows())
    scenario = cascade.Scenario(
        model="llama3-70b", trace="agentic", instances=1, dram_gb=0, nvme_gb=0, **{**overrides, "run_s": None}
    )
    scenario = agents.with_clients(
        Setup.checked(parameters), scenario.replace(slo={"default": {"ttft_s": 30, "tpot_s": 0.05}})
    )
    scenario = agents.within_context(scenario, "agentic")
    cascade.register_policy("unheld", cascade.get_policy("cascade-plus").replace(retain=cascade.Policy().retain))
    for variant, fields in {"": {"policy": "cascade-plus"}, "without its holds": {"policy": "unheld"}}.items():
        assert passes(scenario, **fields, concurrency=round(clients[variant]))
        assert not passes(scenario, **fields, concurrency=round(1.15 * clients[variant]))
    assert clients["without its router"] == clients[""] > clients["without its step sizes"]
    assert table["bound_share"].is_between(0, 1).all()


def test_the_study_of_kv_size_sets_the_bound_between_restoring_everything_and_nothing():
    table = cascade.Figure("study_kv_size", **SMALL, policies="cascade").table
    assert table.select("attention", "restored_kb_a_token").unique().rows() == [("GQA", 164)]
    hit_rates = dict(table.filter(tiers="NVMe alone", nvme_speed="0.75").select("policy", "prefix_hit_rate").rows())
    assert hit_rates["cascade+restore-none"] <= hit_rates["cascade"] < hit_rates["cascade+restore-all"]


@pytest.mark.filterwarnings("ignore:With prefill_instances at 0")
def test_each_layout_of_the_disaggregation_study_passes_the_service_rule_at_its_capacity_and_not_far_beyond():
    overrides = {"duration_s": 120, "instances": 2}
    table = cascade.Figure("study_disaggregation", **{**SMALL, "overrides": overrides}, policies="fcfs").table
    rows = table.filter(tpot_target="TPOT 15 ms")
    assert rows.select("policy", "prefill_instances").rows() == [
        *[("fcfs", 0), ("fcfs", 1)],
        *[("fcfs+threshold", 1), ("fcfs+budget", 1)],
    ]
    base = Disaggregation().adapt(Setup(overrides=overrides)).scenario("llama3-70b", "mixed")
    base = base.replace(policy="fcfs", slo={"default": {"tpot_s": 0.015}})
    for prefills, size, load in rows.filter(policy="fcfs").select("prefill_instances", "chunk_size", "capacity").rows():
        layout = base.replace(prefill_instances=prefills, instances=2 - prefills, chunk_size=size)
        assert not shortfall(summary_of(layout, load=load), SERVICE)
        assert shortfall(summary_of(layout, load=1.1 * load), SERVICE)
