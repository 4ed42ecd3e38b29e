"""What `cascade-plus` adds to `cascade`, part by part. Its chunks are tested beside `qoserve`'s."""

import polars as pl
import pytest

import cascade

SLO = {"default": {"ttft_s": 1, "tpot_s": 0.1}}


def without(hook):
    plus, plain = cascade.get_policy("cascade-plus"), cascade.get_policy("cascade")
    cascade.register_policy(f"plus-without-{hook}", plus.replace(**{hook: getattr(plain, hook)}))
    return f"plus-without-{hook}"


def test_tier2_leaves_slots_for_what_is_about_to_come(play):
    rows = [(0, 500, 1500, "hopeless")] * 10 + [(2, 500, 2, "default")]
    fields = {"slo": {**SLO, "hopeless": {"ttft_s": 0.001}}, "max_batch_size": 10, "tier2_share": 0}
    plus, greedy = (play(*rows, policy=policy, **fields) for policy in ("cascade-plus", without("admit")))
    assert (plus.requests["met_slo"][10], greedy.requests["met_slo"][10]) == (True, False)
    assert (plus.requests["ttft_s"].head(10) < 1).sum() == 6
    assert plus.summary["completed"] == 11


def test_the_router_is_blind_to_tier2(play):
    """The second instance has less to prefill, but only there would the last request have to wait."""
    rows = (0, 60_000, 1, "hopeless"), (0.01, 20_000, 1, "hopeless"), (0.02, 15_000, 1, "default"), (0.03, 9000, 1)
    fields = {"slo": {**SLO, "hopeless": {"ttft_s": 0.001}}, "instances": 2}
    plus, plain = (play(*rows, policy=policy, **fields).requests for policy in ("cascade-plus", without("route")))
    assert plus["instance"][2] != plus["instance"][3]
    assert plain["instance"][2] == plain["instance"][3]


def test_under_overload_it_gives_up_the_class_that_it_has_seen_to_cost_most(play):
    """The prompts are all alike, so only what earlier requests went on to generate tells the classes apart."""
    rows = [(at / 26, 1000, *((400, "wordy") if at % 10 == 0 else (2, "terse"))) for at in range(3000)]
    plus, blind = (
        play(*rows, policy=policy, slo=SLO, load=1.6, warmup_s=20).summary["violation_rate_by_class"]
        for policy in ("cascade-plus", without("after_step"))
    )
    assert plus["wordy"] > 3 * plus["terse"]
    assert blind["wordy"] < 1.5 * blind["terse"]


def test_with_room_for_all_the_expendable_make_it_too():
    scenario = cascade.Scenario(model="llama3-70b", instances=6, duration_s=300, policy="cascade-plus")
    assert cascade.simulate(scenario).summary["violation_rate"] < 0.005


@pytest.mark.filterwarnings("ignore:gb200 was measured up to", "ignore:The fair rule's answer fails")
@pytest.mark.parametrize("trace", ["mooncake_conversation.jsonl", "azure2023_conv.csv"])
def test_it_has_no_less_fair_capacity_than_cascade_on_a_recorded_trace(reference_data, trace):
    scenario = cascade.Scenario(trace=reference_data / "traces" / trace, model="llama3-70b", instances=2)
    plain, plus = cascade.capacity(scenario, ["cascade", "cascade-plus"], seeds=1).table["fair_capacity_load"]
    assert plus >= plain > 0


def test_it_drops_nothing_however_great_the_load():
    scenario = cascade.Scenario(instances=1, duration_s=60, load=5, policy="cascade-plus")
    requests = cascade.simulate(scenario).requests
    assert requests["was_in_tier2"].mean() > 0.5
    assert requests.filter(pl.col("generated_tokens") != pl.col("output_tokens")).is_empty()
