"""Engine time of each family of model against a dense one's, with as many requests on each attention rank."""

import warnings

from measuring import report
from scaling import microseconds_a_request

import cascade

RANKS, CLIENTS_A_RANK = 16, 48
MODELS = {
    "experts": {"model": "Qwen/Qwen3-235B-A22B-Instruct-2507"},
    "MLA": {"model": "nvidia/DeepSeek-V3.1-NVFP4"},
    "sparse": {"model": "deepseek-ai/DeepSeek-V3.2", "weights": "nvfp4"},
    "windowed": {"model": "openai/gpt-oss-120b"},
    "hybrid": {"model": "nvidia/Qwen3.5-397B-A17B-NVFP4"},
    "MLA on 8 attention ranks": {
        "model": "nvidia/DeepSeek-V3.1-NVFP4",
        **{"tensor_parallel": 1, "attention_dp": 8, "expert_parallel": 8, "instances": RANKS // 8},
    },
}


def main() -> None:
    warnings.simplefilter("ignore", cascade.CascadeWarning)
    usual = {"trace": cascade.load_trace("mixed"), "instances": RANKS, "concurrency": RANKS * CLIENTS_A_RANK}
    for preset in ("paper", "vllm"):
        dense = cascade.Scenario(**usual, model="llama3-70b", preset=preset, policy="cascade")
        dense_us, *others_us = microseconds_a_request([dense, *(dense.replace(**each) for each in MODELS.values())])
        report(f"{preset} preset, a request of a dense model", dense_us, "µs")
        for name, each_us in zip(MODELS, others_us, strict=True):
            report(f"  {name}", each_us / dense_us, "×", at_most=1.2)


if __name__ == "__main__":
    main()
