"""The engine against the slow reference simulator, request by request."""

from collections import Counter

import polars as pl
import pytest
from random_cases import random_case
from reference import Reference, as_row

import cascade
from cascade.catalog import BUILT_IN_POLICIES
from cascade.profiles.deployment import deploy

FEWEST_CASES, MOST_CASES = 30, 150

EVERY_POLICY = {"remote hit", "nvme hit", "spill", "outgrown"}
EVERY_POLICY |= {f"evicted while {phase}" for phase in ("loading", "prefilling", "decoding")}
TIERED = {"evicted to admit", "turn on credit"}
REVIEWED = TIERED | {"demotion", "promotion"}
BUDGETED = {"partial restore", "no spill"}
CHUNKED = {"smallest chunk", "chunk sized by slack", "largest chunk"}
PLUS = {"routed unlike the paper", "chunk capped at one TPOT", "kept in by large chunks", "expendable passed"}
PLUS |= {"kept out of the last slots", "kept out of the last HBM"}
MUST_OCCUR = {
    "fcfs": EVERY_POLICY,
    "edf": EVERY_POLICY | {"evicted to admit"},
    "sjf": EVERY_POLICY | {"evicted to admit"},
    "cascade": EVERY_POLICY | REVIEWED | BUDGETED,
    "cascade-literal": EVERY_POLICY | TIERED | BUDGETED,
    "edf-demote": EVERY_POLICY | REVIEWED,
    "shed": EVERY_POLICY | {"shed for the queue", "shed for the restore", "shed for a slot", "overbooked"},
    "qoserve": EVERY_POLICY | REVIEWED | CHUNKED,
    "vtc": EVERY_POLICY | {"tenant passed another", "counter lifted"},
    "cascade-plus": EVERY_POLICY | REVIEWED | BUDGETED | CHUNKED | PLUS,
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


@pytest.mark.parametrize("policy", BUILT_IN_POLICIES)
def test_engine_agrees_with_the_reference(policy, tmp_path):
    """Cases go on until each of the policy's mechanisms has made a difference in two of them."""
    cases_with = Counter()
    for seed in range(MOST_CASES):
        cases_with.update(name for name, times in check_case(seed, policy, tmp_path).items() if times)
        missing = {name for name in MUST_OCCUR[policy] if cases_with[name] < 2}
        if seed + 1 >= FEWEST_CASES and not missing:
            break
    assert not missing, "the cases no longer exercise every mechanism"
