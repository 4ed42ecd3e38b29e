"""Reserved slots, the limit on waiting, the estimator's correction, and reloading the config."""

import polars as pl
import pytest
from cpu_worker import rig
from stepping import add, finish, step
from vllm.v1.request import RequestStatus

import cascade
from cascade.live import load_decisions, load_requests
from cascade.live.client import random_tokens

pytestmark = pytest.mark.any_vllm


@pytest.mark.parametrize(("reserved", "steps"), [({}, 300), ({"chat": 1}, 1)])
def test_a_reserved_slot_spares_an_urgent_request_a_full_batch_of_long_decodes(start, clock, reserved, steps):
    core = start(reserved_slots=reserved)
    for number in range(12):
        add(core, clock, f"long{number}", 10, 100, output_tokens=300)
    assert len(step(core, clock)) == 8 - len(reserved)
    add(core, clock, "ahead in rank", 10, 1)
    add(core, clock, "urgent", 10, 30, cascade_class="chat")
    assert 1 + ["urgent" in scheduled for scheduled in finish(core, clock)].index(True) == steps
    assert len(core.endings) == 14


@pytest.mark.parametrize("policy", ["cascade", "edf"])
def test_a_late_request_is_turned_away_after_its_limit_unless_it_is_being_served(start, clock, tmp_path, policy):
    engine = rig.ENGINE.model_copy(update={"max_batch_size": 1})
    core = start(engine, policy=policy, tier2_wait_s=1, request_log="requests.jsonl")
    add(core, clock, "served", 3800, 0.001)  # takes 2 s
    step(core, clock)
    add(core, clock, "late", 1000, 0.3)
    add(core, clock, "patient", 10, 100)
    finish(core, clock)
    assert (core.turned_away, core.endings) == ({"late"}, {"late": "error", "served": "length", "patient": "length"})
    core.__exit__()
    (row,) = load_requests(tmp_path / "requests.jsonl").filter(ending="rejected").iter_rows(named=True)
    # Cascade puts it in Tier-2 on arrival. EDF has no tiers, so its wait counts from its deadline.
    assert row["latency_s"] == pytest.approx({"cascade": 1, "edf": 1.3}[policy] + 0.07, abs=0.07)
    assert load_decisions(tmp_path / "decisions.jsonl").filter(request_id="late")["event"][-1] == "expire"
    assert core.is_empty


@pytest.mark.parametrize(("slowdown", "corrects", "expected"), [(3, True, 3), (0.5, True, 0.5), (3, False, 1)])
def test_the_estimator_follows_observed_step_times(start, clock, tmp_path, slowdown, corrects, expected):
    core = start(self_correct=corrects)
    for number in range(12):
        add(core, clock, f"prompt{number}", 1024, 100)
        if number == 3:
            step(core, clock, 500)  # a stall, as when a kernel is compiled
        finish(core, clock, slowdown)
    core.__exit__()
    estimates_s = load_decisions(tmp_path / "decisions.jsonl").filter(event="arrive")["estimate_s"]
    assert estimates_s[-1] / estimates_s[0] == pytest.approx(expected)
    assert core.metric("step_time_ratio") == pytest.approx(slowdown)


def test_a_step_counts_in_full_in_the_prefill_time_of_each_prompt_but_not_in_its_estimate(start, clock, tmp_path):
    core = start(request_log="requests.jsonl", mode="shadow", guardband=1)
    for lengths in ([1024], [40], [40, 40, 40]):
        for number, tokens in enumerate(lengths):
            add(core, clock, f"{number} of {lengths}", tokens, 100)
        finish(core, clock)
    core.__exit__()
    log = load_requests(tmp_path / "requests.jsonl")
    # A step takes 10 ms, and 0.5 ms for each of its 256 tokens at most.
    assert log["prefill_s"].to_list() == pytest.approx([4 * 0.138, 0.03, 0.07, 0.07, 0.07])
    # Eq. 3 is the mean of the times alone and beside seven decodes, which cost the long prompt a fifth step.
    long_s, short_s = (4 * 0.138 + 5 * 0.0135 + 0.512) / 2, (0.03 + 0.0335) / 2
    assert log["estimate_s"].to_list() == pytest.approx([long_s, *[short_s] * 4])


def test_a_saved_config_is_taken_up_and_a_bad_one_is_not(start, clock, tmp_path):
    def reloads(outcome, count):
        return rig.eventually(lambda: core.metric("config_reloads_total", outcome=outcome) == count)

    core = start(mode="shadow")
    add(core, clock, "loose", 2000, 100)
    add(core, clock, "tight", 300, 5)
    assert step(core, clock) == {"loose": 256}

    rig.write_config(tmp_path, mode="on", slo={"default": {"ttft_s": 600}, "new": {"ttft_s": 7}})
    assert reloads("accepted", 1)
    assert step(core, clock) == {"tight": 256}
    for count, text in enumerate(["slo: [", "hardware: gone.json\nslo: {default: {ttft_s: 1}}", ""], 1):
        (tmp_path / "cascade.yaml").write_text(text)
        assert reloads("refused", count)
    core.add("newcomer", [1000] * 20, 1, clock.now_s, cascade_class="new")
    finish(core, clock)
    core.__exit__()
    arrivals = load_decisions(tmp_path / "decisions.jsonl").filter(pl.col("event") == "arrive")
    assert arrivals.select("class", "ttft_target_s").row(-1) == ("new", 7)
    assert (len(arrivals), core.metric("mode", mode="on"), core.metric("faults_total")) == (3, 1, 0)


def test_each_class_gets_its_own_reserved_slot_as_soon_as_that_is_free(start, clock):
    slo = {name: {"ttft_s": 100} for name in ("default", "a", "b")}
    core = start(rig.ENGINE.model_copy(update={"max_batch_size": 4}), slo=slo, reserved_slots={"a": 1, "b": 1})
    for name, kind, output_tokens in [("long0", "default", 200), ("long1", "default", 200), ("a0", "a", 5)]:
        add(core, clock, name, 10, 100, output_tokens, cascade_class=kind)
    step(core, clock)
    for name, target_s, kind in [("other", 50, "default"), ("a1", 60, "a"), ("b0", 70, "b")]:
        add(core, clock, name, 10, target_s, 20, cascade_class=kind)
    steps = finish(core, clock)
    assert [[name in scheduled for scheduled in steps].index(True) for name in ("b0", "a1", "other")] == [0, 4, 199]


def test_an_urgent_request_passes_a_full_tier_2_even_when_that_is_owed_its_share(start, clock):
    core = start(reserved_slots={"chat": 1}, tier2_share=0.5)
    for number in range(30):
        add(core, clock, f"late{number}", 10, 0.001, output_tokens=100)
    for _ in range(10):
        step(core, clock)
    add(core, clock, "urgent", 10, 3, cascade_class="chat")
    assert "urgent" in step(core, clock)


def test_the_log_tells_a_stop_string_and_a_failure_from_a_client_that_left(start, clock, tmp_path):
    core = start(request_log="requests.jsonl")
    requests = {name: add(core, clock, name, 10, 100, 50) for name in ("stopped", "left", "failed")}
    requests["stopped"].sampling_params.stop = ["END"]
    step(core, clock)
    core.core.abort_requests(["stopped"])
    core.core.abort_requests(["left"])
    core.scheduler.finish_requests("failed", RequestStatus.FINISHED_ERROR)
    core.__exit__()
    assert load_requests(tmp_path / "requests.jsonl")["ending"].to_list() == ["finished", "aborted", "failed"]


@pytest.mark.filterwarnings("ignore:.*no TPOT target")
def test_the_log_is_a_trace_with_the_prompts_reuse_and_none_of_their_text(start, clock, tmp_path):
    def logged(key):
        (log := tmp_path / "requests.jsonl").unlink(missing_ok=True)
        core, prefix = start(request_log=log.name, log_key=key, mode="shadow"), random_tokens(1030, 0)
        for name, prompt, adapter in [("secret1", prefix, 0), ("secret2", prefix + [7] * 506, 0), ("3", prefix, 1)]:
            core.add(name, prompt, 3, clock.now_s, adapter=adapter, cascade_session="secret", cascade_class="secret")
            finish(core, clock)
        core.add("short", [1000], 1, clock.now_s)
        finish(core, clock)
        core.__exit__()
        assert "secret" not in log.read_text()
        return load_requests(log)["hash_ids"].to_list(), cascade.load_trace(log)

    (ids, trace), (same, _), (other, _) = map(logged, ("key", "key", "another"))
    assert ids == same
    assert set(ids[0]).isdisjoint(other[0])
    scenario = cascade.Scenario(trace=trace, hardware=tmp_path / "server.json")
    assert cascade.simulate(scenario).requests["hbm_tokens"].to_list() == [0, 1024, 0, 0]
