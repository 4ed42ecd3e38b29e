"""What Cascade takes vLLM and transformers to do, against what they do."""

import shlex

import pytest
from transformers import AutoConfig
from vllm.config import CacheConfig
from vllm.engine import arg_utils
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

import cascade
from cascade import catalog
from cascade.models.configs import read_config
from cascade.profiles.deployment import load_profile

FAMILIES = ("llama", "qwen3", "qwen3_next", "gemma", "gemma2", "gemma3_text", "cohere2", "starcoder2")
LEFT_OUT = ("tie_word_embeddings", "layer_types")


@pytest.mark.parametrize("hardware", catalog.hardware_names())
def test_the_preset_has_the_defaults_that_vllm_picks_for_the_gpu(hardware, monkeypatch):
    memory_bytes, platform = load_profile(hardware).figures.hbm_gb.value * 1e9, type(arg_utils.current_platform)
    for name, value in {"get_device_total_memory": memory_bytes, "get_device_name": hardware, "is_cpu": False}.items():
        monkeypatch.setattr(platform, name, lambda *_, value=value: value)
    tokens, sequences = (each[UsageContext.OPENAI_API_SERVER] for each in arg_utils.EngineArgs.get_batch_defaults(1))
    stock = cascade.Scenario(preset="vllm", hardware=hardware)
    assert (stock.chunk_size, stock.max_batch_size) == (tokens, sequences)
    assert (stock.gpu_memory_utilization, stock.block_size) == (
        CacheConfig().gpu_memory_utilization,
        CacheConfig().block_size,
    )


def test_a_command_is_read_as_vllms_own_parser_reads_it():
    flags = (
        "-tp 2 -dp=4 -ep --max_model_len 25.6k --max-num-batched-tokens 4K --no-enable-prefix-caching --block-size 32"
    )
    theirs = arg_utils.EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(shlex.split(flags))
    ours = cascade.from_vllm(f"vllm serve Qwen/Qwen3-30B-A3B {flags}")
    names = {
        "tensor_parallel": "tensor_parallel_size",
        "attention_dp": "data_parallel_size",
        "block_size": "block_size",
    }
    names |= {
        "max_model_len": "max_model_len",
        "chunk_size": "max_num_batched_tokens",
        "prefix_caching": "enable_prefix_caching",
    }
    assert [getattr(ours, name) for name in names] == [getattr(theirs, name) for name in names.values()]


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_config_leaves_out_defaults_as_in_transformers(family):
    whole = AutoConfig.for_model(family, max_position_embeddings=131_072).to_dict()
    short = {key: value for key, value in whole.items() if key not in LEFT_OUT}
    assert read_config(short, family) == read_config(whole, family)
