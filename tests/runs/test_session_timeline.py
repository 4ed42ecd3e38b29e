"""One session's timeline: where its KV lay between turns, and what each turn paid."""

import json

import numpy as np
import polars as pl
import pytest

import cascade
from cascade import CascadeError
from cascade.charts import rendering

pytestmark = pytest.mark.filterwarnings("ignore::cascade.CascadeWarning")

PLACES = ("hbm_tokens", "dram_tokens", "nvme_tokens", "gone_tokens")
TIER_GB = 8192 * 163_840 / 1e9  # 8,192 tokens of Llama-70B's KV


@pytest.fixture
def crowded(saved):
    """Session 0 has turns at 0 s and 100 s. At 20, 40 and 60 s, strangers each write a whole HBM through to DRAM."""

    def simulate(strangers, **fields):
        def row(session, at_s, blocks):
            lengths = {"input_length": 512 * len(blocks), "output_length": 1}
            return {"timestamp": 1000 * at_s, "session_id": session, **lengths, "hash_ids": list(blocks)}

        rows = [
            row("watched", 0, range(8)),
            *(row(f"other {at}", 20 * at, range(100 * at, 100 * at + 16)) for at in range(1, strangers + 1)),
            row("watched", 100, range(10)),
        ]
        settings = {"model": "llama3-70b", "instances": 1, "policy": "fcfs", "hbm_kv_tokens": 8192, **fields}
        return cascade.simulate(cascade.Scenario(trace=saved(rows, "a.jsonl"), **settings))

    return simulate


@pytest.mark.parametrize("arrivals", ["open", "sessions"])
def test_kv_sinks_through_the_tiers_as_others_need_the_room(crowded, arrivals):
    result = crowded(3, dram_gb=2 * TIER_GB, nvme_gb=TIER_GB, arrivals=arrivals)
    timeline = result.session_timeline(0)
    whole = timeline.kv.filter(pl.max_horizontal(PLACES) == 4096)
    assert whole.select(PLACES).rows() == [(4096, 0, 0, 0), (0, 4096, 0, 0), (0, 0, 4096, 0), (0, 0, 0, 4096)]
    assert whole["end_s"].to_list() == pytest.approx([20, 40, 60, 100], abs=2)  # it is looked at every 2 s
    assert timeline.turns.select("recomputed_tokens", "new_tokens").rows() == [(0, 4096), (4096, 1024)]
    assert timeline.turns["request"].to_list() == [0, 4]


@pytest.mark.parametrize(("strangers", "tier"), [(0, "HBM"), (1, "DRAM"), (2, "NVMe")])
def test_a_turn_pays_for_the_tier_that_its_kv_was_last_seen_in(crowded, strangers, tier):
    timeline = crowded(strangers, dram_gb=2 * TIER_GB, nvme_gb=TIER_GB, arrivals="sessions").session_timeline(0)
    turn, column = timeline.turns.row(1, named=True), f"{tier.lower()}_tokens"
    assert timeline.kv[column][-1] == turn[column] == 4096
    assert (turn["recomputed_tokens"], turn["new_tokens"], turn["restore_s"] > 0) == (0, 1024, tier != "HBM")
    assert f"{tier} no reuse" in " ".join(repr(timeline).split())


def test_a_turn_that_is_routed_elsewhere_leaves_its_hbm_behind(crowded):
    timeline = crowded(0, instances=2, router="round-robin").session_timeline(0)
    assert timeline.kv.select(PLACES).rows() == [(4096, 0, 0, 0)]
    assert timeline.turns.select("moved", "hbm_tokens", "dram_tokens").rows() == [(False, 0, 0), (True, 0, 4096)]


@pytest.fixture(scope="module")
def busy():
    """Small agents, on two instances with too little room in every tier."""
    sizes = {"hbm_kv_tokens": 24_000, "dram_gb": 4, "nvme_gb": 8, "length_scale": 0.05, "model": "llama3-70b"}
    playing = {"arrivals": "sessions", "concurrency": 30, "run_s": 400, "max_gap_s": 20}
    return cascade.simulate(cascade.Scenario(trace="agentic", instances=2, max_model_len=20_000, **sizes, **playing))


def test_in_a_busy_run_every_gap_is_covered_and_no_turn_finds_more_than_was_seen(busy):
    seen_in = set()
    for session in range(4):
        timeline = busy.session_timeline(session)
        served = timeline.turns.drop_nulls("ttft_s").with_columns(gap_s=pl.col("arrival_s") - pl.col("end_s").shift())
        gaps = timeline.kv.group_by("turn").agg(
            covered_s=(pl.col("end_s") - pl.col("start_s")).sum(), in_hbm=pl.last("hbm_tokens")
        )
        both = served.join(gaps, "turn")
        assert len(both) == max(0, len(served) - 1)
        assert both["covered_s"].to_numpy() == pytest.approx(both["gap_s"].to_numpy())
        assert (both["hbm_tokens"] <= both["in_hbm"]).all()
        parts = served.select(pl.sum_horizontal(*PLACES[:3], "recomputed_tokens", "new_tokens")).to_series()
        assert np.array_equal(parts, served["input_tokens"])
        seen_in |= {place for place in PLACES if timeline.kv[place].sum()}
    assert seen_in == set(PLACES)
    assert busy.session_timeline(3).kv.equals(timeline.kv)


def test_a_lost_session_shows_its_unsent_turns(busy):
    timeline = busy.session_timeline(busy.requests.filter(cause="unsent")["session"][0])
    assert "never sent" in repr(timeline)
    assert "synthetic trace" in json.dumps(rendering.specification(timeline.chart))
    assert "<img" in timeline._repr_html_()


@pytest.mark.parametrize("session", [-1, 10**30, "0", 0.5])
def test_an_unknown_session_is_refused(crowded, session):
    with pytest.raises(CascadeError, match="from 0 to 1"):
        crowded(1).session_timeline(session)


def test_a_result_without_sessions_says_so(play):
    with pytest.raises(CascadeError, match="no sessions"):
        play((0, 100, 2)).session_timeline(0)
