"""Models' shapes, from what ships, from a config.json, and from the Hub."""

import json
import os

import pytest
from command import run

import cascade
from cascade import catalog
from cascade.models.shape import DenseShape, Heads, Precisions
from cascade.models.sources import load_model

BLOCKS_OF_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("model", "billions", "active", "kv_bytes", "state_bytes"),
    [
        ("llama3.1-8b", 8.03, 8.03, 131_072, 0),
        ("llama3-405b", 405.85, 405.85, 516_096, 0),
        ("mistralai/Mixtral-8x7B-v0.1", 46.70, 12.88, 131_072, 0),
        ("deepseek-ai/DeepSeek-R1", 671.03, 37.55, 61 * 576 * 2, 0),
        ("deepseek-ai/DeepSeek-V3.2", 671.88, 38.40, 61 * (576 * 2 + 132), 0),
        ("moonshotai/Kimi-K2-Instruct", 1026.41, 32.86, 70_272, 0),
        ("Qwen/Qwen3-235B-A22B", 235.09, 22.19, 192_512, 0),
        ("openai/gpt-oss-120b", 116.79, 5.71, 36_864, 18 * 128 * 2048),
        ("Qwen/Qwen3.5-397B-A17B", 396.35, 17.35, 30_720, 188_743_680 + 3_317_760),
        ("google/gemma-3-27b-it", 27.01, 27.01, 10 * 8192, 52 * 1024 * 8192),
    ],
)
def test_a_shipped_model_has_its_known_sizes(model, billions, active, kv_bytes, state_bytes):
    shown = json.loads(run("model", "show", model, "--kv-dtype", "bf16", "--json").stdout)
    assert [shown["parameters"] / 1e9, shown["active_parameters"] / 1e9] == pytest.approx([billions, active], abs=0.01)
    assert (shown["kv_bytes_per_token"], shown["state_bytes_per_sequence"]) == (kv_bytes, state_bytes)


def test_fp8_halves_kv_and_windows_but_not_a_recurrent_state():
    assert load_model("openai/gpt-oss-120b").memory("fp8") == (18_432, 18_432, 0)
    assert load_model("Qwen/Qwen3.5-397B-A17B").memory("fp8") == (15_360, 0, 192_061_440)


def test_the_shipped_figures_are_those_of_the_real_configs_and_no_other_config_passes_for_dense(aisimulate):
    compared, refused = 0, set()
    for path in (aisimulate / "model_configs").glob("*[!t]_config.json"):
        name = path.name.removesuffix("_config.json").replace("--", "/")
        try:
            real = load_model(str(path))
        except cascade.CascadeError as error:
            refused.add(str(error).split("'")[1])
            continue
        assert real.has_experts == ('"num_experts_per_tok"' in path.read_text() or "A4B" in name), name
        if name in catalog.model_ids():
            shipped, compared = load_model(name), compared + 1
            facts = ("longest_tokens", "kv_dtype", "precisions")
            assert [shipped, *(getattr(shipped, fact) for fact in facts)] == [
                real,
                *(getattr(real, fact) for fact in facts),
            ]
    assert compared >= 35
    assert {"nemotron_h", "deepseek_v4", "kimi_linear", "nemotron-nas", "minimax_m3"} <= refused


def test_a_config_json_equals_the_shipped_model(config):
    llama = load_model("llama3.1-8b")
    assert load_model(config()) == llama == load_model("meta-llama/llama-3.1-8b-instruct")
    assert load_model(config(sliding_window=4096, use_sliding_window=False)) == llama
    assert load_model(config(sliding_window=8192, max_position_embeddings=8192)) == llama
    assert load_model(config(model_type=None, architectures=["LlamaForCausalLM"])) == llama
    with open(config(), encoding="utf-8") as file:  # noqa: PTH123
        assert load_model(config({"model_type": "llava", "text_config": json.load(file)})) == llama


def test_embeddings_are_tied_by_the_familys_default_unless_the_config_says(config):
    gpt2 = config({"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "vocab_size": 50257})
    assert DenseShape.of(load_model(gpt2)) == DenseShape(12, 768, 3072, 12, 12, 64, 50257, False, True)
    assert load_model(config(model_type="gemma")).tied_embeddings
    assert not load_model(config(model_type="gemma", tie_word_embeddings=False)).tied_embeddings
    assert not load_model(config()).tied_embeddings


@pytest.mark.parametrize(
    ("changes", "windowed", "routed"),
    [
        ({"model_type": "mistral", "sliding_window": 4096}, 32, 0),
        ({"model_type": "qwen2", "sliding_window": 99}, 0, 0),
        ({"model_type": "qwen2", "sliding_window": 99, "use_sliding_window": True, "max_window_layers": 28}, 4, 0),
        ({"sliding_window": 99, "layer_types": ["sliding_attention"] * 5 + ["full_attention"] * 27}, 5, 0),
        ({**EXPERTS, "first_k_dense_replace": 3}, 0, 29),
        ({**EXPERTS, "decoder_sparse_step": 2, "mlp_only_layers": [1, 2]}, 0, 15),
    ],
)
def test_layers_fall_into_their_groups(config, changes, windowed, routed):
    groups = load_model(config(**changes)).groups
    assert sum(layers for layers, attention, _ in groups if attention != Heads(32, 8, 128)) == windowed
    assert sum(layers for layers, _, mlp in groups if mlp.experts) == routed


@pytest.mark.parametrize(
    ("quantization", "attention", "experts", "kv_dtype"),
    [
        (
            BLOCKS_OF_FP8 | {"modules_to_not_convert": ["gate", "model.layers.16.mlp.gate"]},
            "fp8_block",
            "fp8_block",
            "bf16",
        ),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, "bf16", "mxfp4", "bf16"),
        ({"quant_method": "awq", "bits": 4}, "int4", "int4", "bf16"),
        (
            {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["re:.*attn.*"]},
            "bf16",
            "int4",
            "bf16",
        ),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.0*", "mtp.layers.16*"]}, "nvfp4", "nvfp4", "bf16"),
        ({"quant_algo": "FP8", "kv_cache_scheme": {"num_bits": 8}}, "fp8", "fp8", "fp8"),
    ],
)
def test_quantization_gives_each_part_its_precision(config, quantization, attention, experts, kv_dtype):
    model = load_model(config(**EXPERTS, quantization_config=quantization))
    assert (model.precisions.attention, model.precisions.experts, model.kv_dtype) == (attention, experts, kv_dtype)


def test_a_folders_separate_quantization_file_is_read(config, tmp_path):
    config()
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert load_model(str(tmp_path)).precisions == Precisions(*["nvfp4"] * 5)


@pytest.mark.parametrize(
    ("changes", "tokens"),
    [
        ({}, 32_768),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}}, 131_072),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, 32_768),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 65_536),
    ],
)
def test_the_longest_context_counts_a_stretched_rotary_embedding(config, changes, tokens):
    assert load_model(config(max_position_embeddings=32_768, **changes)).longest_tokens == tokens


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "rwkv7"}, "'rwkv7' is not a decoder that Cascade knows"),
        ({"model_type": None, "architectures": ["JambaForCausalLM"]}, "'JambaForCausalLM' is not a decoder"),
        ({"mamba_d_state": 16}, "'llama' has state-space layers"),
        ({"layer_types": ["full_attention", "mamba"]}, "has 'mamba' layers"),
        ({"layer_types": ["full_attention"]}, "each of the 32 layers"),
        ({"num_local_experts": 8}, "has no num_experts_per_tok"),
        ({"num_local_experts": 1, "num_experts_per_tok": 2}, "cannot choose 2 of 1"),
        ({"kv_lora_rank": 512}, "has no qk_nope_head_dim"),
        ({"num_hidden_layers": None}, "has no num_hidden_layers"),
        ({"num_hidden_layers": 10**9}, "the limit is 10,000"),
        ({"hidden_size": "wide"}, "hidden_size must be a positive whole number"),
        ({"num_key_value_heads": 5}, "cannot share"),
        ({"quantization_config": "fp8"}, "quantization_config cannot be read"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(config, changes, message):
    with pytest.raises(cascade.CascadeError, match=message):
        load_model(config(**changes))


def test_an_id_comes_from_hugging_faces_cache_and_one_that_is_missing_is_named(tmp_path, config):
    repository, revision = tmp_path / "hub" / "models--acme--tiny", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(revision)
    (repository / "snapshots" / revision).mkdir(parents=True)
    os.replace(config(num_hidden_layers=2), repository / "snapshots" / revision / "config.json")  # noqa: PTH105
    offline = {**os.environ, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    assert json.loads(run("model", "show", "acme/tiny", "--json", env=offline).stdout)["kv_bytes_per_token"] == 8192
    missing = run("model", "show", "Qwen/Qwen3-235B-A22", env=offline)
    assert missing.returncode == 2
    assert "Did you mean 'Qwen/Qwen3-235B-A22B'?" in missing.stderr


def test_an_id_without_its_owner_is_completed():
    with pytest.raises(cascade.CascadeError, match="Did you mean 'openai/gpt-oss-120b'"):
        cascade.Scenario(model="gpt-oss-120b")
