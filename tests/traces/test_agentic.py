"""The synthetic trace of agents' sessions, and the fit behind it."""

from dataclasses import replace

import numpy as np
import pytest

import cascade
from cascade import CascadeError, catalog
from cascade.traces.agentic import synthesize
from cascade.traces.agentic_fit import fit
from cascade.traces.loading import is_synthetic
from cascade.traces.turns import link_turns
from cascade.workload import depends_on_seed

SHIPPED = catalog.shipped("agentic")


def always(value):
    return {10: value, 90: value}


def agent(turns, first, share=1.0):
    habits = {"new_tokens": always(448), "output_tokens": always(192), "think_s": always(7)}
    return {"share": share, "turns": always(turns), "first_prompt_tokens": always(first), **habits}


def first_session(**statistics):
    """Of a trace whose sessions are all alike: five turns, each 640 tokens longer than the last."""
    plain = {"longest_prompt_tokens": 10**6, "latency": {"fixed_s": 3, "per_output_token_s": 0}}
    trace = synthesize({**plain, "sessions": [agent(5, 6400)], **statistics}, seed=0)
    return trace, np.flatnonzero(trace.conversation == 0)


def test_a_context_grows_by_the_reply_and_the_new_text():
    trace, turns = first_session()
    assert trace.input_tokens[turns].tolist() == [6400, 7040, 7680, 8320, 8960]
    assert trace.arrival_s[turns] == pytest.approx([0, 10, 20, 30, 40])
    assert trace.ideal_hit_rate == pytest.approx((6400 + 7040 + 7680 + 8320) / 38_400)
    assert trace.prefixes.tokens_through(trace.prefixes.answer_run[turns]).tolist() == [6528, 7168, 7808, 8448, 0]


def test_a_compaction_keeps_only_the_start_of_the_context():
    compactions = {"at_tokens": always(7500), "to_tokens": always(3200), "kept_tokens": always(1280)}
    trace, turns = first_session(compactions={**compactions, "think_s": always(100)})
    assert trace.input_tokens[turns].tolist() == [6400, 7040, 7680, 3200, 3840]
    assert trace.ideal_hit_rate == pytest.approx((6400 + 7040 + 1280 + 3200) / 28_160)
    found = fit(trace)["compactions"]
    assert [found[name][50] for name in ("at_tokens", "to_tokens", "kept_tokens", "think_s")] == [7680, 3200, 1280, 100]


def test_a_branch_drops_the_end_of_the_context():
    trace, _ = first_session(branches={"share": 1, "dropped_tokens": always(128)})
    assert trace.ideal_hit_rate == pytest.approx((6400 + 7040 + 7680 + 8320 - 4 * 128) / 38_400)
    found = fit(trace)["branches"]
    assert (found["share"], found["dropped_tokens"][50]) == (1, 128)


def test_a_parent_waits_for_its_subagent():
    trace, turns = first_session(sessions=[agent(2, 6400)], subagents=agent(2, 1280))
    assert trace.agent[turns].tolist() == [0, 1, 1, 0]
    linked = link_turns(trace)
    awaited = {later: earlier for earlier, later in sorted(linked.waits.tolist())}
    assert [awaited[turn] for turn in turns[1:]] == turns[:-1].tolist()
    assert linked.think_s[turns] == pytest.approx([0, 0, 7, 7])


def test_the_shipped_statistics_come_back_from_the_trace():
    found = fit(cascade.load_trace("agentic", seed=1))
    for kind, shipped in zip(found["sessions"], SHIPPED["sessions"], strict=True):
        assert kind["share"] == pytest.approx(shipped["share"], abs=0.01)
        for name in ("turns", "first_prompt_tokens", "new_tokens", "output_tokens", "think_s"):
            assert [kind[name][50], kind[name][90]] == pytest.approx([shipped[name][50], shipped[name][90]], rel=0.2)
    for event in ("rewrites", "branches"):
        assert found[event]["share"] == pytest.approx(SHIPPED[event]["share"], rel=0.2)
    assert found["compactions"]["at_tokens"][50] == pytest.approx(SHIPPED["compactions"]["at_tokens"][50], rel=0.05)
    assert "subagents" in found


@pytest.mark.filterwarnings("ignore::cascade.CascadeWarning")
def test_it_is_seeded_and_labelled_and_not_one_of_the_papers():
    trace = cascade.load_trace("agentic", seed=1)
    assert trace.checksum == synthesize(SHIPPED, 1).checksum != cascade.load_trace("agentic").checksum
    assert trace is cascade.load_trace("agentic", seed=1, paper_traces="bailian")
    assert (trace.stand_in, trace.has_arrivals, is_synthetic("agentic", "bailian")) == (True, True, True)
    assert depends_on_seed(cascade.Scenario(trace="agentic"))
    assert "agentic" not in catalog.trace_names()
    assert "agentic (synthetic trace)" in repr(cascade.simulate(cascade.Scenario(trace="agentic", duration_s=300)))
    with pytest.raises(CascadeError, match="Did you mean 'agentic'"):
        cascade.Scenario(trace="agentik")


def test_a_trace_without_sessions_cannot_be_fitted():
    with pytest.raises(CascadeError, match="sessions and prefix hashes"):
        fit(replace(first_session()[0], conversation=None))


def figures_of(trace):
    _, firsts, turns = np.unique(trace.conversation, return_index=True, return_counts=True)
    think_s = np.delete(link_turns(trace).think_s, firsts)
    columns = (turns, trace.input_tokens[firsts], trace.input_tokens, trace.output_tokens, think_s)
    return [figure for column in columns for figure in (column.mean(), *np.percentile(column, [50, 90]))]


@pytest.mark.filterwarnings("ignore:.*skipped 7 of")
def test_it_is_near_the_recorded_sessions(reference_data):
    recorded = cascade.load_trace(reference_data / "traces" / "weka_sessions.tar.xz")
    assert fit(recorded) == SHIPPED
    trace = cascade.load_trace("agentic")
    assert figures_of(trace) == pytest.approx(figures_of(recorded), rel=0.16)
    assert trace.input_tokens.mean() == pytest.approx(recorded.input_tokens.mean(), rel=0.05)
    assert trace.ideal_hit_rate == pytest.approx(recorded.ideal_hit_rate, abs=0.003)
    assert np.mean(trace.input_tokens > 131_072) == pytest.approx(np.mean(recorded.input_tokens > 131_072), abs=0.04)
