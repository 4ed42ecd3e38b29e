import gc
import importlib.metadata
import json
import os

import psutil
import pytest
import torch
from cpu_worker import rig

from cascade.live import serve
from cascade.live.launching import PRIVATE
from cascade.live.seams import TESTED

os.environ.update(PRIVATE, OMP_NUM_THREADS="1")
torch.set_num_threads(1)  # it was imported before that, and its threads spin when a core is busy

MOST_BYTES = 3e9
HAS_LMCACHE = importlib.metadata.version("vllm") == TESTED["vllm"][0]
collect_ignore = [] if HAS_LMCACHE else ["test_startup.py"]  # it imports LMCache's connector


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "lmcache_to_kill" in item.fixturenames)


@pytest.fixture(autouse=True)
def _free_old_engines():
    """Engines start and stop here without collecting garbage, so the dead ones would pile up."""
    if psutil.Process().memory_info().rss > MOST_BYTES:
        gc.collect()


class Clock:
    now_s = 0.0

    def time(self):
        return self.now_s

    monotonic = time


@pytest.fixture
def clock(monkeypatch):
    """The hook's time, which stands still until a test moves it."""
    monkeypatch.setattr("cascade.live.hook.driver.time", fixed := Clock())
    return fixed


@pytest.fixture
def start(tmp_path, clock):
    """Starts engine cores with the hook, for a test that steps them by hand."""
    from cpu_worker.in_process import Core  # after the environment is set

    cores = []

    def start(engine=rig.ENGINE, flags=None, **fields):
        cores.append(Core(rig.write_config(tmp_path, engine, **fields), engine, async_scheduling=False, **flags or {}))
        return cores[-1]

    yield start
    for core in cores:
        core.__exit__()


@pytest.fixture
def forked_engine(monkeypatch):
    """`vllm serve` starts in half the time if its engine need not import everything again."""
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hooked")


@pytest.fixture(scope="session")
def lmcache(folder):
    with rig.lmcache_server(folder) as server:
        yield server


@pytest.fixture
def lmcache_to_kill(lmcache):
    """The test that asks for this runs last."""
    return lmcache


@pytest.fixture(scope="session")
def url(folder, request):
    """vLLM with the hook, and with the connector if LMCache runs on this version."""
    flags = [*rig.serve_flags(), "--async-scheduling"]
    if HAS_LMCACHE:
        flags += ["--kv-transfer-config", json.dumps(request.getfixturevalue("lmcache").transfer_config())]
    with serve(
        rig.MODEL, *flags, config=rig.write_config(folder, class_by=rig.CLASS_BY), log=folder / "vllm.log"
    ) as address:
        yield address
