"""The engine against the slow reference simulator, request by request."""

from collections import Counter

import polars as pl
import pytest
from random_cases import random_case
from reference import Reference, as_row

import cascade
from cascade.profiles.deployment import deploy

SEEDS = range(60)

EVERY_POLICY = {"remote hit", "nvme hit", "spill", "outgrown"}
EVERY_POLICY |= {f"evicted while {phase}" for phase in ("loading", "prefilling", "decoding")}
BUDGETED = {"evicted to admit", "partial restore", "no spill", "turn on credit"}
MUST_OCCUR = {
    "fcfs": EVERY_POLICY,
    "edf": EVERY_POLICY | {"evicted to admit"},
    "sjf": EVERY_POLICY | {"evicted to admit"},
    "cascade": EVERY_POLICY | BUDGETED | {"demotion", "promotion"},
    "cascade-literal": EVERY_POLICY | BUDGETED,
}


def check_case(seed, policy, folder):
    rows, scenario = random_case(seed, policy, folder)
    reference = Reference(rows, scenario, deploy(scenario))
    expected = [as_row(job) for job in reference.run()]
    actual = cascade.simulate(scenario).requests.with_columns(
        all_preemptions=pl.col("preemptions") + pl.col("decode_preemptions"),
        rejected=pl.col("cause").eq_missing("rejected"),
    )
    for index, (row, wanted) in enumerate(zip(actual.select(*expected[0]).to_dicts(), expected, strict=True)):
        assert row == pytest.approx(wanted, abs=1e-9), f"seed {seed}, request {index}"
    return reference.seen


@pytest.mark.parametrize("policy", MUST_OCCUR)
def test_engine_agrees_with_the_reference(policy, tmp_path):
    seen = sum((check_case(seed, policy, tmp_path) for seed in SEEDS), Counter())
    assert MUST_OCCUR[policy] <= seen.keys(), "the cases no longer exercise every mechanism"
