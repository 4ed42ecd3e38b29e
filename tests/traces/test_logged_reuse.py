"""Prefixes that are built from a log's own cache counts."""

import random

import numpy as np
import polars as pl
import pytest
from log_samples import chat

import cascade
from cascade.traces.prefix_tree import NO_RUN

pytestmark = pytest.mark.filterwarnings("ignore:The trace has sessions")


def hits(trace):
    scenario = cascade.Scenario(trace=trace, instances=1, model="llama3-70b", policy="fcfs")
    return cascade.simulate(scenario).requests["hbm_tokens"].to_list()


def path(tree, run):
    return [] if run == NO_RUN else [*path(tree, tree.parent[run]), int(run)]


@pytest.mark.parametrize("named", [True, False], ids=["with sessions", "without"])
def test_each_request_hits_what_the_log_says_even_in_an_earlier_reply(read, named):
    calls = [
        ("a", 2048, 513, 0),
        ("b", 3072, 64, 1024),
        ("a", 3000, 64, 2560),
        ("b", 3500, 64, 0),
        ("b", 4000, 9, 3488),
    ]
    rows = [chat(60 * at, *counts, session=name if named else None) for at, (name, *counts) in enumerate(calls)]
    trace = read(rows)
    assert hits(trace) == [0, 1024, 2560, 0, 3488]
    assert trace.ideal_hit_rate == trace.logged_hit_rate == 7072 / 15_620


@pytest.mark.parametrize("named", [True, False], ids=["with sessions", "without"])
def test_conversations_share_only_their_system_prompt(read, named):
    calls = [("a", 5000, 0), ("b", 7000, 1024), ("a", 9000, 4992), ("b", 9500, 6912), ("a", 9900, 8960)]
    rows = [
        chat(at, prompt, 9, cached, session=name if named else None) for at, (name, prompt, cached) in enumerate(calls)
    ]
    tree = read(rows).prefixes
    common = set(path(tree, tree.prompt_run[3])) & set(path(tree, tree.prompt_run[4]))
    assert tree.end_tokens[list(common)].tolist() == [1024]


def test_what_was_cached_before_the_log_began_is_not_invented(read):
    trace = read([chat(0, 1000, 1, 900), chat(1, 1000, 1, 100)])
    assert (trace.logged_hit_rate, trace.ideal_hit_rate) == (0.5, 0.05)
    assert "90% of those were cached before the log began" in trace.notes[-1]


def test_hashes_come_before_cache_counts(read):
    row = {"timestamp": 0, "input_length": 128, "output_length": 1, "hash_ids": [1, 2], "cached_tokens": 0}
    trace = read([row, row])
    assert (trace.ideal_hit_rate, trace.logged_hit_rate) == (0.5, 0)


def test_more_cached_tokens_than_the_prompt_has_are_refused_with_a_remedy(read):
    rows = [chat(0, 1000, 1), chat(1, 100, 1, 900)]
    with pytest.raises(cascade.CascadeError, match=r"line 2: more tokens are cached .* cache_read=NAME"):
        read(rows)
    trace = read(rows, columns={"cache_read": "usage.prompt_tokens_details.cached_tokens"})
    assert trace.input_tokens.tolist() == [1000, 1000]


@pytest.mark.parametrize("seed", range(6))
def test_in_any_log_a_request_shares_its_count_as_far_as_an_earlier_one_is_long_enough(seed):
    rng, rows = random.Random(seed), []
    for at in range(200):
        prompt = rng.randint(1, rng.choice([5, 600, 4000]))
        counts = {"input_tokens": prompt, "output_tokens": rng.randint(1, 300), "cached_tokens": rng.randint(0, prompt)}
        rows.append({"arrival_s": at, "session": rng.randrange(20) if seed % 2 else None, **counts})
    trace = cascade.load_trace(pl.DataFrame(rows))
    tree, seen, longest = trace.prefixes, set(), 0
    assert tree.tokens_through(tree.prompt_run).tolist() == trace.input_tokens.tolist()
    assert (tree.end_tokens > tree.tokens_through(tree.parent)).all()
    assert (tree.tokens_through(tree.answer_run) < trace.input_tokens + trace.output_tokens).all()
    for row, prompt_run, answer_run in zip(rows, tree.prompt_run, tree.answer_run, strict=True):
        known = [run for run in path(tree, prompt_run) if run in seen]
        assert np.max(tree.end_tokens[known], initial=0) == pytest.approx(min(row["cached_tokens"], longest), abs=1)
        assert answer_run == NO_RUN or prompt_run in path(tree, answer_run)
        seen |= {*path(tree, prompt_run), *path(tree, answer_run)}
        longest = max(longest, row["input_tokens"] + row["output_tokens"])
