"""The KV manager, driven from ordinary Python as another backend would."""

import pytest
from random_cases import write_rows

import cascade
from cascade.kv import hbm, index
from cascade.kv import transfers as pool
from cascade.kv import transfers as restore
from cascade.kv.state import HBM, new_kv_manager
from cascade.profiles.deployment import deploy


def test_a_prefix_goes_from_one_node_to_another_and_claims_hbm_only_at_the_last_hop(tmp_path):
    rows = [{"timestamp": 0, "input_length": 1024, "output_length": 2, "hash_ids": [1, last]} for last in (2, 3)]
    trace = cascade.load_trace(write_rows(tmp_path / "t.jsonl", rows))
    deployment = deploy(cascade.Scenario(model="llama3-70b", remote_gb_per_s=1, hbm_kv_tokens=1600))
    kv = new_kv_manager(trace, deployment, instances=2)
    first, second = kv.claims

    index.assign(kv, first, 0)
    hbm.reserve(kv, first, 1024)
    assert hbm.free_blocks(kv.caches[HBM, 0]) == 100 - 64
    hbm.mark_computed(kv, first, 1024)
    pool.write_through(kv, first, first.own_run, 1024, 0.0)
    hbm.release(kv, first, 1024, first.own_run, 1024)
    assert hbm.free_blocks(kv.caches[HBM, 0]) == 100

    index.assign(kv, second, 1)
    offer = index.lookup(kv, second, 1024, 5.0)
    assert (offer.hbm_tokens, list(offer.end_tokens)) == (0, [0, 512, 512])
    assert restore.accept_offer(kv, second, offer, 256)
    staged_s = restore.cross_nodes(kv, second, restore.start_staging(kv, second, offer, 5.0))
    assert staged_s == pytest.approx(5 + 0.0005 + 256 * 163_840 / 1e9)
    restore.finish_staging(kv, second, staged_s)
    assert hbm.free_blocks(kv.caches[HBM, 1]) == 100
    hbm.reserve(kv, second, 1024)
    assert restore.load(kv, second, 1024, 6.0) == pytest.approx((256, 6 + 0.0001 + 256 * 163_840 / 900e9))
