"""Bootstrap draws of a recorded trace."""

import numpy as np
import polars as pl
import pytest

import cascade
from cascade.traces.resampling import resampled


@pytest.fixture
def chats(read):
    """A session every second, of three turns 5 s apart. All share block 0, and each turn adds one of its own."""
    rows = [
        {"timestamp": 1000 * (session + 5 * turn), "input_length": 512 * (turn + 2) + 1, "output_length": 1 + session}
        | {
            "session_id": f"s{session}",
            "hash_ids": [0, *range(10 * session + 1, 10 * session + turn + 2), 10**6 + 10 * session + turn],
        }
        for session in range(200)
        for turn in range(3)
    ]
    return read(sorted(rows, key=lambda row: row["timestamp"]), block_size=512)


@pytest.mark.parametrize("as_sessions", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_sessions_stay_whole_and_a_copy_shares_only_the_system_prompt(chats, seed, as_sessions):
    draw = resampled(chats, seed, as_sessions=as_sessions)
    sessions = pl.DataFrame({"id": draw.conversation, "original": draw.output_tokens}).group_by("id")
    sessions = sessions.agg(turns=pl.len(), original=pl.first("original"))
    assert set(sessions["turns"]) == {3}
    assert sessions["original"].is_duplicated().any()
    # Each session reuses 1 + 2 + 3 blocks, but for the first of all, which brings the system prompt.
    assert draw.prefixes.repeated_tokens() == draw.prefixes.reusable_tokens().sum() == 512 * (6 * len(sessions) - 1)
    assert np.all(np.diff(draw.arrival_s) >= 0)
    assert draw.duration_s <= chats.duration_s + 10 * as_sessions


def test_a_seed_changes_a_file_only_if_it_is_resampled_and_a_sweep_says_so(chats):
    base = cascade.Scenario(trace=chats, model="llama3.1-8b", instances=1)
    with pytest.warns(cascade.CascadeWarning, match="No seed changes a recorded trace"):
        assert cascade.sweep(base, seed=[0, 1])["offered_tokens_per_s"].n_unique() == 1
    assert cascade.sweep(base.replace(resample=True), seed=[0, 1, 1])["offered_tokens_per_s"].n_unique() == 2


def test_stated_waits_follow_their_copies(chats):
    paced = chats.at_rate(1)  # which writes the waits down
    draw = resampled(paced, 0, as_sessions=True)
    earlier, later = draw.waits.T
    assert len(draw.waits) == 2 * len(draw) // 3
    assert np.array_equal(draw.conversation[earlier], draw.conversation[later])
    assert np.array_equal(draw.input_tokens[earlier] + 512, draw.input_tokens[later])


def test_mooncakes_reuse_and_rate_survive(reference_data):
    trace = cascade.load_trace(reference_data / "traces" / "mooncake_conversation.jsonl")
    draws = [resampled(trace, seed, as_sessions=False) for seed in range(10)]
    assert np.mean([draw.ideal_hit_rate for draw in draws]) == pytest.approx(trace.ideal_hit_rate, abs=0.02)
    assert np.mean([len(draw) for draw in draws]) == pytest.approx(len(trace), rel=0.05)
