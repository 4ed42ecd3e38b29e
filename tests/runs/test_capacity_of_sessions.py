"""How many concurrent sessions a cluster carries, and the other searches on sessions."""

import json
import warnings

import pytest
from typer.testing import CliRunner

import cascade
from cascade import CascadeError, CascadeWarning
from cascade.cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore:The fair rule's answer fails")


@pytest.fixture
def sessions(saved):
    """Sessions of equal turns that share nothing. Each turn has 6.5 times as long as it takes alone."""

    def scenario(count=60, prompts=(5120,) * 3, think_ms=0, starts_every_ms=None, **fields):
        def timing(session, turn):
            if turn:
                return {"delay": think_ms}
            return {"timestamp": session * starts_every_ms} if starts_every_ms else {}

        rows = [
            {"session_id": str(session), "input_length": tokens, "output_length": 1, **timing(session, turn)}
            | {"context_mode": "message_array_with_responses"}
            for session in range(count)
            for turn, tokens in enumerate(prompts)
        ]
        base = cascade.Scenario(trace=saved(rows, "a.jsonl"), model="llama3-70b", instances=1, arrivals="sessions")
        alone_s = cascade.simulate(base.replace(concurrency=1)).requests["ttft_s"][0]
        return base.replace(slo={"default": {"ttft_s": 6.5 * alone_s}}, **fields), alone_s

    return scenario


def answer(scenario, find="concurrency", **options):
    return cascade.capacity(scenario, "fcfs", find=find, **options).table.row(0, named=True)


def test_clients_that_never_pause_each_wait_for_all_the_others(sessions):
    scenario, alone_s = sessions()
    plan = cascade.capacity(scenario, "fcfs", find="concurrency")
    row = plan.table.row(0, named=True)
    assert (row["capacity_concurrency"], row["lost_rate"], row["problem"], row["gpus"]) == (6, 0, None, 4)
    assert row["qps"] == pytest.approx(1 / alone_s, rel=0.01)
    assert plan.runs.filter(concurrency=7, resample=False)["passes"].to_list() == [False]
    assert "Concurrent sessions 6" in " ".join(repr(plan).split())
    assert "Concurrent sessions" in cascade.charts.attainment(plan).to_json()


def test_pauses_make_room_for_more_sessions(sessions):
    """A session of twenty turns and nineteen pauses of ten turns' length keeps the instance busy 20/210 of its time."""
    alone_s = sessions()[1]
    scenario, _ = sessions(prompts=(5120,) * 20, think_ms=10_000 * alone_s, run_s=3000 * alone_s)
    assert 14 <= answer(scenario)["capacity_concurrency"] <= 16  # 9.5 pause, and at most 6.5 can be in the queue


def test_too_few_sessions_are_pointed_out_and_run_s_cures_that(sessions):
    scenario, alone_s = sessions(count=4)
    row = answer(scenario)
    assert (row["capacity_concurrency"], row["limited_by"]) == (4, None)
    assert "only 4 sessions" in row["problem"]
    assert "run_s" in row["problem"]
    row = answer(scenario.replace(run_s=200 * alone_s))
    assert (row["capacity_concurrency"], row["problem"]) == (6, None)


@pytest.mark.filterwarnings("ignore::cascade.CascadeWarning")
def test_losing_sessions_is_no_relief(sessions):
    """One turn in twenty is too long, which alone would pass. But the eighteen after it are never sent."""
    scenario, _ = sessions(prompts=(5120, 9000, *[5120] * 18), max_model_len=8192)
    plan = cascade.capacity(scenario, "fcfs", find="concurrency", bin_attainment=0)
    assert plan.table["capacity_concurrency"][0] is None
    assert "1,140 requests do not fit" in plan.table["problem"][0]
    assert "--max-model-len 9001" in plan.table["problem"][0]
    assert plan.runs["lost_rate"].to_list() == pytest.approx([0.95, 0.95])  # and it gives up after two runs


def test_what_is_lost_at_the_answer_shows_and_is_warned_of_once(sessions):
    scenario, _ = sessions(prompts=(*[5120] * 19, 9000), max_model_len=8192)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CascadeWarning)
        plan = cascade.capacity(scenario.replace(concurrency=64), ["fcfs", "edf"], find="concurrency", bin_attainment=0)
    assert plan.table["lost_rate"].to_list() == pytest.approx([0.05, 0.05])
    assert ["max_model_len" in str(warning.message) for warning in caught] == [True, False]
    assert "fails the service rule" in str(caught[1].message)
    assert " ".join(repr(plan).split()).count("longer than max_model_len") == 1


def test_a_ramp_starts_only_the_first_sessions_one_by_one(sessions):
    scenario, alone_s = sessions(count=2, think_ms=100_000, concurrency=4, run_s=1000, warmup_s=80, ramp_s=80)
    requests = cascade.simulate(scenario).requests
    starts_s = requests.filter(turn=0)["arrival_s"].head(5).to_list()
    assert starts_s == pytest.approx([0, 20, 40, 60, 200 + 3 * alone_s])
    assert requests.filter(session=1, turn=1)["arrival_s"][0] == pytest.approx(120 + alone_s)
    with pytest.raises(CascadeError, match="warmup_s to at least 90"):
        scenario.replace(ramp_s=90)


def test_sessions_lost_in_the_opening_burst_are_pointed_out(sessions):
    """Of 64 long prompts at once, most wait over a minute. Their sessions would then have been idle enough."""
    scenario, _ = sessions(count=500, prompts=(60_000, *[100] * 9), think_ms=600_000, concurrency=64)
    scenario = scenario.replace(slo={"default": {"ttft_s": 20}})
    burst = answer(scenario, bin_attainment=0)
    assert "ramp_s" in burst["problem"]
    ramped = answer(scenario.replace(ramp_s=2000, warmup_s=2000), bin_attainment=0)
    assert ramped["capacity_concurrency"] > 4 * burst["capacity_concurrency"]


def test_the_load_of_sessions_without_start_times_is_in_requests_a_second(sessions):
    scenario, alone_s = sessions(count=300)
    plan = cascade.capacity(scenario, "fcfs", seeds=2)
    row = plan.table.row(0, named=True)
    assert 0.5 / alone_s < row["fair_capacity_load_min"] < row["fair_capacity_load_max"] < 1 / alone_s
    assert row["qps"] == pytest.approx(row["fair_capacity_load"], rel=0.02)
    assert "one request a second" in " ".join(repr(plan).split())


def test_sessions_that_all_start_before_one_ends_show_no_steady_load(sessions):
    scenario, alone_s = sessions(count=20, think_ms=60_000, starts_every_ms=1000)
    assert "run_s" in answer(scenario, "load")["problem"]
    steady = answer(scenario.replace(run_s=1200), "load")
    assert steady["problem"] is None
    assert 0.9 < 3 * steady["fair_capacity_load"] * alone_s < 1.03  # three turns a session, and a session a second


def test_the_fewest_instances_for_so_many_sessions(sessions):
    scenario, _ = sessions(count=200, concurrency=15)
    assert answer(scenario, "instances")["fewest_instances"] == 3  # two would queue seven or eight each


def test_the_command(sessions, tmp_path):
    sessions()[0].save(tmp_path / "scenario.yaml")
    command = ["capacity", str(tmp_path / "scenario.yaml"), "--policy", "fcfs", "--find", "concurrency", "--json"]
    assert json.loads(CliRunner().invoke(app, command).stdout)[0]["capacity_concurrency"] == 6
