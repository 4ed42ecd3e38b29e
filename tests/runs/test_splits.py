"""The same GPUs together and disaggregated."""

import json

import pytest
from made_traces import turns
from typer.testing import CliRunner

import cascade
from cascade.catalog import BUILT_IN_POLICIES
from cascade.charts.split_table import page_of_splits
from cascade.cli.app import app
from cascade.runs.splits import splits_of

BASE = cascade.Scenario(model="llama3-70b", duration_s=60, instances=3, load=0.5)


def sizes(scenario):
    return [(each.prefill_instances, each.instances) for each in splits_of(scenario)]


def test_every_split_has_the_same_gpus():
    assert sizes(BASE) == [(1, 2), (2, 1)]
    assert sizes(BASE.replace(prefill_tensor_parallel=2)) == [(2, 2), (4, 1)]
    assert [prefills for prefills, _ in sizes(BASE.replace(instances=91))] == list(range(6, 90, 10))
    with pytest.raises(cascade.CascadeError, match="4 GPUs cannot be divided"):
        cascade.compare_splits(BASE.replace(instances=1))


def test_each_row_is_a_plain_run_and_the_sentence_says_why_the_loser_loses():
    split = BASE.replace(prefill_instances=1, instances=2, kv_transfer_gb_per_s=2)
    found = cascade.compare_splits(split, ["fcfs", "sjf"])
    assert found.table["split"].to_list() == ["3 together"] * 2 + ["1 prefill + 2 decode"] * 2
    plain = [cascade.simulate(each.replace(policy=name)).summary for each in (BASE, split) for name in ("fcfs", "sjf")]
    assert found.table["ttft_p90_s"].to_list() == [summary["ttft_p90_s"] for summary in plain]
    text = " ".join(repr(found).split())
    assert "3 together under" in text.partition("misses least")[0][-40:]
    assert "KV waits for the links between its pools" in text
    assert "synthetic trace" in text


def test_the_command_compares_under_every_policy(table_trace):
    trace = table_trace(*[(at / 10, 2000, 20) for at in range(20)])
    command = ["splits", "--trace", str(trace), "--instances", "5", "--prefill-instances", "3", "--policy", "all"]
    rows = json.loads(CliRunner().invoke(app, [*command, "--json"], catch_exceptions=False).stdout)
    expected = [(split, name, 32) for split in ("8 together", "3 prefill + 5 decode") for name in BUILT_IN_POLICIES]
    assert [(row["split"], row["policy"], row["gpus"]) for row in rows] == expected


def test_a_search_for_decode_instances_says_when_the_prefill_pool_is_too_small():
    found = cascade.capacity(BASE.replace(prefill_instances=1, load=2), ["fcfs"], find="instances", seeds=1)
    assert "The bottleneck is the prefill pool: raise prefill_instances." in found.table["problem"][0]


@pytest.mark.parametrize(
    ("fields", "sizes"),
    [
        ({"prefill_tensor_parallel": 2}, "one pool has 12 gb200, and two have 2 gb200 and 12 gb200"),
        ({"prefill_hardware": "b200"}, "one pool has 16 gb200, and two have 4 b200 and 12 gb200"),
    ],
)
def test_the_verdict_says_when_the_two_sides_have_other_gpus(fields, sizes):
    found = cascade.compare_splits(BASE.replace(prefill_instances=1, duration_s=5, **fields), ["fcfs"])
    assert f"These are not the same GPUs: {sizes}." in " ".join(repr(found).split())


def test_turning_requests_away_does_not_win_and_unsent_turns_count_for_the_loss_before_them():
    overloaded = BASE.replace(prefill_instances=1, instances=2, load=3)
    text = " ".join(repr(cascade.compare_splits(overloaded, ["fcfs", "shed"])).split())
    assert "under shed" not in text
    assert "That leaves out shed, which turns requests away." in text

    sessions = turns([0] * 10 + [1, 1], [0] * 10 + [1, 2], inputs=[200_000] + [100] * 11)
    scenario = BASE.replace(trace=sessions, arrivals="sessions", load=None, slo={"default": {"tpot_s": 1e-4}})
    assert page_of_splits(cascade.compare_splits(scenario, ["fcfs"])).sections[0][1].cells[-1] == "rejected"
