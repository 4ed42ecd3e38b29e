"""The commands that start a deployment. tests/live passes them to vLLM's and LMCache's own parsers."""

import json
import subprocess

import pytest
from deployments import DEPLOYMENTS, SLO, UNSAID

import cascade
from cascade.commands.writing import launch
from cascade.live.config import config_from, load_config


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_a_script_reads_back_as_the_same_scenario(name):
    scenario = DEPLOYMENTS[name]
    read = cascade.from_vllm(launch(scenario, SLO).script, **{name: getattr(scenario, name) for name in UNSAID})
    assert read == scenario


def test_a_command_alone_says_that_it_lacks_the_sizes_of_its_tiers():
    with pytest.warns(cascade.CascadeWarning, match="no DRAM or NVMe is simulated"):
        read = cascade.from_vllm(launch(DEPLOYMENTS["hook"], SLO).command)
    assert (read.policy, read.hardware, read.dram_gb) == ("cascade", "h200", 0)


def test_a_shell_gives_vllm_the_users_class_names_as_text():
    command = launch(DEPLOYMENTS["hook"], SLO).command
    words = subprocess.run(
        ["sh", "-c", f'vllm() {{ printf "%s\\n" "$@"; }}; {command}'], capture_output=True, text=True
    )
    words = words.stdout.splitlines()
    config = config_from(json.loads(words[words.index("--additional-config") + 1]))
    assert (list(config.slo), config.default_class, config.guardband) == (list(SLO), list(SLO)[1], 1.5)


@pytest.mark.parametrize(
    ("changes", "remark"),
    [
        ({"model": "llama3-70b"}, "is only a shape"),
        ({"weights": "int4"}, "cannot convert weights to int4"),
        ({"tensor_parallel": 16}, "spans nodes"),
    ],
)
def test_what_a_command_cannot_do_is_said(changes, remark):
    script = launch(DEPLOYMENTS["stock"].replace(**changes), SLO).script
    assert remark in script


@pytest.mark.parametrize("policy", ["fcfs", "cascade"])
def test_a_shadow_script_writes_a_config_that_only_watches_and_keeps_an_existing_one(tmp_path, policy):
    script = launch(DEPLOYMENTS["hook"].replace(policy=policy), SLO).shadow_script
    shell = ["sh", "-c", f'vllm() {{ printf "%s\\n" "$@"; }}; lmcache() {{ :; }}; {script}\nwait']
    words = subprocess.run(shell, capture_output=True, text=True, cwd=tmp_path).stdout.splitlines()
    assert json.loads(words[words.index("--additional-config") + 1]) == {"cascade": {"config": "cascade.yaml"}}
    config = load_config(tmp_path / "cascade.yaml")
    assert (config.mode, config.policy, list(config.slo)) == ("shadow", "cascade", list(SLO))
    assert ("may miss the targets" in script) == (policy == "cascade")
    (tmp_path / "cascade.yaml").write_text("mine")
    subprocess.run(shell, capture_output=True, cwd=tmp_path)
    assert (tmp_path / "cascade.yaml").read_text() == "mine"
