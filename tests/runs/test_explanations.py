"""`result.explain`, and the export for Perfetto."""

import itertools
import json
from collections import defaultdict

import polars as pl
import pytest

import cascade
from cascade import CascadeError
from cascade.backends.native.watchers import EventLog
from cascade.progress import ignore_progress
from cascade.runs.explanation import play_again, timelines

CROWDED = cascade.Scenario(trace="mixed", duration_s=120, instances=2, load=0.5, hbm_kv_tokens=70_000, dram_gb=150)


@pytest.mark.parametrize(
    "changes", [{"policy": "cascade"}, {"policy": "sjf"}, {"policy": "fcfs", "blocking_restore": True}]
)
def test_every_timeline_is_unbroken_and_adds_up_to_the_requests_own_figures(changes):
    result, log = cascade.simulate(CROWDED.replace(**changes)), EventLog()
    play_again(result, log, ignore_progress)
    requests = (
        result.requests.with_row_index("request").filter(pl.col("ttft_s").is_not_null()).cast({"request": pl.Int32})
    )
    stretches = timelines(log.table, result.requests).join(requests, on="request", suffix="_of_request")
    assert {"restore to HBM", "preempted", "decode"} <= set(stretches["state"])
    before = pl.col("end_s").shift().over("request").fill_null(pl.col("arrival_s"))
    assert stretches.select((pl.col("start_s") - before).abs().max()).item() < 1e-9

    def seconds(prefix):
        is_counted = pl.col("state").str.starts_with(prefix) & (
            pl.col("end_s") <= pl.col("arrival_s") + pl.col("ttft_s") + 1e-9
        )
        return (pl.col("end_s") - pl.col("start_s")).filter(is_counted).sum()

    errors = stretches.group_by("request").agg(
        queue=seconds("queue") - pl.first("queue_s"),
        restore=seconds("restore") - pl.first("restore_s"),
        rest=seconds("pre") - pl.first("preempt_s") - pl.first("prefill_s"),
        end=pl.max("end_s") - pl.first("end_s_of_request"),
    )
    assert len(errors) == len(requests)
    assert errors.drop("request").select(pl.all().abs().max()).row(0) == pytest.approx((0, 0, 0, 0), abs=1e-6)


@pytest.fixture
def blocked(play):
    """A short request behind two long ones."""
    rows = (0, 20_000, 2, "long"), (0.01, 10_000, 2, "long"), (0.02, 500, 3, "<i>short</i>")
    return play(*rows, policy="fcfs", slo={"long": {"ttft_s": 20}, "<i>short</i>": {"ttft_s": 0.3}})


def test_who_was_served_while_it_waited_and_what_another_policy_does(blocked):
    explanation = blocked.explain(2, against="cascade")
    assert explanation.request["cause"] == "queue"
    assert explanation.timeline["state"].to_list() == ["queue", "prefill", "decode"]
    # Two chunks of the longest began before it arrived.
    assert explanation.served.select("request", "tokens_prefilled").rows() == [(0, 20_000 - 2 * 512), (1, 10_000)]
    budget = explanation.budget["budget_left_s"]
    assert budget[0] == pytest.approx(explanation.request["budget_s"])
    assert budget[-1] == pytest.approx(0.3 - explanation.request["ttft_s"])
    assert explanation.other.request == cascade.simulate(blocked.scenario.replace(policy="cascade")).requests.row(
        2, named=True
    )
    assert explanation.other.request["met_slo"]
    assert "without its wait in the queue" in " ".join(repr(explanation).split())
    assert "&lt;i&gt;short" in explanation._repr_html_()
    assert "<i>" not in explanation._repr_html_()


def test_a_rejected_request(play):
    explanation = play((0, 5000, 2), (1, 10, 2), max_model_len=1000).explain(0)
    assert "rejected on arrival" in explanation._repr_html_()
    assert explanation.timeline.is_empty()


def test_a_saved_result_explains_itself_until_its_trace_changes(blocked, tmp_path, table_trace):
    blocked.save(tmp_path / "saved")
    assert cascade.Result.load(tmp_path / "saved").explain(2).timeline.equals(blocked.explain(2).timeline)
    table_trace((0, 10, 1, "long"), (0, 10, 1, "long"), (0, 10, 1, "<i>short</i>"))
    with pytest.raises(CascadeError, match="has changed since"):
        blocked.explain(2)


def test_a_policy_edited_since_is_not_passed_off_as_the_old_one(play):
    cascade.register_policy("edited", cascade.Policy())
    result = play((0, 3000, 2), (0, 1000, 2), policy="edited")
    cascade.register_policy("edited", cascade.get_policy("sjf"))
    with pytest.raises(CascadeError, match="gives another run"):
        result.explain(0)


@pytest.mark.parametrize("request_", [-1, 3, "2", 1.5])
def test_what_is_no_request(blocked, request_):
    with pytest.raises(CascadeError, match="0 to 2, not"):
        blocked.explain(request_)


def test_perfetto_cannot_take_an_instances_steps_for_a_requests_track(play, tmp_path):
    play((0, 3000, 9)).save_perfetto(tmp_path / "start.json", 0, 9)
    slices = [each for each in json.loads((tmp_path / "start.json").read_text())["traceEvents"] if each["ph"] == "X"]
    steps, others = (
        {each["tid"] or each["pid"] for each in slices if (each["name"] == "step") == side} for side in (1, 0)
    )
    assert (len(steps), len(others), steps & others) == (1, 1, set())


def test_a_perfetto_window_holds_every_request_in_it_with_no_overlaps(tmp_path):
    result = cascade.simulate(CROWDED)
    result.save_perfetto(tmp_path / "window.json", 100, 110)
    tracks = defaultdict(list)
    for entry in json.loads((tmp_path / "window.json").read_text())["traceEvents"]:
        if entry["ph"] == "X":
            tracks[entry["pid"], entry["tid"]].append((entry["ts"], entry["ts"] + entry["dur"]))
    present = result.requests.with_row_index().filter(pl.col("arrival_s") < 110, pl.col("end_s") > 100)
    expected = {(instance + 1, index + 1) for instance, index in present.select("instance", "index").iter_rows()}
    assert tracks.keys() == expected | {(1, 0), (2, 0)}
    for slices in tracks.values():
        assert slices[0][0] >= 100e6
        assert slices[-1][1] <= 110e6
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(slices))
    with pytest.raises(CascadeError, match="holds nothing of this run"):
        result.save_perfetto(tmp_path / "none.json", 1e9, 2e9)
