import itertools
import json

import numpy as np
import polars as pl
import pytest

import cascade
from cascade import catalog, locations
from cascade.profiles.deployment import deploy, load_profile
from cascade.profiles.hardware import to_json
from cascade.profiles.importers import aiconfigurator
from cascade.profiles.overheads import SEQUENCE_OVERHEAD_S


def deployed(**fields):
    return deploy(cascade.Scenario(**fields))


@pytest.mark.slow
@pytest.mark.usefixtures("aisimulate")
@pytest.mark.parametrize("name", catalog.hardware_names())
def test_a_shipped_profile_is_what_the_importer_makes(name):
    shipped = (locations.DATA / "hardware" / f"{name}.json").read_text()
    assert to_json(aiconfigurator.import_system(name)).splitlines() == shipped.splitlines()


def test_decode_attention_follows_the_rows_that_were_measured():
    package = aiconfigurator.importlib.metadata.distribution("aiconfigurator-core")
    table = "aiconfigurator_core/systems/data/gb200/attention/vllm/0.24.0/generation_attention_perf.parquet"
    shape = {"num_heads": 16, "num_key_value_heads": 2, "head_dim": 128, "kv_cache_dtype": "fp8", "window_size": 0}
    rows = pl.read_parquet(package.locate_file(table)).filter(
        pl.col("batch_size") <= 128, pl.col("step") > 500, **shape
    )
    terms = deployed(model="llama3-70b").step_times.plus_per_sequence(-SEQUENCE_OVERHEAD_S).decode_only
    ours_s = terms.base_s + rows["batch_size"] * (terms.decode_sequence_s + rows["step"] * terms.decode_context_s)
    errors = (ours_s / (80 * rows["latency"] / 1000) - 1).abs()
    assert errors.median() < 0.1
    assert errors.max() < 0.4  # the measured curve has steps that a line cannot follow


def test_every_shipped_pairing_runs_or_says_that_it_does_not_fit():
    refused = set()
    for hardware, model, gpus in itertools.product(
        ("gb200", "b200", "h200", "h100"), catalog.model_names(), (1, 2, 4, 8)
    ):
        try:
            times = deployed(hardware=hardware, model=model, tensor_parallel=gpus).step_times.by_tokens_s
        except cascade.CascadeError as error:
            refused.add((hardware, model, gpus, "does not fit" in str(error)))
        else:
            assert times[1] > 0.0005
            assert (np.diff(times) >= 0).all()
    too_small = {"gb200": [1], "b200": [1], "h200": [1, 2], "h100": [1, 2, 4]}
    expected = {(gpu, "llama3-405b", gpus, True) for gpu, widths in too_small.items() for gpus in widths}
    assert refused == expected | {("h100", model, 1, True) for model in ("qwen2.5-72b", "qwen2.5-72b-mha")}


@pytest.mark.parametrize(
    ("fields", "kv_bytes"),
    [
        ({"model": "llama3-70b"}, 2 * 80 * 8 * 128),
        ({"model": "llama3-405b", "kv_dtype": "bf16"}, 2 * 126 * 8 * 128 * 2),
        ({"model": "qwen2.5-72b-mha"}, 2 * 80 * 64 * 128),
    ],
)
def test_kv_bytes(fields, kv_bytes):
    assert deployed(**fields).kv_bytes_per_token == kv_bytes


def test_nodes_and_provenance():
    assert [deployed(tensor_parallel=gpus).instances_per_node for gpus in (1, 4, 8)] == [4, 1, 1]
    assert deployed(tensor_parallel=8).dram_blocks == 2 * 864 * 10**9 // 1_310_720 // 16
    assert [deployed(hardware=name).weights for name in ("gb200", "h100")] == ["nvfp4", "fp8"]
    assert "all_reduce" in deployed(tensor_parallel=8).assumed
    assert {"all_reduce", "nvme_gb_per_s"} & set(deployed().assumed) == {"nvme_gb_per_s"}
    assert "nvme_gb_per_s" not in deployed(nvme_gb_per_s=3).assumed


def test_a_small_model_off_the_measured_grid(config):
    path = config({"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "vocab_size": 50257})
    small, large = (deployed(model=model, tensor_parallel=1).step_times for model in (path, "llama3.1-8b"))
    assert 0 < small.by_tokens_s[512] < large.by_tokens_s[512] / 4


def test_kv_heads_are_copied_when_there_are_more_gpus(config):
    assert deployed(model=config(num_key_value_heads=2), tensor_parallel=8).kv_bytes_per_token == 2 * 32 * 8 * 128


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hardware": "h100", "weights": "nvfp4"}, "h100 has no nvfp4 kernels. Set weights to fp8 or bf16"),
        ({"hardware": "h100", "model": "llama3-405b", "hbm_kv_tokens": 999}, "does not fit.*tensor_parallel to 8"),
        ({"tensor_parallel": 3}, "do not divide among 3 GPUs. Set tensor_parallel to 1, 2, 4 or 8"),
        ({"tensor_parallel": 16}, "no all-reduce times for 16"),
        ({"hardware": "nowhere/gpu.json"}, "Cannot read nowhere/gpu.json"),
    ],
)
def test_a_deployment_that_cannot_run_is_refused(fields, message):
    with pytest.raises(cascade.CascadeError, match=message):
        deployed(**fields)


def test_a_profile_loads_from_a_path_and_damage_is_named(tmp_path):
    path, content = tmp_path / "mine.json", load_profile("h100").model_dump(mode="json")
    content["figures"]["dram_gb"]["value"] = 0
    path.write_text(json.dumps(content))
    assert deployed(hardware=path).dram_blocks == 0
    content["gemm"]["latency_us"]["fp8"].pop()
    path.write_text(json.dumps(content))
    with pytest.raises(cascade.CascadeError, match=r"mine\.json is not a hardware profile: gemm\.latency_us\.fp8"):
        deployed(hardware=path)
