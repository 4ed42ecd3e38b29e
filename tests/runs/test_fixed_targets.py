"""A change of setting must not move the SLO target that it is judged by."""

import json

import polars as pl
import pytest
from typer.testing import CliRunner

import cascade
from cascade import catalog
from cascade.backends.experiment import prepare
from cascade.cli.app import app
from cascade.runs.sweep import with_targets_of

PAPER_MODEL, OTHER_MODEL = "llama3-70b", "llama3.1-8b"  # Table III has targets for the first only


@pytest.fixture
def base(table_trace):
    rows = ((at / 3, 500 + 997 * at % 9000, 20) for at in range(300))
    return cascade.Scenario(trace=table_trace(*rows), model=PAPER_MODEL, instances=1, policy="fcfs")


def targets(scenario):
    return prepare(scenario).targets


def held(base, **changes):
    (variant,) = with_targets_of(base, [base.replace(**changes)])
    return variant


def test_a_sweep_judges_every_run_by_the_targets_of_its_base(base):
    stated = cascade.simulate(base).provenance["slo"]
    table = cascade.sweep(base, chunk_size=[128, 512], cache=False)
    small = base.replace(chunk_size=128)
    fixed, moved = (cascade.simulate(one).summary["violation_rate"] for one in (small.replace(slo=stated), small))
    assert table["violation_rate"][0] == fixed > moved + 0.1
    assert table.select("ttft_slo_s.default", "tpot_slo_s.default").rows() == [tuple(stated["default"].values())] * 2


@pytest.mark.parametrize(
    "changes",
    [
        {"chunk_size": 2048},
        {"hardware": "h200"},
        {"tensor_parallel": 2},
        {"weights": "bf16"},
        {"model": OTHER_MODEL},
        {"length_scale": 0.5},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_no_setting_moves_a_derived_target(base, changes):
    assert targets(held(base, **changes)) == targets(base) != targets(base.replace(**changes))


def test_a_variant_that_would_derive_the_same_is_left_as_it_is(base):
    workload = {"load": 3, "start_s": 1, "duration_s": 5, "sample": 0.5, "warmup_s": 0.1, "seed": 1}
    variant = base.replace(**workload, instances=3, policy="sjf", router=next(iter(catalog.ROUTERS)))
    assert with_targets_of(base, [variant]) == [variant]
    assert targets(variant) == targets(base)


def test_the_seeds_of_a_capacity_search_share_their_targets():
    drawn = cascade.Scenario(trace="reasoning", model=OTHER_MODEL, duration_s=60, instances=1)
    assert targets(drawn.replace(seed=1)) != targets(drawn)
    plan = cascade.capacity(drawn, "fcfs", find="instances", seeds=2)
    assert plan.runs["seed"][-1] == 1  # the run whose provenance is kept
    assert plan.provenance["slo"] == cascade.simulate(drawn).provenance["slo"]


def test_stated_targets_still_come_first_and_a_requests_own_are_kept(saved):
    """The class `default` states none, and its derived target must not become the other classes' default."""
    trace = saved(
        "arrival_s,input_tokens,output_tokens,class,ttft_slo_s\n"
        "0,4000,5,default,\n1,100,5,paid,7\n2,100,5,paid,9\n3,100,5,coder,\n4,100,5,mine,\n",
        "own.csv",
    )
    base = cascade.Scenario(trace=trace, model=PAPER_MODEL, slo={"mine": {"ttft_s": 3}})
    before, after = (cascade.simulate(one).requests for one in (base, held(base, hardware="h200")))
    assert after["ttft_slo_s"].to_list() == [before["ttft_slo_s"][0], 7, 9, 6.08, 3]
    assert after["tpot_slo_s"].equals(before["tpot_slo_s"])


def test_a_swept_slo_is_used_and_what_it_leaves_out_is_held(base):
    variant = targets(held(base, chunk_size=2048, hardware="h200", slo={"default": {"ttft_s": 9}}))["default"]
    assert (variant.ttft_s, variant.tpot_s) == (9, targets(base)["default"].tpot_s)
    assert targets(held(base, hardware="h200", fallback_slo={"default": {"ttft_s": 8}}))["default"].ttft_s == 8


def test_a_model_of_the_paper_keeps_its_own_targets_and_another_takes_the_bases():
    base = cascade.Scenario(trace="reasoning", model=PAPER_MODEL)
    assert targets(held(base, model="llama3-405b"))["reasoning"].ttft_s == 21.7
    assert targets(held(base, model=OTHER_MODEL))["reasoning"].ttft_s == 9.88


def test_each_trace_has_the_targets_that_the_base_derives_for_it(base, saved):
    other = saved("arrival_s,input_tokens,output_tokens,class\n0,60000,5,default\n1,900,5,short\n", "other.csv")
    on_other = targets(base.replace(trace=other))
    assert targets(held(base, trace=other, hardware="h200")) == on_other
    assert on_other["default"] != targets(base)["default"]


def test_a_base_that_cannot_run_gives_way_to_the_first_variant_that_can(base):
    too_small = base.replace(model="llama3-405b", tensor_parallel=1)
    table = cascade.sweep(too_small, tensor_parallel=[2, 4], cache=False)
    expected_s = targets(too_small.replace(tensor_parallel=2))["default"].ttft_s
    assert table["ttft_slo_s.default"].to_list() == [expected_s] * 2


def test_a_misspelt_class_is_named(base):
    with pytest.raises(cascade.CascadeError, match=r"class in fallback_slo 'defualt'\. Did you mean 'default'"):
        targets(base.replace(fallback_slo={"defualt": {"ttft_s": 1}}))


def test_held_targets_are_saved_and_can_be_given_to_the_command(base, tmp_path):
    variant = held(base, chunk_size=128)
    assert cascade.Scenario.from_yaml(variant.to_yaml()) == variant
    base.save(tmp_path / "base.yaml")
    flag = "default={0.ttft_s},{0.tpot_s}".format(targets(base)["default"])
    command = ["run", str(tmp_path / "base.yaml"), "--chunk-size", "128", "--fallback-slo", flag, "--json"]
    (summary,) = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)
    assert summary["violation_rate"] == cascade.simulate(variant).requests.select((~pl.col("met_slo")).mean()).item()
