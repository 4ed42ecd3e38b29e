import pickle
import shutil
from pathlib import Path

import pydantic
import pytest

import cascade
from cascade import Scenario
from cascade.backends.experiment import Targets, prepare

SERVER, LAYERS = (Path(__file__).parent / "formats/v1" / name for name in ("server.json", "layers.json"))
SLO = {"ttft_s": 1, "tpot_s": 1}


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
        ({"router": "zzz"}, "Choose from: load-aware, prefix-aware, round-robin, least-loaded"),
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
        ("profile_defaults: 3", "profile_defaults must be a mapping"),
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


class TestDefaultsFromAProfile:
    """The server's profile brings one instance of one GPU and its engine's sizes. The other brings its model."""

    def test_new_hardware_drops_them_and_keeps_what_the_user_set(self):
        scenario = Scenario(hardware=SERVER, max_batch_size=32, load=2)  # the batch size is the profile's own, too
        assert (scenario.instances, scenario.chunk_size, scenario.max_model_len) == (1, 128, 8192)
        assert scenario.replace(hardware="h100") == Scenario(hardware="h100", max_batch_size=32, load=2)

    def test_each_profile_in_a_chain_brings_only_its_own(self):
        on_layers = Scenario(hardware=SERVER).replace(instances=3).replace(qps=1).replace(hardware=LAYERS)
        assert (on_layers.model, on_layers.weights, on_layers.chunk_size) == ("llama3.1-8b", "bf16", 512)
        assert on_layers.replace(hardware=SERVER) == Scenario(hardware=SERVER, instances=3, qps=1)
        assert on_layers.replace(hardware="gb200") == Scenario(instances=3, qps=1)

    def test_other_changes_keep_them_even_without_the_file(self, tmp_path):
        scenario = Scenario(hardware=shutil.copy(SERVER, tmp_path))
        Path(scenario.hardware).unlink()
        assert scenario.replace(load=2).chunk_size == 128
        assert scenario.replace(load=2).replace(hardware="h100").chunk_size == 512

    def test_they_stay_the_profiles_through_pickle_yaml_and_a_saved_result(self, tmp_path, table_trace):
        chosen = {"trace": table_trace((0, 9, 2)), "instances": 1}
        scenario = Scenario(hardware=SERVER, **chosen)
        cascade.simulate(scenario).save(tmp_path)
        for restored in (
            pickle.loads(pickle.dumps(scenario)),
            Scenario.load_file(tmp_path / "scenario.yaml"),
            cascade.Result.load(tmp_path).scenario,
        ):
            assert (restored, hash(restored)) == (scenario, hash(scenario))
            assert restored.replace(hardware="h100") == Scenario(hardware="h100", **chosen)

    def test_a_value_edited_in_a_saved_file_is_the_users(self):
        edited = Scenario(hardware=SERVER).to_yaml().replace("\nchunk_size: 128", "\nchunk_size: 256")
        assert Scenario.from_yaml(edited).replace(hardware="h100") == Scenario(hardware="h100", chunk_size=256)

    def test_a_sweep_over_hardware_matches_separate_runs(self, table_trace):
        chosen = {"trace": table_trace((0, 900, 2), (0, 900, 2)), "model": "llama3.1-8b", "slo": {"default": SLO}}
        swept = cascade.sweep(Scenario(hardware=SERVER, **chosen), hardware=["h100"], cache=False)
        alone = cascade.simulate(Scenario(hardware="h100", **chosen))
        assert swept["ttft_p99_s"].to_list() == [alone.summary["ttft_p99_s"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("instances: 2\nload: 1\ninstances: 3", "'instances' is given twice, in lines 1 and 3"),
        ("slo: {default: {ttft_s: 1, 'ttft_s': 2}}", "'ttft_s' is given twice"),
        ("duration_s: 1:30", "duration_s: should be a valid number"),
        ("duration_s: 1:30.5", "duration_s: should be a valid number"),
        ("self: 1", "Unknown field 'self'"),
        ("policy: fcfs\npolicies: [edf]", "policy or policies, not both"),
        ("policies: edf", "must be a list"),
    ],
)
def test_yaml_that_could_be_misread_is_refused(text, message):
    with pytest.raises(cascade.CascadeError, match=message):
        cascade.Scenario.from_yaml(text)


def test_a_leading_zero_is_not_octal_and_a_merged_key_may_be_overridden():
    text = "instances: 010\nslo: {a: &usual {ttft_s: 1, tpot_s: 0.5}, b: {<<: *usual, ttft_s: 2}}"
    scenario = cascade.Scenario.from_yaml(text)
    assert (scenario.instances, scenario.slo["b"].ttft_s, scenario.slo["b"].tpot_s) == (10, 2, 0.5)
