"""A replay's sessions, timeouts and retries, against a scripted server. A busy machine only makes things later."""

import asyncio
import contextlib
import json
import threading
from collections import Counter

import polars as pl
import pytest
from aiohttp import web
from made_traces import NAN, turns
from typer.testing import CliRunner

import cascade
from cascade import live
from cascade.backends import experiment
from cascade.cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore:The client fell behind", "ignore:.* requests failed")

# What the server does with a prompt is told by its length.
USUAL, SLOW, REFUSED, NEVER, THIRD_TIME, STALLS = range(100, 106)
SLO = {"default": {"ttft_s": 30, "tpot_s": 30}}


class ScriptedServer:
    def __init__(self):
        self.bodies, self.tries, self.hang_ups = [], Counter(), threading.Semaphore(0)

    async def models(self, request):
        return web.json_response({"data": [{"id": "scripted"}]})

    async def complete(self, request):
        self.bodies.append(body := await request.json())
        kind, prompt = len(body["prompt"]), tuple(body["prompt"])
        self.tries[prompt] += 1
        if kind == REFUSED:
            return web.json_response({"error": {"message": "too long"}}, status=400)
        await (response := web.StreamResponse()).prepare(request)
        try:
            if kind == NEVER or (kind == THIRD_TIME and self.tries[prompt] < 3):
                await asyncio.Future()
            for count in (1, body["max_tokens"]):
                message = {"choices": [{}], "usage": {"completion_tokens": count}}
                await response.write(f"data: {json.dumps(message)}\n\n".encode())
                await asyncio.sleep({SLOW: 0.3, STALLS: 1000}.get(kind, 0.01))
        except asyncio.CancelledError:
            self.hang_ups.release()
            raise
        await response.write(b"data: [DONE]\n\n")
        return response

    def replay(self, trace, **fields):
        return live.replay(self.url, cascade.Scenario(trace=trace, **{"arrivals": "sessions", "slo": SLO, **fields}))


@pytest.fixture
def server():
    scripted, site = ScriptedServer(), web.Application()
    site.add_routes([web.get("/v1/models", scripted.models), web.post("/v1/completions", scripted.complete)])
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        runner = web.AppRunner(site, handler_cancellation=True)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
        scripted.url = f"127.0.0.1:{runner.addresses[0][1]}"
        (thread := threading.Thread(target=loop.run_forever)).start()
        yield scripted
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())


def test_a_turn_waits_for_its_slowest_subagent_and_thinks_for_at_most_max_gap_s(server):
    facts = {"waits": [(0, 1), (0, 2), (1, 3), (2, 3)], "think_s": [NAN, 0.05, 0, 9000], "agent": [0, 1, 2, 0]}
    trace = turns([0, 1, 2, 3], inputs=[USUAL, USUAL, SLOW, USUAL], extra=[[1.5, NAN, 0, 0]] * 4, **facts)
    result = server.replay(trace, max_gap_s=0.2)
    sent_s, ended_s = result.requests.sort("turn").select("arrival_s", "end_s")
    assert sent_s[1] >= ended_s[0] + 0.05
    assert sent_s[3] >= ended_s[2] + 0.2 >= ended_s[0] + 0.4
    assert (result.summary["sessions"], result.summary["session_violation_rate"]) == (1, 0)
    labels = [server.bodies[-1]["vllm_xargs"][f"cascade_{name}"] for name in ("session", "turn", "extra")]
    assert labels == [0, 3, [1.5, "nan", 0, 0]]

    simulated = cascade.simulate(result.scenario)
    assert result.summary.keys() == simulated.summary.keys()
    assert simulated.requests.schema.items() <= result.requests.schema.items()


def test_a_client_holds_its_session_while_it_thinks(server):
    result = server.replay(turns([0, 0, 1, 1], [0, 1, 0, 1], think_s=[NAN, NAN, 0.1, 0.1]), concurrency=1)
    assert result.requests.select("session", "turn").rows() == [(0, 0), (0, 1), (1, 0), (1, 1)]


@pytest.mark.parametrize("kind", [REFUSED, NEVER])
def test_a_lost_turn_ends_its_session_and_nobody_waits_for_the_rest(server, kind):
    trace = turns([0, 0, 1, 2], [0, 1, 0, 0], [kind, USUAL, USUAL, USUAL], think_s=[NAN, NAN, 3000, 3000])
    result = server.replay(trace, concurrency=1, timeout_s=1, slo={"default": {"ttft_s": 0.9, "tpot_s": 30}})
    requests = result.requests
    assert requests["trace_row"].to_list() == [0, 1, 2, 3]
    assert requests.filter("lost")["cause"].to_list() == ["rejected" if kind == REFUSED else "timeout", *["unsent"] * 2]
    assert requests["arrival_s"][1] >= 0.9
    assert requests["arrival_s"][3] == pytest.approx(requests["end_s"][0] + 6000)
    assert (len(server.bodies), result.summary["lost_rate"], result.summary["completed"]) == (2, 0.75, 1)


def test_a_turn_that_is_thinking_is_not_sent_once_a_subagent_is_lost(server):
    trace = turns([0, 1, 2], inputs=[USUAL, USUAL, REFUSED], waits=[(0, 1), (0, 2)], think_s=[NAN, 5000, 0.05])
    requests = server.replay(trace).requests
    assert requests["cause"].to_list() == [None, "rejected", "unsent"]
    assert requests["error"].to_list() == [None, "HTTP 400: too long", None]


def test_a_client_that_gives_up_hangs_up_and_backs_off(server):
    trace = turns([0, 0, 0], [0, 1, 2], [NEVER, THIRD_TIME, SLOW])
    result = server.replay(trace, arrivals="open", timeout_s=0.5, retries=2)
    never, third_time, _ = result.requests.to_dicts()
    assert (never["cause"], never["retries"], never["ttft_s"], never["lost"]) == ("timeout", 2, None, True)
    assert (third_time["cause"], third_time["retries"], third_time["lost"]) == (None, 2, False)
    assert third_time["ttft_s"] >= 2 * 0.5 + 0.5 + 1
    assert (result.summary["timed_out"], result.summary["completed"]) == (1, 2)
    assert all(server.hang_ups.acquire(timeout=10) for _ in range(3 + 2))


@pytest.mark.parametrize("pace", [{"concurrency": 2}, {"load": 1}])
def test_with_run_s_sessions_are_drawn_again_with_fresh_prompts(server, monkeypatch, pace):
    if "concurrency" in pace:
        monkeypatch.setattr(experiment, "copies_to_last", lambda *arguments: 1)
    result = server.replay(turns([0, 0.1, 1, 1], [0, 1, 0, 1], think_s=[NAN, NAN, 0.02, 0.02]), run_s=1.05, **pace)
    requests, summary = result.requests, result.summary
    assert summary["sessions"] == 11 if "load" in pace else summary["sessions"] > 2
    assert len(server.tries) == len(server.bodies) >= len(requests) == summary["completed"]
    assert requests["arrival_s"].max() <= summary["window_s"] == 1.05


def test_a_client_whose_next_turn_is_due_after_run_s_stops(server):
    result = server.replay(turns([0, 1], think_s=[NAN, 5000]), concurrency=1, run_s=3000)
    assert (len(result.requests), len(server.bodies), result.summary["lost_rate"]) == (1, 1, 0)


def test_silence_fails_a_request_at_any_stage_and_is_not_retried(server):
    scenario = cascade.Scenario(trace=turns([0, 0], [0, 1], [NEVER, STALLS]), slo=SLO, timeout_s=900, retries=3)
    requests = live.replay(server.url, scenario, timeout_s=0.5).requests
    assert requests.select("cause", "error", "retries", "lost").rows() == [("failed", "no answer in time", 0, True)] * 2


def test_the_commands_timeout_is_the_scenarios_and_bounds_silence_too(server, table_trace, tmp_path):
    flags = ["--trace", table_trace((0, NEVER, 2), (0, STALLS, 2)), "--slo", "30,30", "--out", tmp_path / "out"]
    finished = CliRunner().invoke(app, ["live", "replay", server.url, "--timeout-s", "1", *map(str, flags)])
    assert finished.exit_code == 0, finished.output
    requests = cascade.Result.load(tmp_path / "out").requests
    assert requests.select("cause", pl.col("error").is_null()).rows() == [("timeout", True), ("failed", False)]
