"""Fair capacity, and the fewest instances."""

import json

import pytest
from typer.testing import CliRunner

import cascade
from cascade import CascadeError
from cascade.cli.app import app

SMALL = cascade.Scenario(trace="mixed", duration_s=60, instances=2, model="llama3-70b")


def passes(scenario, overall=0.9, by_length=0.8):
    summary = cascade.simulate(scenario).summary
    margins = 1 - summary["violation_rate"] - overall, 1 - max(summary["violation_rate_by_length"]) - by_length
    return min(margins) > -1e-12


@pytest.fixture
def steady(table_trace):
    """Equal prompts, one a second, each of which has a quarter more time than it takes alone."""
    scenario = cascade.Scenario(
        trace=table_trace(*((second, 5120, 1) for second in range(400))), model="llama3-70b", instances=1
    )
    alone_s = cascade.simulate(scenario).summary["ttft_mean_s"]
    return scenario.replace(slo={"default": {"ttft_s": 1.25 * alone_s}}), alone_s


def test_a_steady_stream_can_come_as_fast_as_it_is_served(steady):
    scenario, alone_s = steady
    (row,) = cascade.capacity(scenario, ["fcfs"], gpu_hour_price=3).table.to_dicts()
    assert 1 / alone_s / 1.02 <= row["fair_capacity_load"] <= 1.001 / alone_s
    assert (row["seeds"], row["fair_capacity_load_min"]) == (1, None)  # no seed changes a file
    hours = 399 / row["fair_capacity_load"] / 3600
    assert (row["gpus"], row["gpu_hours"], row["cost"]) == pytest.approx((4, 4 * hours, 12 * hours))
    assert row["cost_per_million_tokens"] == pytest.approx(12 * hours / 400 * 1e6)


def test_the_fewest_instances_for_such_a_stream(steady):
    scenario, alone_s = steady
    (row,) = cascade.capacity(scenario.replace(load=4.5 / alone_s), "fcfs", find="instances").table.to_dicts()
    assert (row["fewest_instances"], row["gpus"], row["cost"], row["limited_by"]) == (5, 20, None, "all requests")


def test_each_seeds_answer_passes_and_a_little_more_does_not():
    plan = cascade.capacity(SMALL, ["sjf"], seeds=2)
    loads = []
    for seed in (0, 1):
        runs = plan.runs.filter(seed=seed)
        loads.append(runs.filter("passes")["load"].max())
        beyond = min(load for load in runs["load"] if load > loads[-1])
        assert beyond <= 1.02 * loads[-1]
        assert passes(SMALL.replace(policy="sjf", seed=seed, load=loads[-1]))
        assert not passes(SMALL.replace(policy="sjf", seed=seed, load=beyond))
    row = plan.table.row(0, named=True)
    assert (row["fair_capacity_load"], row["fair_capacity_load_max"]) == pytest.approx((sum(loads) / 2, max(loads)))
    assert row["limited_by"].startswith("lengths")
    assert (
        cascade.capacity(SMALL, ["sjf"], seeds=2, bin_attainment=0).table["fair_capacity_load"][0]
        > row["fair_capacity_load"]
    )
    assert "synthetic trace" in repr(plan)
    drawn = cascade.charts.attainment(plan).to_dict()
    assert plan.runs.to_dicts() in drawn["datasets"].values()
    assert "synthetic trace" in drawn["title"]["subtitle"]


@pytest.mark.parametrize("find", ["load", "instances"])
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"slo": {"default": {"ttft_s": 0.001}}}, "late even alone"),
        ({"max_model_len": 1000}, "do not fit"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*longer than max_model_len")
def test_when_nothing_meets_the_slo_it_says_why(steady, find, changes, reason):
    plan = cascade.capacity(steady[0].replace(**changes), ["cascade"], find=find)
    assert plan.table.row(0)[1] is None
    assert reason in plan.table["problem"][0]
    assert "meets the SLO" in plan._repr_html_()


def test_a_tpot_target_that_no_size_meets(table_trace):
    scenario = cascade.Scenario(trace=table_trace((0, 100, 5), (1, 100, 5)), slo={"default": {"tpot_s": 1e-4}})
    assert "miss their TPOT target" in cascade.capacity(scenario, "fcfs", find="instances").table["problem"][0]


def test_a_trace_too_short_to_overload_anything(table_trace):
    with pytest.warns(cascade.CascadeWarning, match="too short for a queue") as caught:
        plan = cascade.capacity(cascade.Scenario(trace=table_trace((0, 100, 2), (1, 100, 2))), "fcfs")
    assert len(caught) == 1  # of the answer's run, and not of every load that was tried
    assert "too short to overload" in repr(plan)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"find": "instance"}, "Did you mean 'instances'"),
        ({"attainment": 90}, "fractions"),
        ({"seeds": 0}, "at least 1"),
        ({"gpu_hour_price": -1}, "price"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(CascadeError, match=message):
        cascade.capacity(SMALL, **arguments)


def test_the_command(steady, tmp_path):
    steady[0].save(tmp_path / "scenario.yaml")
    command = ["capacity", str(tmp_path / "scenario.yaml"), "--policy", "fcfs", "--policy", "edf"]
    table = cascade.capacity(steady[0], ["fcfs", "edf"]).table
    assert json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout) == table.to_dicts()
    loads = " ".join(f"{load:.3g}" for load in table["fair_capacity_load"])
    assert f"Fair capacity, load {loads}" in " ".join(CliRunner().invoke(app, command).stdout.split())
