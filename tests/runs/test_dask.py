"""Sweeps on a real scheduler and worker processes, none of which can see the user's files."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from distributed import Client
from polars.testing import assert_frame_equal

import cascade
from cascade import locations
from cascade.runs import jobs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("empty_cache")]


class Cluster(NamedTuple):
    client: Client
    add_worker: Callable[[], subprocess.Popen]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    contact = elsewhere / "scheduler.json"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", contact]
    environment = {**os.environ, "PYTHONPATH": str(locations.PACKAGE.parent)}  # so not the tests' own modules
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, *local]
            process = stack.enter_context(subprocess.Popen(command, cwd=elsewhere, env=environment))
            stack.callback(process.kill)
            return process

        add_worker = functools.partial(start, "worker", "--no-nanny", "--nthreads", "1")
        start("scheduler", "--port", "0")
        add_worker()
        client = stack.enter_context(Client(scheduler_file=str(contact), timeout=120, set_as_default=False))
        client.wait_for_workers(1, timeout=120)
        yield Cluster(client, add_worker)


@pytest.fixture
def own_files(tmp_path, table_trace, monkeypatch):
    """By relative paths, which mean nothing where the workers run."""
    monkeypatch.chdir(tmp_path)
    table_trace(*((index / 20, 500 + 997 * index % 9000, 1 + index % 300) for index in range(8000)))
    shutil.copy(locations.DATA / "hardware" / "gb200.json", "profile.json")
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps({**shape, "num_hidden_layers": 80, "vocab_size": 128256}))
    return cascade.Scenario(trace="trace.csv", hardware="profile.json", model="config.json", instances=3)


def assert_same_results(remote, local):
    assert remote["error"].to_list() == [None] * len(local)
    assert_frame_equal(remote.drop("engine_cpu_s"), local.drop("engine_cpu_s"), check_exact=True)


def test_results_equal_the_local_ones(cluster, own_files):
    sign = -1
    policy = cascade.get_policy("cascade").replace(
        order=lambda request, instance, state: (0, sign * request.input_tokens)
    )
    cascade.register_policy("longest", policy)
    sign = 1  # too late to count, here or there
    axes = {"trace": ["trace.csv", "reasoning", cascade.load_trace("trace.csv")], "policy": ["fcfs", "longest"]}
    remote = cascade.sweep(own_files, axes, scheduler=cluster.client.scheduler.address)
    assert_same_results(remote, cascade.sweep(own_files, axes, cache=False))
    assert_frame_equal(remote, cascade.sweep(own_files, axes))  # cached here, CPU times and all


def test_a_worker_killed_midway_loses_nothing(cluster, own_files, empty_cache):
    axes = {"load": [1 + step / 10 for step in range(20)], "policy": ["fcfs", "cascade"]}
    doomed = cluster.add_worker()
    cluster.client.wait_for_workers(2, timeout=120)
    with ThreadPoolExecutor(1) as background:
        sweeping = background.submit(cascade.sweep, own_files, axes, scheduler=cluster.client)
        while len(list(empty_cache.glob("*.run"))) < 4 and not sweeping.done():
            time.sleep(0.01)
        doomed.kill()
        assert len(list(empty_cache.glob("*.run"))) < 36, "the sweep was all but over"
        remote = sweeping.result(timeout=300)
    assert cluster.client.status == "running"
    assert_same_results(remote, cascade.sweep(own_files, axes, cache=False))


def test_failures_are_reported_run_by_run(cluster, own_files, monkeypatch):
    with pytest.warns(cascade.CascadeWarning, match="3 of 4 runs failed"):
        table = cascade.sweep(own_files, warmup_s=[0, 1e6], tensor_parallel=[4, 3], scheduler=cluster.client)
    assert table["error"][0] is None
    assert "do not divide" in table["error"][1]
    assert "Shorten the warm-up" in table["error"][2]

    monkeypatch.setattr(jobs, "code_version", lambda: "older")
    with pytest.warns(cascade.CascadeWarning, match="another version of Cascade"):
        cascade.sweep(own_files, load=[2], scheduler=cluster.client)


def test_an_address_where_nobody_answers(monkeypatch):
    monkeypatch.setattr(jobs, "_CONNECT_TIMEOUT_S", 0.5)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(cascade.CascadeError, match="No Dask scheduler answers"):
            cascade.sweep(cascade.Scenario(trace="reasoning"), scheduler=f"127.0.0.1:{ours.getsockname()[1]}")


@pytest.mark.filterwarnings("ignore:.*was measured up to")
def test_a_plan_on_the_cluster_is_the_local_one(cluster, empty_cache):
    held = {"hardware": "h200", "tensor_parallel": 2, "prefill_instances": 0, "dram_gb": 0, "policy": "fcfs"}
    slo = {"default": {"ttft_s": 2, "tpot_s": 0.04}}
    scenario = cascade.Scenario(trace="chatbot", duration_s=30, model="Qwen/Qwen3-32B", slo=slo, **held)
    remote = cascade.plan(scenario, scheduler=cluster.client)
    shutil.rmtree(empty_cache)
    assert remote.scenarios == cascade.plan(scenario).scenarios
