"""What a result says of its own footing: how far its model and its GPU have been checked against measured runs."""

from typing import Any

from cascade.profiles.deployment import Deployment
from cascade.profiles.overheads import shipped_fit
from cascade.scenario import Scenario

_UNMEASURED_KINDS = ("sparse", "linear")


def deployment_notes(scenario: Scenario, deployment: Deployment) -> dict[str, Any]:
    """By their keys in a provenance."""
    notes: dict[str, Any] = {
        "scaled_kernels": list(deployment.scaled_kernels),
        "validation": _validation(scenario, deployment),
    }
    notes |= {"speculation": _speculation(scenario)} if scenario.draft_tokens else {}
    return notes | ({"slow_all_reduce": deployment.slow_all_reduce} if deployment.slow_all_reduce else {})


def _speculation(scenario: Scenario) -> str:
    origin = "your figure" if scenario.accepted_tokens else "an assumed figure; set accepted_tokens to your own"
    return (
        f"A step yields {scenario.tokens_a_step:g} tokens a request ({origin}). "
        "The drafter is assumed to be one more layer of the model, as in MTP and EAGLE."
    )


def _validation(scenario: Scenario, deployment: Deployment) -> str:
    if not (deployment.model and deployment.gpu):
        return "Validation: the step times are your own measurements. Check them with `cascade validate`."
    fit, gpu = shipped_fit(), deployment.gpu
    of_model = {each["hardware"]: each for each in fit["errors"] if each["parameters"] == deployment.model.parameters}
    on_gpu = [each for each in fit["errors"] if each["hardware"] == gpu]
    has_overheads = scenario.serving_overheads and scenario.async_scheduling
    if exact := of_model.get(gpu):
        found = f"this model has {exact['points']} measured runs of vLLM on {gpu}"
        found += f". Their median error is {_errors([exact])}" if has_overheads else ""
    elif of_model or on_gpu:
        others = f"on {' and '.join(of_model)}" if of_model else f"other models on {gpu}"
        found = f"this model has no measured run on {gpu}, only {others}"
        found += f". Those have median errors of {_errors([*of_model.values()] or on_gpu)}" if has_overheads else ""
    else:
        found = f"no measured run has this model or {gpu}"
        found += f". Others have median errors of {_errors(fit['errors'])}" if has_overheads else ""
    sentences = [f"Validation: {found}."]
    if unmeasured := [f"{kind} attention" for kind in _UNMEASURED_KINDS if kind in deployment.model.attention_kinds]:
        sentences.append(f"No confirmed run covers {' or '.join(unmeasured)}.")
    if scenario.prefill_instances or scenario.attention_dp > 1:
        pools, subject = fit["two_pools"], "Disaggregation" if scenario.prefill_instances else "attention_dp"
        sentences.append(
            f"{subject} is checked only on disaggregated MLA models, mostly under TensorRT-LLM and SGLang: the median "
            f"error is {_errors([pools])}, and TTFT is {_off(pools['ttft_median_signed_error'])} at the median."
        )
    if scenario.draft_tokens:
        sentences.append(f"Runs with drafts, none of them vLLM's, have {_errors([fit['with_drafts']])}.")
    if not has_overheads:
        too_low = -fit["without_overheads"]["ttft_median_signed_error"]
        sentences.append(
            f"Without serving_overheads and async_scheduling, which the vllm preset sets, TTFT is {too_low:.0%} "
            "below that of measured runs at the median."
        )
    return " ".join(sentences)


def _off(error: float) -> str:
    return f"{abs(error):.0%} too {'low' if error < 0 else 'high'}"


def _errors(groups: list[dict[str, Any]]) -> str:
    def span(metric: str) -> str:
        sizes = [each[f"{metric}_median_absolute_error"] for each in groups]
        return " to ".join(dict.fromkeys(f"{size:.0%}" for size in (min(sizes), max(sizes))))

    return f"{span('tpot')} in TPOT and {span('ttft')} in TTFT"
