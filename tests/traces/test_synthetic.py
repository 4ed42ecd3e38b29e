import numpy as np
import pytest

import cascade
from cascade import catalog
from cascade.traces.prefix_tree import NO_RUN

PAPER = catalog.shipped("paper")
PUBLISHED = {  # ideal hit rate, share of follow-ups, mean input
    "chatbot": (0.58, 0.46, 2331),
    "tool-agent": (0.61, 0, 910),
    "coder": (0.66, 0.39, 5750),
    "reasoning": (0.46, 0.11, 4770),
}


@pytest.mark.parametrize("seed", [0, 1, 7])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_class_matches_what_is_published_of_it(name, seed):
    trace, reported = cascade.load_trace(name, seed=seed), PAPER["classes"][name]
    hit_rate, follow_ups, mean_input = PUBLISHED[name]
    assert len(trace) == reported["requests"]
    assert np.percentile(trace.input_tokens, [50, 95, 99]) == pytest.approx(reported["input"], rel=0.01)
    assert np.percentile(trace.output_tokens, [50, 95, 99]) == pytest.approx(reported["output"], rel=0.01)
    assert trace.ideal_hit_rate == pytest.approx(hit_rate, abs=0.003)
    assert (trace.prefixes.answer_run != NO_RUN).mean() == pytest.approx(follow_ups, abs=0.005)
    assert trace.input_tokens.mean() == pytest.approx(mean_input, rel=0.01)
    assert trace.duration_s == pytest.approx(7200, rel=0.001)
    by_five_minutes, _ = np.histogram(trace.arrival_s, 24)
    assert 1.35 < by_five_minutes.max() / by_five_minutes.mean() < 1.65


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("mixed", [0.1597, 0.6408, 0.1595, 0.0401]),
        ("chatbot-heavy", [1 / 2, 1 / 6, 1 / 6, 1 / 6]),
        ("tool-agent-heavy", [1 / 6, 1 / 2, 1 / 6, 1 / 6]),
        ("coder-heavy", [1 / 6, 1 / 6, 1 / 2, 1 / 6]),
        ("reasoning-heavy", [1 / 6, 1 / 6, 1 / 6, 1 / 2]),
        ("uniform", [1 / 4] * 4),
    ],
)
def test_a_mixture_has_its_total_and_shares(name, shares):
    trace = cascade.load_trace(name)
    assert len(trace) == PAPER["mixtures"][name]["requests"]
    assert np.bincount(trace.class_index) / len(trace) == pytest.approx(shares, abs=1e-4)
    assert trace.summary["stand_in"]


def test_the_tree_is_sound_and_a_follow_up_comes_after_its_turn_and_holds_it():
    trace = cascade.load_trace("uniform")
    tree = trace.prefixes
    assert (np.diff(trace.arrival_s) >= 0).all()
    assert (tree.end_tokens >= tree.tokens_through(tree.parent)).all()
    assert (tree.tokens_through(tree.prompt_run) == trace.input_tokens // 16 * 16).all()
    turn_after = dict(zip(tree.parent[tree.prompt_run], range(len(trace)), strict=True))
    turns = np.flatnonzero(tree.answer_run != NO_RUN)
    follow_ups = np.array([turn_after[run] for run in tree.answer_run[turns]])
    assert len(turns) > len(trace) / 5
    assert (follow_ups > turns).all()
    assert (trace.input_tokens[follow_ups] > trace.input_tokens[turns] + trace.output_tokens[turns]).all()
