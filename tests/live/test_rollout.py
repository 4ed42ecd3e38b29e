"""From shadow mode to a canary to several servers behind the router, and what a dead server or LMCache then costs."""

import asyncio
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import psutil
import pytest
from cpu_worker import rig

import cascade
from cascade import live
from cascade.live.client import Metrics, random_tokens
from cascade.live.launching import HOST, free_port, running

ENGINE = rig.ENGINE.model_copy(update={"chunk_size": 512, "max_batch_size": 32, "hbm_kv_tokens": 8192})
SLO = {"default": {"ttft_s": 20}, "chat": {"ttft_s": 0.8}}
REQUESTS = 2000


def metrics_of(url):
    return Metrics.parse(rig.fetch(f"{url}/metrics"))


def configure(folder, **fields):
    return rig.write_config(
        folder, ENGINE, slo=SLO, request_log="requests.jsonl", decision_log=None, self_correct=True, **fields
    )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two servers in shadow mode, each with an LMCache of its own, and the router."""
    folders = [tmp_path_factory.mktemp(name) for name in ("canary", "control")]
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")

        def start(folder):
            lmcache = stack.enter_context(rig.lmcache_server(folder))
            flags = rig.serve_flags(**rig.engine_arguments(ENGINE))
            flags += ["--kv-transfer-config", json.dumps(lmcache.transfer_config())]
            server = live.serve(rig.MODEL, *flags, config=configure(folder, mode="shadow"), log=folder / "vllm.log")
            return stack.enter_context(server), lmcache

        with ThreadPoolExecutor() as threads:
            urls, lmcaches = zip(*threads.map(start, folders), strict=True)
        command = ["cascade", "live", "route", *urls, "--config", folders[0] / "cascade.yaml"]
        stack.enter_context(running([*command, "--port", port := free_port()], port, "/health", None, {}))
        yield f"http://{HOST}:{port}", urls, folders, lmcaches


def bursts(path):
    """Long prompts that can wait, and right behind them short ones that cannot."""
    lines = ["arrival_s,input_tokens,output_tokens,class"]
    for start_s in range(0, 16, 4):
        lines += [f"{start_s + 0.02 * at},1500,2,default" for at in range(3)]
        lines += [f"{start_s + 0.3 + 0.25 * at},40,2,chat" for at in range(13)]
    path.write_text("\n".join(lines))
    return path


@pytest.mark.filterwarnings("ignore:.*no TPOT target")
def test_the_report_of_a_shadow_log_foretells_what_switching_on_does(cluster, tmp_path):
    _, (url, _), (folder, _), _ = cluster
    slo = {name: {**targets, "tpot_s": 10} for name, targets in SLO.items()}
    scenario = cascade.Scenario(trace=bursts(tmp_path / "bursts.csv"), hardware=folder / "server.json", slo=slo)

    def replayed(count, policy):
        assert live.replay(url, scenario).summary["policy"] == policy
        assert rig.eventually(lambda: len(live.load_requests(folder / "requests.jsonl")) == count)
        command = ["live", "report", folder / "requests.jsonl", "--config", folder / "cascade.yaml", "--json"]
        printed = subprocess.run([sys.executable, "-m", "cascade", *command], capture_output=True, check=True).stdout
        return {(row["mode"], row["class"]): row for row in json.loads(printed)["rows"]}

    rows = replayed(64, "fcfs")
    shadow, long_prompts = rows["shadow", None], rows["shadow", "default"]
    assert shadow["measured_late_rate"] > 0.3
    assert shadow["stock_late_rate"] == pytest.approx(shadow["measured_late_rate"], abs=0.2)
    # A short prompt's ratio depends on which others happen to share its step.
    assert 0.5 < long_prompts["estimate_ratio_p50"] < 2
    trace = cascade.load_trace(folder / "requests.jsonl")
    assert (len(trace), trace.input_tokens.sum()) == (64, 12 * 1500 + 52 * 40)

    configure(folder, mode="on")
    assert rig.eventually(lambda: metrics_of(url).total("cascade:mode", mode="on"))
    on = replayed(128, "cascade")["on", None]
    assert on["measured_late_rate"] == pytest.approx(shadow["policy_late_rate"], abs=0.2)
    assert on["measured_late_rate"] < shadow["measured_late_rate"] / 2


def draw(chance, number, prefixes):
    """A request's path, body and headers, and when its client hangs up."""
    prompt = chance.choices(prefixes, [80, 5, 5, 5, 5])[0] + random_tokens(chance.choice([1, 8, 24]), 9, number)
    body = {"max_tokens": chance.randint(1, 6), "ignore_eos": True, "temperature": 0, "stream": chance.random() < 0.7}
    body |= chance.choices([{}, {"n": 2, "temperature": 1}, {"cache_salt": "a"}, {"max_tokens": -1}], [90, 4, 4, 2])[0]
    headers = chance.choice([{}, {"x-llm-d-slo-ttft-ms": "300"}, {"x-session-id": str(chance.randrange(50))}])
    hang_up_s = chance.choice([0.01, 0.05, 0.3]) if chance.random() < 0.1 else None
    if chance.random() < 0.1:
        return "/v1/chat/completions", {**body, "messages": [{"role": "user", "content": "Hi"}]}, headers, hang_up_s
    return "/v1/completions", {**body, "prompt": prompt, "return_token_ids": True}, headers, hang_up_s


async def outcome_of(session, url, path, body, headers, hang_up_s):
    text = b""
    try:
        async with asyncio.timeout(hang_up_s or 120), session.post(url + path, json=body, headers=headers) as reply:
            async for piece in reply.content.iter_any():
                text += piece
    except TimeoutError:
        return "hung up" if hang_up_s else "no answer"
    except aiohttp.ClientPayloadError:
        return "error event" if b'data: {"error"' in text else "cut off"
    if reply.status != 200:
        assert json.loads(text)["error"]["message"]
        return f"HTTP {reply.status}"
    messages = [json.loads(line.removeprefix(b"data: ")) for line in text.splitlines() if b"{" in line]
    if any("error" in message for message in messages):
        return "error event"
    if "prompt" in body and "n" not in body:
        tokens = [token for message in messages for choice in message["choices"] for token in choice["token_ids"]]
        assert tokens == rig.checksum_tokens(body["prompt"], body["max_tokens"])
    return "answered"


def kill_server(url):
    (server,) = (child for child in psutil.Process().children() if url.rpartition(":")[2] in child.cmdline())
    os.killpg(server.pid, signal.SIGKILL)


def test_every_client_gets_an_answer_or_an_error_although_a_server_and_an_lmcache_are_killed(cluster):
    router, urls, folders, lmcaches = cluster
    for folder in folders:
        configure(folder, mode="on", tier2_wait_s=10)
    assert rig.eventually(lambda: all(metrics_of(url).total("cascade:mode", mode="on") for url in urls))
    chance, prefixes = random.Random(0), [[], *(random_tokens(520, 8, number) for number in range(4))]
    requests = enumerate([draw(chance, number, prefixes) for number in range(REQUESTS)])
    # The server that survives loses its LMCache, and the LMCache that survives loses its server.
    events, outcomes = (
        {REQUESTS // 2: lambda: kill_server(urls[1]), REQUESTS * 3 // 4: lmcaches[0].process.kill},
        Counter(),
    )

    async def client(session):
        for number, request in requests:
            events.get(number, lambda: None)()
            outcome = await outcome_of(session, router, *request)
            outcomes[outcome] += 1

    async def crowd():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(client(session) for _ in range(24)))

    began_s = time.monotonic()
    asyncio.run(crowd())
    print(dict(outcomes), f"in {time.monotonic() - began_s:.0f} s")
    assert outcomes.total() == REQUESTS
    assert set(outcomes) <= {"answered", "hung up", "HTTP 400", "HTTP 503", "error event"}
    assert outcomes["answered"] > 0.85 * REQUESTS
    assert outcomes["error event"] <= 24

    def is_idle():
        busy = ("vllm:num_requests_running", "vllm:num_requests_waiting", "cascade:tier_requests")
        return not sum(map(metrics_of(urls[0]).total, busy)) + metrics_of(router).total("cascade:router_open_requests")

    assert rig.eventually(is_idle)
    assert rig.eventually(lambda: json.loads(rig.fetch(f"{urls[0]}/reset_prefix_cache", "POST"))["success"], 60)
    assert json.loads(rig.fetch(f"{router}/health")) == {urls[0]: "up", urls[1]: "down"}
    routed, served = metrics_of(router), metrics_of(urls[0])
    assert routed.total("cascade:router_requests_total", server=urls[1], outcome="answered") > 200
    assert routed.total("cascade:router_requests_total", outcome="retried") > 0
    assert (served.total("cascade:faults_total"), served.total("cascade:mode", mode="on")) == (0, 1)
