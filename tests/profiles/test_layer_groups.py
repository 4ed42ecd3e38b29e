"""Models of several kinds of layer on GPUs: their step times, their parallelism and their memory."""

import itertools

import numpy as np
import polars as pl
import pytest

import cascade
from cascade import catalog
from cascade.backends.experiment import policy_state
from cascade.estimator import chunk_pairs, prefill_s, step_s
from cascade.models.sources import load_model
from cascade.profiles.composition import all_reduce_of
from cascade.profiles.deployment import deploy, load_profile
from cascade.profiles.kernels import Kernels
from cascade.profiles.shard import Shard, precisions_for

DEEPSEEK, SPARSE = "deepseek-ai/DeepSeek-R1", "deepseek-ai/DeepSeek-V3.2"
QWEN, HYBRID, WINDOWED = "Qwen/Qwen3-235B-A22B", "Qwen/Qwen3.5-397B-A17B", "openai/gpt-oss-120b"
EIGHT = {"hardware": "b200", "tensor_parallel": 8, "kv_dtype": "bf16"}


def deployed(**fields):
    return deploy(cascade.Scenario(**{**EIGHT, **fields}))


def state_of(**fields):
    scenario = cascade.Scenario(**{**EIGHT, **fields})
    return policy_state(scenario, deploy(scenario))


def rows_of(aisimulate, table, **equal):
    return pl.read_parquet(aisimulate / "systems/data/h200_sxm" / f"{table}_perf.parquet").filter(**equal)


def shard_of(name, weights="fp8", tensor_parallel=8):
    return Shard(model := load_model(name), precisions_for(model, weights), "bf16", tensor_parallel)


def test_experts_take_their_measured_time(aisimulate):
    shape = {"hidden_size": 7168, "num_experts": 256, "moe_tp_size": 8, "moe_ep_size": 1, "moe_dtype": "fp8_block"}
    rows = rows_of(aisimulate, "moe/vllm/0.25.0/moe", **shape, distribution="power_law_1.01")
    kernels, shard = Kernels(load_profile("h200")), shard_of(DEEPSEEK)
    ours_us = kernels.experts_us(shard.model.groups[1].mlp, shard, rows["num_tokens"].to_numpy())
    assert ours_us == pytest.approx(rows["latency"].to_numpy() * 1000, rel=0.005)
    assert not kernels.scaled


def test_experts_that_were_not_measured_are_scaled_to_near_their_time_and_said_to_be():
    """Each of H200's shapes in turn is taken out of the table."""
    whole, errors = load_profile("h200"), []
    for name in (DEEPSEEK, QWEN, HYBRID, "MiniMaxAI/MiniMax-M2.5", "Qwen/Qwen3-30B-A3B", "zai-org/GLM-5"):
        shard, tokens = shard_of(name, tensor_parallel=4), np.array([1.0, 16, 128, 1024, 8192])
        mlp = shard.model.groups[-1].mlp
        own = (shard.model.hidden, mlp.expert_width, mlp.experts)
        curves = [curve for curve in whole.experts.curves if (curve.hidden, curve.width, curve.experts) != own]
        kernels = Kernels(whole.model_copy(update={"experts": whole.experts.model_copy(update={"curves": curves})}))
        errors += list(kernels.experts_us(mlp, shard, tokens) / Kernels(whole).experts_us(mlp, shard, tokens) - 1)
        assert list(kernels.scaled) == ["experts"]
    assert np.median(np.abs(errors)) < 0.1
    assert np.abs(errors).max() < 0.4


@pytest.mark.parametrize(
    ("model", "table"), [(DEEPSEEK, "mla/vllm/0.25.0/mla"), (SPARSE, "sparse_attention/vllm/0.24.0/dsa")]
)
def test_projections_and_attention_add_up_to_the_measured_modules(aisimulate, model, table):
    kernels, shard = Kernels(load_profile("h200")), shard_of(model)
    attention, measured = shard.model.groups[0].attention, {"num_heads": 16, "kv_cache_dtype": "bfloat16"}
    for phase, line in zip(("context", "generation"), kernels.attention_us(attention, shard), strict=True):
        rows = rows_of(aisimulate, f"{table}_{phase}_module", **measured, gemm_type="fp8_block")
        rows = rows.filter(pl.col("model").str.contains("DeepSeek"), pl.col("isl") + pl.col("step") > 500)
        rows = rows.filter(pl.col("batch_size") <= (1 if phase == "context" else 256))
        tokens = (rows["batch_size"] * rows["isl"]).to_numpy().astype(float)
        pairs = tokens * (rows["step"] + rows["isl"] / 2).to_numpy()
        ours_us = sum(kernels.products_us(attention.matrices(7168, 8), "fp8_block", tokens)) + line.base
        ours_us += line.item * tokens + line.context * pairs + line.window * np.minimum(pairs, tokens * 2048)
        assert np.median(abs(ours_us / rows["latency"].to_numpy() / 1000 - 1)) < 0.15


def test_context_costs_less_in_windowed_sparse_and_linear_layers():
    def growth_s(model):
        state = state_of(model=model)
        return step_s(state, 64, 64 * 64_000, 0, 0.0) - step_s(state, 64, 64 * 32_000, 0, 0.0)

    times = deployed(model=WINDOWED).step_times
    assert growth_s(WINDOWED) == pytest.approx(64 * 32_000 * times.decode_only.decode_context_s)
    assert times.window.tokens == 128
    assert growth_s(SPARSE) < growth_s(DEEPSEEK) / 4
    assert growth_s(HYBRID) < growth_s(QWEN) / 2


@pytest.mark.parametrize("model", [DEEPSEEK, SPARSE, WINDOWED, HYBRID])
@pytest.mark.parametrize("preset", ["paper", "vllm"])
def test_a_prefills_estimate_is_near_the_sum_of_its_steps(model, preset):
    state = state_of(model=model, preset=preset, chunk_size=2048)
    for tokens, reused in ((700, 0), (9000, 0), (60_000, 20_000)):
        chunks = [(done, min(2040, tokens - done)) for done in range(reused, tokens, 2040)]
        steps_s = sum(step_s(state, 8, 8000, new, chunk_pairs(state, done, new)) for done, new in chunks)
        assert prefill_s(state, tokens, reused, 8, 8000) == pytest.approx(steps_s, rel=0.06)


def test_mla_pays_for_expanding_a_cached_prefix_in_every_chunk():
    assert chunk_pairs(state_of(model=DEEPSEEK), 100_000, 200) == pytest.approx(200 * 100_100 + 100_000 * 409.6)
    assert chunk_pairs(state_of(model=QWEN), 100_000, 200) == 200 * 100_100


def test_mla_is_copied_on_every_tensor_parallel_gpu_and_kept_once_below_hbm():
    sliced, ranks = (
        deployed(model=DEEPSEEK),
        deployed(model=DEEPSEEK, tensor_parallel=1, attention_dp=8, expert_parallel=8),
    )
    assert (sliced.kv_bytes_per_token, ranks.kv_bytes_per_token) == (8 * 70_272, 70_272)
    assert sliced.dram_blocks == ranks.dram_blocks == 2000 * 10**9 // 70_272 // 16
    assert 6 < 8 * ranks.hbm_tokens / sliced.hbm_tokens < 8  # each rank has its own attention weights
    for each in (sliced, ranks):
        assert each.dram_link.seconds_per_byte * each.kv_bytes_per_token == pytest.approx(70_272 / 64e9)
        assert each.nvme_link.seconds_per_byte * each.kv_bytes_per_token == pytest.approx(70_272 / 12e9)


def test_a_hybrid_has_vllms_large_blocks_and_a_restore_brings_its_state():
    hybrid = deployed(model=HYBRID, tensor_parallel=2, hardware="gb300")
    assert hybrid.kv.block_size == 2096  # 4,268,032 bytes of a layer's state, over 2,048 of a layer's token
    assert hybrid.nvme_link.overhead_s == pytest.approx(0.001 + 192_061_440 / 12e9)
    assert hybrid.kv.stored_bytes_per_token == pytest.approx(30_720 + 192_061_440 / 2096)


def test_weights_default_to_the_checkpoints_and_four_bits_are_for_the_experts():
    models = (DEEPSEEK, WINDOWED, "moonshotai/Kimi-K2.5", QWEN)
    assert [deployed(model=model).weights for model in models] == ["fp8", "mxfp4", "int4", "nvfp4"]
    assert deployed(model=QWEN, preset="vllm").weights == "bf16"
    assert shard_of(WINDOWED, "mxfp4", 1).weight_bytes / 1e9 == pytest.approx(65.2, abs=0.2)  # the checkpoint's size
    assert deployed(model="llama3-70b", weights="int4").scaled_kernels == ("int4 matrix products",)


@pytest.mark.parametrize("hardware", catalog.hardware_names())
def test_every_shipped_id_runs_or_says_why_not_and_what_would_fit_does(hardware):
    shapes = {(load_model(name), load_model(name).precisions): name for name in catalog.model_ids()}
    deployable = 0
    for model in shapes.values():
        scenario = cascade.Scenario(model=model, hardware=hardware, preset="vllm", tensor_parallel=2)
        try:
            deployment = deploy(scenario)
        except cascade.CascadeError as error:
            words = str(error).replace(",", "").rstrip(".").split()
            remedy = {name: value for name, to, value in zip(words, words[1:], words[2:], strict=False) if to == "to"}
            if not (
                layout := {
                    name: remedy[name]
                    for name in remedy.keys() & {"tensor_parallel", "attention_dp", "expert_parallel"}
                }
            ):
                assert " has no " in str(error) or "larger GPU" in str(error)  # noqa: PT017
                continue
            if "sparse" in load_model(model).attention_kinds and not load_profile(hardware).sparse:
                continue
            deployment = deploy(scenario.replace(**layout))
        deployable += 1
        for table_s in (deployment.step_times.by_tokens_s, deployment.step_times.experts_s):
            assert (np.diff(table_s) >= 0).all()
        assert 2e-4 < step_s(policy_state(scenario, deployment), 1, 1000, 0, 0.0) < 0.3, model
    assert deployable >= 25


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": DEEPSEEK, "hardware": "h200", "tensor_parallel": 4}, r"by 3\d\.\d GB a GPU.*tensor_parallel to 8"),
        ({"model": DEEPSEEK, "hardware": "h100"}, "fits on 16 GPUs: set tensor_parallel to 1, attention_dp to 16"),
        ({"model": DEEPSEEK, "attention_dp": 2}, "Set expert_parallel to 16"),
        ({"model": QWEN, "expert_parallel": 3}, "must divide an instance's 8 GPUs"),
        ({"model": "mistralai/Mixtral-8x7B-v0.1", "attention_dp": 2, "expert_parallel": 16}, "has 8 experts"),
        ({"model": "llama3-70b", "attention_dp": 2}, "has no experts.*raise instances"),
        ({"model": QWEN, "max_model_len": 131_072}, "reaches 40,960 tokens.*extended_context"),
        ({"model": DEEPSEEK, "hardware": "a100"}, "a100 has no fp8 kernels"),
        ({"model": "zai-org/GLM-5", "hardware": "l40s", "weights": "int4", "attention_dp": 1}, "does not fit|sparse"),
        ({"model": HYBRID, "hbm_kv_tokens": 1000}, "needs hbm_kv_tokens of 2,"),
    ],
)
def test_a_deployment_that_cannot_run_says_what_would(fields, message):
    with pytest.raises(cascade.CascadeError, match=message):
        deployed(**fields)


def test_a_quantization_without_step_times_is_named_and_can_be_overridden(config):
    model = config(quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(cascade.CascadeError, match="quantized with 'bitsandbytes'"):
        deployed(model=model)
    assert deployed(model=model, weights="int4").weights == "int4"


def test_more_l40s_prefill_more_slowly_as_nccls_own_table_agrees_and_the_result_says_why(aisimulate):
    nccl = pl.read_parquet(aisimulate / "systems/data/l40s/comm/nccl/2.27.3/nccl_perf.parquet")
    nccl = nccl.filter(op_name="all_reduce", nccl_dtype="half", message_size=2**23)
    for gpus, latency_ms in nccl.select("num_gpus", "latency").rows():
        curve = load_profile("l40s").all_reduce[gpus]
        assert curve.latency_us[curve.elements.index(2**23)] == pytest.approx(latency_ms * 1000, rel=0.45)
    two, eight = (deployed(model="llama3.1-8b", hardware="l40s", tensor_parallel=gpus) for gpus in (2, 8))
    assert eight.step_times.by_tokens_s[2048] > two.step_times.by_tokens_s[2048]
    assert "A lower tensor_parallel may prefill faster" in eight.slow_all_reduce
    for hardware, model in itertools.product(("h100", "gb200"), ("llama3-70b", QWEN)):
        assert deployed(model=model, hardware=hardware).slow_all_reduce is None


@pytest.mark.parametrize("hardware", catalog.hardware_names())
@pytest.mark.parametrize("model", ["llama3.1-8b", "google/gemma-3-12b-it", "Qwen/Qwen3-14B"])
def test_no_decode_reads_its_kv_faster_than_the_gpus_memory_can(hardware, model):
    deployment = deployed(model=model, hardware=hardware, tensor_parallel=2)
    times, kv = deployment.step_times, deployment.kv
    least_s = 1 / 2 / load_profile(hardware).figures.hbm_gb_per_s.value / 1.000001e9
    assert times.decode_only.decode_context_s >= kv.bytes_per_token * least_s
    assert times.window.decode_context_s >= kv.window_bytes_per_token * least_s


def test_weights_that_must_be_unpacked_decode_no_faster_than_nvfp4_and_prefill_no_faster_than_bf16():
    int4, nvfp4, bf16 = (
        deployed(model="qwen3-32b", tensor_parallel=2, weights=each).step_times.by_tokens_s
        for each in ("int4", "nvfp4", "bf16")
    )
    assert nvfp4[1] <= int4[1] < bf16[1]
    assert int4[8192] > bf16[8192]


def test_a_model_whose_every_layer_has_a_window_is_taken_to_keep_every_token(config):
    windowed, full = (deployed(model=config(model_type="mistral", sliding_window=size)) for size in (4096, None))
    assert (windowed.hbm_tokens, windowed.kv.state_bytes) == (full.hbm_tokens, 0)
    assert windowed.step_times.decode_only.decode_context_s == 0 < windowed.step_times.window.decode_context_s


def test_balanced_experts_are_quicker_than_skewed_ones_and_are_the_default_only_with_attention_ranks():
    def large_step_s(**fields):
        return step_s(state_of(model=DEEPSEEK, expert_parallel=8, **fields), 0, 0, 4096, 0.0)

    ranks = {"tensor_parallel": 1, "attention_dp": 8}
    assert large_step_s() == large_step_s(expert_load="skewed") > large_step_s(expert_load="balanced")
    assert large_step_s(**ranks) == large_step_s(**ranks, expert_load="balanced")
    assert large_step_s(**ranks) < large_step_s(**ranks, expert_load="skewed")


def test_an_all_reduce_across_two_nodes_adds_the_network_and_is_listed_as_assumed():
    h100 = load_profile("h100")
    one, two = (all_reduce_of(gpus, h100) for gpus in (8, 16))
    sent_us = one.elements[-1] * 2 / 8 / 50e9 * 1e6  # an eighth of the BF16 values, at 400 Gb/s
    assert two.latency_us[-1] == pytest.approx(one.latency_us[-1] + sent_us + 20)
    assert "all_reduce" in deployed(model=DEEPSEEK, hardware="h100", tensor_parallel=16).assumed
