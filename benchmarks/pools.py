"""Engine time of two pools and of speculative decoding, against the same GPUs together and without drafts."""

import warnings

from measuring import report
from scaling import microseconds_a_request

import cascade

DEPLOYMENTS = {
    "Llama-70B, Mixed": {"model": "llama3-70b"},
    "DeepSeek-V3.1, Mixed": {"model": "nvidia/DeepSeek-V3.1-NVFP4", "preset": "vllm", "load": 0.5},
    "Llama-70B, agents": {"model": "llama3-70b", "trace": "agentic", "arrivals": "sessions", "max_model_len": 10**6},
}
SLO = {"default": {"ttft_s": 1000, "tpot_s": 1}}  # so loose that no session is lost, which would save its turns


def main() -> None:
    warnings.simplefilter("ignore", cascade.CascadeWarning)
    for name, fields in DEPLOYMENTS.items():
        for policy in ("fcfs", "cascade"):
            together = cascade.Scenario(**fields, instances=8, policy=policy, slo=SLO if "trace" in fields else {})
            split = together.replace(prefill_instances=3, instances=5)
            variants = {
                "3 prefill + 5 decode": split,
                "3 + 5, prefilling locally by the budget": split.replace(local_prefill="budget"),
                "together, with 3 drafts": together.replace(draft_tokens=3),
            }
            together_us, *others_us = microseconds_a_request([together, *variants.values()])
            report(f"{name}, {policy}, a request on 8 together", together_us, "µs")
            for variant, variant_us in zip(variants, others_us, strict=True):
                report(f"  {variant}", variant_us / together_us, "×", at_most=1.5)


if __name__ == "__main__":
    main()
