import pickle

import pydantic
import pytest

import cascade
from cascade import Scenario
from cascade.backends.experiment import Targets, prepare


def test_it_round_trips_through_yaml_and_pickle(tmp_path):
    scenario = Scenario(trace=tmp_path / "é: #1.csv", qps=3, dram_gb=0, slo={"no": {"ttft_s": 2}}, router="round-robin")
    scenario.save(tmp_path / "s.yaml")
    assert Scenario.load_file(tmp_path / "s.yaml") == scenario == pickle.loads(pickle.dumps(scenario))
    assert hash(Scenario.from_yaml(scenario.to_yaml())) == hash(scenario)


def test_a_loaded_trace_is_stored_as_what_loads_it_again():
    restored = Scenario.from_yaml(Scenario(trace=cascade.load_trace("reasoning", seed=5)).to_yaml())
    assert (restored.trace, restored.seed) == ("reasoning", 5)


def test_it_is_frozen_and_replace_validates():
    scenario = Scenario(load=2)
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        scenario.load = 3
    assert scenario.replace(qps=5) == Scenario(qps=5)
    with pytest.raises(cascade.CascadeError, match="instances"):
        scenario.replace(instances=0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"instance": 3}, "Unknown field 'instance'. Did you mean 'instances'"),
        ({"policy": "cascde"}, "Did you mean 'cascade'"),
        ({"model": "llama3.1-7b"}, "Did you mean 'llama3.1-8b'"),
        ({"hardware": "H100"}, "Did you mean 'h100'"),
        ({"trace": "mixd"}, "Did you mean 'mixed'"),
        ({"router": "zzz"}, "Choose from: prefix-aware, round-robin, least-loaded"),
        ({"slo": {"default": {"ttft": 1}}}, "Did you mean 'ttft_s'"),
        ({"slo": {"default": {"ttft_s": -1}}}, "slo.default.ttft_s: should be greater than 0, not -1"),
        ({"load": 1, "qps": 2}, "at most one of load, qps and concurrency"),
        ({"load": float("nan")}, "load: should be a finite number"),
        ({"instances": 2.5}, "instances: should be a valid integer"),
        ({"instances": True}, "instances: should be a number"),
        ({"guardband": 0.5}, "guardband: should be greater than or equal to 1"),
        ({"tier2_share": 2}, "tier2_share"),
        ({"nvme_gb_per_s": 0}, "nvme_gb_per_s"),
        ({"chunk_size": 64}, "must be at least max_batch_size"),
        ({"hbm_kv_tokens": 3}, "at least one block"),
        ({"trace": 7}, "trace: should be a name or a path"),
    ],
)
def test_a_bad_value_is_named(fields, message):
    with pytest.raises(cascade.CascadeError, match=message):
        Scenario(**fields)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format_version: 2", "Upgrade"),
        ("- a list", "mapping"),
        ("load: [", "Not valid YAML"),
        ("trace: !!python/object/apply:os.getcwd []", "Not valid YAML"),
    ],
)
def test_a_bad_file_is_named(text, message):
    with pytest.raises(cascade.CascadeError, match=message):
        Scenario.from_yaml(text)


class TestTargets:
    def test_table_iii_for_the_papers_models_and_classes(self):
        assert prepare(Scenario(trace="uniform", model="llama3-405b")).targets["coder"] == Targets(14.5, 0.2)

    def test_a_class_overrides_the_default_which_overrides_the_table(self):
        slo = {"default": {"ttft_s": 9}, "coder": {"ttft_s": 1, "tpot_s": 0.3}}
        targets = prepare(Scenario(trace="uniform", slo=slo)).targets
        assert (targets["coder"], targets["chatbot"]) == (Targets(1, 0.3), Targets(9, 0.05))

    def test_derived_ones_hold_whatever_the_load_and_duration(self):
        base = Scenario(trace="uniform", model="qwen3-32b")
        assert prepare(base).targets == prepare(base.replace(load=3, duration_s=60, instances=2)).targets

    def test_a_class_that_the_trace_lacks_is_a_mistake(self):
        with pytest.raises(cascade.CascadeError, match="Did you mean 'chatbot'"):
            prepare(Scenario(trace="uniform", slo={"chat": {"ttft_s": 1}}))
