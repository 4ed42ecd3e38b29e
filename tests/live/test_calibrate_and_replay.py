"""`cascade live`, and the notebook, against a running server."""

import json
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import nbformat
import papermill
import polars as pl
import pytest
from cpu_worker import rig
from cpu_worker.models import STEP_S, TOKEN_S

import cascade
from cascade import CascadeError, CascadeWarning, live
from cascade.live import traffic
from cascade.live.client import Metrics

SLO = {"default": {"ttft_s": 30, "tpot_s": 1}}


@pytest.fixture(scope="module")
def scenario(folder, url):
    """Two conversations that push each other out of HBM, and a prompt that is too long."""
    turns = [(0, 2560, 1), (2, 3072, 2), (4.5, 2560 + 100, 1), (5.5, 5120, 3)]
    rows = (
        {
            "timestamp": 1000 * at_s,
            "input_length": tokens,
            "output_length": 5,
            "hash_ids": [100 * conversation + block for block in range(-(-tokens // 512))],
        }
        for at_s, tokens, conversation in turns
    )
    (folder / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return cascade.Scenario(trace=folder / "trace.jsonl", hardware=folder / "server.json", slo=SLO)


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "cascade", *map(str, arguments)], capture_output=True, text=True, check=False
    )


def test_calibration_finds_the_workers_own_step_times(url, lmcache, scenario, tmp_path):
    out = tmp_path / "measured.json"
    finished = command("live", "calibrate", url, "--out", out, "--lmcache-url", lmcache.url, "--longest-probe-s", 0.5)
    assert finished.returncode == 0, finished.stderr
    assert "From disk:" in finished.stdout
    profile = json.loads(out.read_text())
    assert profile["engine"] == dict(rig.ENGINE)
    assert profile["tiers"]["kv_bytes_per_token"] == rig.KV_BYTES_PER_TOKEN
    # The worker sleeps at least so long. Whatever else runs here adds to that, so only this side is checked.
    assert {"prefill", "decode"} <= {probe["kind"] for probe in profile["probes"]}
    for probe in profile["probes"]:
        tokens = probe["tokens"] if probe["kind"] == "prefill" else probe["sequences"]
        assert probe["measured_s"] > 0.8 * (STEP_S + TOKEN_S * tokens)
    assert cascade.simulate(scenario.replace(hardware=out)).requests["dram_tokens"][2] > 0


@pytest.mark.any_vllm
@pytest.mark.usefixtures("forked_engine")
def test_calibration_measures_one_engine_of_a_data_parallel_hybrid_server_that_drafts(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # or else each engine wants a NUMA node
    drafts = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3})
    flags = rig.serve_flags(max_model_len=1024, data_parallel_size=2, speculative_config=drafts)
    with live.serve(rig.MODEL, *flags, '--additional-config={"layers": "window"}', log=tmp_path / "log") as address:
        with pytest.warns(CascadeWarning) as warned:
            profile = live.calibrate(address, longest_probe_s=0.2)
        metrics = Metrics.parse(rig.fetch(f"{address}/metrics"))
    assert ["2 data-parallel" in str(warned[0].message), "drafts" in str(warned[1].message)] == [True, True]
    assert metrics.total("vllm:request_success_total", engine="1") == 0
    (logged,) = set(re.findall(r"KV cache size: ([\d,]+) tokens", (tmp_path / "log").read_text()))
    assert profile.engine.hbm_kv_tokens == int(logged.replace(",", "")) < rig.ENGINE.hbm_kv_tokens
    assert min(probe.measured_s for probe in profile.probes) > 0.8 * STEP_S


def test_calibration_turns_down_a_setting_that_the_server_contradicts(url):
    with pytest.raises(CascadeError, match="chunk_size is 256 on this server, not 512"):
        live.calibrate(url, chunk_size=512)


@pytest.mark.filterwarnings("ignore:.*longer than max_model_len")
def test_a_replay_reuses_what_the_simulator_says_it_will(url, scenario, folder, tmp_path):
    scenario.save(tmp_path / "scenario.yaml")
    log = folder / "decisions.jsonl"
    finished = command(
        "live", "replay", url, tmp_path / "scenario.yaml", "--json", "--out", tmp_path / "out", "--decision-log", log
    )
    assert finished.returncode == 0, finished.stderr
    assert "1 of 4 requests failed, and count as violations. The first: HTTP 400" in finished.stderr
    measured, simulated = cascade.Result.load(tmp_path / "out"), cascade.simulate(scenario)
    assert json.loads(finished.stdout) == [measured.summary]
    assert measured.summary["policy"] == "cascade"
    for result in (measured, simulated):
        reused = result.requests.select(pl.sum_horizontal("hbm_tokens", "dram_tokens")).to_series()
        assert reused.to_list() == [0, 0, 2560, 0]
        assert result.requests["cause"].to_list() == [None, None, None, "rejected"]
        assert result.requests["generated_tokens"].to_list() == [5, 5, 5, 0]
    served = measured.requests.head(3)
    assert served["cached_tokens"].to_list() == [0, 0, 2560]
    assert served["dram_tokens"][2] > 0
    assert served.select(pl.min_horizontal("queue_s", "restore_s", "prefill_s").min()).item() >= 0


def test_a_client_that_falls_behind_says_so(url, table_trace, monkeypatch):
    prompt_of = traffic.prompt_of
    monkeypatch.setattr(traffic, "prompt_of", lambda *arguments: time.sleep(0.2) or prompt_of(*arguments))
    burst = cascade.Scenario(trace=table_trace(*[(0, 10, 1)] * 8), slo={"default": {"ttft_s": 5}})
    with pytest.warns(CascadeWarning, match="The client fell behind"):
        live.replay(url, burst)


def test_targets_that_the_server_overrules_are_reported(url, table_trace):
    with pytest.warns(CascadeWarning, match="overruled the TTFT targets of 1 requests"):
        live.replay(url, cascade.Scenario(trace=table_trace((0, 10, 1)), slo={"default": {"ttft_s": 5000}}))


def test_closed_loop_clients_wait_for_their_answers(url, table_trace):
    requests = live.replay(url, cascade.Scenario(trace=table_trace(*[(0, 50, 5)] * 4), concurrency=1, slo=SLO)).requests
    assert (requests["arrival_s"][1:] >= requests["end_s"][:-1]).all()


@pytest.mark.filterwarnings("ignore:The client fell behind")
def test_the_turns_of_a_session_wait_for_their_replies_and_find_their_context_cached(url, saved, folder):
    rows = [
        {"chat_id": turn, "parent_chat_id": turn - 1, "timestamp": turn * 9000, "output_length": 5}
        | {"input_length": 512 * (turn + 1), "hash_ids": list(range(32 * (turn + 1)))}
        for turn in range(3)
    ]
    fields = {"arrivals": "sessions", "max_gap_s": 0.3, "hardware": folder / "server.json", "slo": SLO}
    scenario = cascade.Scenario(trace=saved(rows), **fields)
    for result in (live.replay(url, scenario, decision_log=folder / "decisions.jsonl"), cascade.simulate(scenario)):
        requests = result.requests
        assert requests.select("session", "turn", "hbm_tokens").rows() == [(0, 0, 0), (0, 1, 512), (0, 2, 1024)]
        assert (requests["arrival_s"][1:] - requests["end_s"][:-1] > 0.299).all()
        assert (result.summary["sessions"], result.summary["session_violation_rate"]) == (1, 0)


@pytest.mark.filterwarnings("ignore:The client fell behind")
def test_a_client_that_gives_up_makes_vllm_abort_and_nothing_leaks(url, lmcache, folder, table_trace):
    """The worker sleeps for two seconds over each prompt, so that no try can make it, however quick the machine."""
    log, trace = folder / "decisions.jsonl", table_trace(*[(0, 4000, 5)] * 4)
    assert 4000 * TOKEN_S >= 2
    began_s = time.time()
    result = live.replay(url, cascade.Scenario(trace=trace, slo=SLO, timeout_s=0.6, retries=1), decision_log=log)
    assert result.requests.select("cause", "retries", "lost").rows() == [("timeout", 1, True)] * 4

    def all_were_aborted():
        events = live.load_decisions(log).filter(pl.col("time_s") > began_s).group_by("request_id").agg("event")
        return len(events) and all(each[-1] == "abort" and "first_token" not in each for each in events["event"])

    assert rig.eventually(all_were_aborted)
    assert "admit" in live.load_decisions(log).filter(pl.col("time_s") > began_s)["event"]
    # vLLM refuses this while any block is held.
    assert rig.eventually(lambda: json.loads(rig.fetch(f"{url}/reset_prefix_cache", "POST"))["success"])
    assert lmcache.lasting_leftovers() == {}


@pytest.mark.usefixtures("forked_engine")
def test_a_server_that_stops_in_mid_replay_still_gives_a_result(tmp_path, table_trace):
    """This server has the hook, with no connector."""
    scenario = cascade.Scenario(trace=table_trace((0, 10, 1), (1, 10, 4000), (12, 10, 1)), slo=SLO)
    results = []
    with pytest.warns(CascadeWarning, match="2 of 3 requests failed"):  # noqa: PT031
        with live.serve(rig.MODEL, *rig.serve_flags(), config=rig.write_config(tmp_path, policy="edf")) as url:
            client = threading.Thread(target=lambda: results.append(live.replay(url, scenario)))
            client.start()
            assert rig.eventually(
                lambda: 'cascade:first_tokens_total{class="default",engine="0"} 2.0' in rig.fetch(f"{url}/metrics")
            )
        client.join()
    assert results[0].requests["cause"].to_list() == [None, "failed", "failed"]
    assert results[0].summary["policy"] == "edf"


@pytest.mark.usefixtures("forked_engine")
def test_the_notebook(tmp_path):
    source = Path(__file__).parents[2] / "notebooks/live_vllm.ipynb"
    parameters = {"flags": rig.serve_flags(), "duration_s": 2, "longest_probe_s": 0.3}
    (tmp_path / "live_vllm").mkdir()
    (tmp_path / "live_vllm/decisions.jsonl").write_text("left by an earlier run, and not to be read again\n")
    papermill.execute_notebook(source, tmp_path / "out.ipynb", parameters, cwd=tmp_path, progress_bar=False)
    outputs = [output for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells for output in cell.get("outputs", [])]
    assert sum(any(kind.startswith("image/") for kind in output.get("data", {})) for output in outputs) == 2
    assert cascade.Comparison.load(tmp_path / "live_vllm/measured")["cascade"].summary["completed"] > 50
