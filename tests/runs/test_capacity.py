"""Capacity under either rule, its tuning and its intervals, and the fewest instances."""

import itertools
import json

import pytest
from typer.testing import CliRunner

import cascade
from cascade import CascadeError
from cascade.cli.app import app
from cascade.runs.intervals import interval
from cascade.runs.rules import SERVICE, shortfall
from cascade.runs.trials import carried_out
from cascade.runs.tuning import BATCH_SIZES, CHUNK_SIZES

pytestmark = pytest.mark.filterwarnings("ignore:The fair rule's answer fails")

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
    assert row["capacity_load"] == row["fair_capacity_load"]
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
    assert "synthetic trace" in drawn["title"]["subtitle"][0]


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


@pytest.fixture
def one_class_starves(table_trace):
    """Every twentieth request is of a class whose target no cluster meets."""
    rows = ((at / 4, 2000, 2, "rare" if at % 20 == 0 else "usual") for at in range(2000))
    slo = {"rare": {"ttft_s": 0.001}, "usual": {"ttft_s": 1}}
    return cascade.Scenario(trace=table_trace(*rows), model="llama3-70b", instances=1, slo=slo)


def test_a_fair_answer_that_fails_the_service_rule_is_warned_of(one_class_starves):
    with pytest.warns(cascade.CascadeWarning, match="under fcfs, 0.0% of class rare meet the SLO, and 90% must"):
        (row,) = cascade.capacity(one_class_starves, "fcfs", seeds=1).table.to_dicts()
    summary = cascade.simulate(one_class_starves.replace(policy="fcfs", load=row["capacity_load"])).summary
    for key in ("ttft_p90_s", "ttft_p99_s", "tpot_p90_s", "tpot_p99_s", "lost_rate"):
        assert row[key] == summary[key]


def test_no_answer_names_the_rule_the_group_and_the_remedy(one_class_starves):
    (row,) = cascade.capacity(one_class_starves, "fcfs", find="instances", rule="service").table.to_dicts()
    assert row["fewest_instances"] is None
    assert row["problem"].startswith("No size meets the SLO under the service rule.")
    assert "0.0% of class rare" in row["problem"]
    assert "loosen the TTFT target" in row["problem"]


def test_tuning_finds_what_a_grid_finds_under_the_same_targets():
    base = SMALL.replace(router="load-aware", model="Qwen/Qwen3-32B", max_model_len=40_960, trace="chatbot")
    plain, tuned = (cascade.capacity(base, "fcfs", rule="service", tune=tune, seeds=1) for tune in (False, True))
    (row,) = tuned.table.to_dicts()
    assert row["capacity_load"] > 1.1 * plain.table["capacity_load"][0]
    assert (row["fair_capacity_load"], row["settings"]["router"]) == (None, "load-aware")
    assert tuned.provenance["slo"] == plain.provenance["slo"]
    assert "Not tuned, because the scenario sets them: router" in repr(tuned)

    def passes_service(load, **settings):
        scenario = base.replace(policy="fcfs", load=load, slo=plain.provenance["slo"], **settings)
        return not shortfall(cascade.simulate(scenario).summary, SERVICE)

    assert passes_service(row["capacity_load"], **row["settings"])
    grid = ((chunk, batch) for chunk, batch in itertools.product(CHUNK_SIZES, BATCH_SIZES) if batch <= chunk)
    assert not any(passes_service(1.05 * row["capacity_load"], chunk_size=c, max_batch_size=b) for c, b in grid)


def test_a_file_gets_its_own_answer_and_an_interval_from_resamples(tmp_path):
    cascade.load_trace("chatbot").window(0, 120).save(tmp_path / "log.parquet")
    scenario = SMALL.replace(trace=tmp_path / "log.parquet", duration_s=None)
    alone, drawn = (cascade.capacity(scenario, "fcfs", rule="service", seeds=seeds) for seeds in (1, 4))
    (row,) = drawn.table.to_dicts()
    assert (row["capacity_load"], row["qps"]) == alone.table.select("capacity_load", "qps").row(0)
    assert row["capacity_load_low"] < row["capacity_load_min"] < row["capacity_load_max"] < row["capacity_load_high"]
    assert "with 3 resamples" in repr(drawn)


def test_more_seeds_narrow_a_means_interval_and_not_one_traces():
    """The logarithms, 0, 0.1 and −0.1, have a deviation of 0.1. Student's t for two degrees is 4.303."""
    values = [1, 1.10517, 0.904837]
    assert interval(values, are_resamples=True) == pytest.approx((0.6503, 1.5377), abs=1e-3)
    assert interval(values, are_resamples=False)[1] == pytest.approx(sum(values) / 3 * 1.5377 ** (3**-0.5), abs=1e-3)
    assert interval([2, 2, 2], are_resamples=False, precision=1.02) == pytest.approx((2 / 1.02, 2.04))


@pytest.mark.parametrize(("overload", "growth"), [(0.95, 0), (1.25, 0.25)])
def test_a_queue_that_is_still_growing_is_measured(steady, overload, growth):
    scenario, alone_s = steady
    result = cascade.simulate(scenario.replace(policy="fcfs", load=overload / alone_s))
    assert result.summary["queue_growth_per_s"] == pytest.approx(growth / alone_s, rel=0.1)
    assert ("still growing" in " ".join(repr(result).split())) == bool(growth)


def test_a_burst_that_drains_is_no_growing_queue(play):
    rows = [(at, 5120, 1) for at in range(100)] + [(60, 5120, 1)] * 60
    assert play(*rows, policy="fcfs").summary["queue_growth_per_s"] == 0


def test_an_answer_that_only_the_traces_end_allows_says_so(steady):
    scenario = steady[0].replace(slo={"default": {"ttft_s": 10}})
    assert "still growing" in cascade.capacity(scenario, "fcfs", rule="service", seeds=1).table["problem"][0]


def test_a_small_group_that_fails_is_reported_and_does_not_decide(one_class_starves):
    (row,) = cascade.capacity(
        one_class_starves.replace(duration_s=200), "fcfs", rule="service", seeds=1
    ).table.to_dicts()
    assert row["capacity_load"] > 0
    assert "0% of the 40 of class rare" in row["problem"]


def test_tuning_holds_a_prefill_pools_own_chunk_size():
    split = SMALL.replace(prefill_instances=1, instances=1, prefill_chunk_size=256, duration_s=20)
    settings = cascade.capacity(split, "fcfs", rule="service", tune=True, seeds=1).table["settings"][0]
    assert settings["prefill_chunk_size"] == 256


def test_a_search_stops_if_its_trace_grows(tmp_path):
    (log := tmp_path / "log.csv").write_text("arrival_s,input_tokens,output_tokens\n0,100,5\n1,100,5\n")

    def search():
        yield [cascade.Scenario(trace=log)]
        log.write_text(log.read_text() + "2,100,5\n")
        yield [cascade.Scenario(trace=log, load=2)]

    with pytest.raises(CascadeError, match="changed during the search"):
        carried_out(search())


def test_the_ratio_to_the_first_policy_is_paired_by_seed():
    """A copy of a policy differs from it on no seed, however much the seeds differ."""
    cascade.register_policy("copy", cascade.get_policy("fcfs"))
    scenario = cascade.Scenario(trace="coder", duration_s=100, instances=1, model="llama3-70b")
    first, copy = cascade.capacity(scenario, ["fcfs", "copy"], rule="service").table.to_dicts()
    assert (first["ratio_to_first"], copy["ratio_to_first"]) == (None, 1)
    assert (copy["ratio_to_first_low"], copy["ratio_to_first_high"]) == pytest.approx((1 / 1.02, 1.02))
    assert first["capacity_load_high"] / first["capacity_load_low"] > 1.1


def test_a_trace_too_small_to_resample_says_why_it_has_no_interval(table_trace):
    scenario = cascade.Scenario(trace=table_trace((0, 9, 2), (1, 9, 2)))
    assert "There is no interval" in repr(cascade.capacity(scenario, "fcfs", find="instances"))
