"""The commands that start a scenario's deployment, and what else its operator must know."""

import json
import math
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from cascade import catalog
from cascade.commands.add_ons import (
    BOTH,
    CASCADE,
    CONSUMER,
    GB_A_GIB,
    HOOK_FIELDS,
    LMCACHE,
    MIDDLEWARE_CLASS,
    MULTI,
    NIXL,
    PRODUCER,
    SCHEDULER_CLASS,
    WATERMARK,
)
from cascade.errors import printable
from cascade.models.sources import load_model
from cascade.profiles.deployment import Deployment, deploy, load_profile
from cascade.profiles.server import ServerProfile
from cascade.scenario import Scenario, with_absolute_paths
from cascade.traces.trace import DEFAULT_CLASS

_QUANTIZATIONS = {"fp8": "fp8", "mxfp4": "mxfp4", "nvfp4": "modelopt_fp4", "int4": "awq"}
_CONFIG, _REQUEST_LOG = "cascade.yaml", "requests.jsonl"
_LMCACHE_ADDRESS = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": 5555}
_ROUTERS = {
    "load-aware": "weighs each server's cached prefixes against its load, as Dynamo's and llm-d's do",
    "prefix-aware": "sends a request where the fewest tokens are left to prefill, counting its cached prefix",
    "least-loaded": "sends a request to the server with the fewest under way",
    "round-robin": "takes the servers in turn",
    "sticky": "keeps a session on one server, and starts it on the one with the fewest requests under way",
}

Slos = Mapping[str, Mapping[str, float]]


class Launch(NamedTuple):
    command: str  # of a server that decodes
    prefill_command: str | None
    lmcache_command: str | None
    cascade_config: dict[str, Any] | None  # which `command` also holds
    script: str  # all of them, under comments that say how many of each to start, and what else to see to
    shadow_script: str | None  # the same, with the hook only watching; None where it cannot run


def hook_refusal(scenario: Scenario) -> str | None:
    """Why vLLM cannot run this scenario's policy, if it cannot."""
    reasons = {
        f"cannot run {scenario.policy}": scenario.policy not in catalog.BUILT_IN_POLICIES,
        "is not planned beside NIXL, where its budgets leave out the hand-off": scenario.prefill_instances,
        "needs a tier2_share above 0": not scenario.tier2_share,
    }
    found = (f"Cascade's hook {reason}" for reason, applies in reasons.items() if applies)
    return None if scenario.policy == "fcfs" else next(found, None)


def launch(scenario: Scenario, slo: Slos) -> Launch:
    deployment, watched = (
        deploy(scenario),
        scenario.replace(policy="cascade") if scenario.policy == "fcfs" else scenario,
    )
    config = None if scenario.policy == "fcfs" else _hook_config(scenario, deployment, slo)
    shadow_script = None if hook_refusal(watched) else _shadow_script(watched, deployment, slo, is_stock=not config)
    return _launch(scenario, deployment, slo, config, config)._replace(shadow_script=shadow_script)


def _shadow_script(scenario: Scenario, deployment: Deployment, slo: Slos, *, is_stock: bool) -> str:
    """With the config in a file, since only a file is reloaded."""
    paths = with_absolute_paths({"model": scenario.model, "hardware": scenario.hardware})
    scenario = scenario.model_copy(update=paths)  # each server has a folder of its own
    config = {"mode": "shadow", "request_log": _REQUEST_LOG, **_hook_config(scenario, deployment, slo)}
    lines = yaml.safe_dump(config, sort_keys=False, default_flow_style=None, allow_unicode=True).splitlines()
    writing = shlex.join(["printf", r"%s\n", *lines])
    warning = "# In shadow mode vLLM schedules as stock, and at this size that may miss the targets."
    return "\n".join(
        [
            "# Give each server a folder of its own, and write its config there. An existing one is kept.",
            f"(set -C; {writing} > {_CONFIG})",
            _launch(scenario, deployment, slo, config, _CONFIG).script,
            *[warning] * (not is_stock),
            f"# After some traffic: cascade live report {_REQUEST_LOG} --config {_CONFIG}",
        ]
    )


def _launch(
    scenario: Scenario,
    deployment: Deployment,
    slo: Slos,
    config: dict[str, Any] | None,
    passed: dict[str, Any] | str | None,
) -> Launch:
    """`passed` is what vLLM gets: the config, or its file's name."""
    is_split = scenario.prefill_instances > 0
    lmcache = _lmcache(scenario) if scenario.dram_gb else None
    tiers = [_tier_connector(with_hook=config is not None)] if lmcache else []
    handoff = {role: {"kv_connector": NIXL, "kv_role": role} for role in (PRODUCER, CONSUMER)}
    command = _serve(scenario, deployment, [handoff[CONSUMER]] if is_split else tiers, passed)
    prefill = (
        _serve(scenario.prefill_pool, deployment.prefill_pool, [handoff[PRODUCER], *tiers], None) if is_split else None
    )

    def servers(pool: Scenario, role: str) -> str:
        gpus = pool.tensor_parallel * pool.attention_dp
        return f"{pool.instances} {role}server{'s' * (pool.instances > 1)}, on {gpus} × {pool.hardware} each:"

    parts = {
        f"One LMCache server on each node{' that prefills' * is_split}:": lmcache,
        servers(scenario.prefill_pool, "prefill "): prefill,
        servers(scenario, "decode " * is_split): command,
    }
    lines = [f"# {printable(title)}\n{line} &" for title, line in parts.items() if line]
    lines += [f"# {printable(remark)}" for remark in _remarks(scenario, deployment, slo, config)]
    return Launch(command, prefill, lmcache, config, "\n".join(lines), None)


def _serve(
    pool: Scenario, deployment: Deployment, connectors: list[dict[str, Any]], hook: dict[str, Any] | str | None
) -> str:
    """The tuned flags, and any other that differs from vLLM's default."""
    sizes = pool.model_dump(include={"model", "hardware", "chunk_size", "max_batch_size", "draft_tokens"})
    stock, model = (
        Scenario(preset="vllm", **sizes | {"max_batch_size": min(pool.max_batch_size, pool.chunk_size)}),
        deployment.model,
    )

    def unless_stock(field: str) -> Any:
        return None if getattr(pool, field) == getattr(stock, field) else getattr(pool, field)

    is_stretched = model and model.longest_tokens and pool.max_model_len > model.longest_tokens
    sizes_steps = hook and pool.policy in catalog.SIZE_THEIR_STEPS
    several = {"kv_connector": MULTI, "kv_role": BOTH, "kv_connector_extra_config": {"connectors": connectors}}
    flags = {
        "tensor-parallel-size": pool.tensor_parallel,
        "data-parallel-size": pool.attention_dp > 1 and pool.attention_dp,
        "enable-expert-parallel": pool.expert_parallel > 1,
        "enable-eplb": pool.expert_load == "balanced" and pool.expert_parallel > 1,
        "max-num-batched-tokens": max(catalog.LIVE_STEP_LIMIT, pool.chunk_size) if sizes_steps else pool.chunk_size,
        "max-num-seqs": min(pool.max_batch_size, pool.chunk_size),
        "max-model-len": (unless_stock("max_model_len") or deployment.served_model) and pool.max_model_len,
        "hf-overrides": is_stretched and {"max_position_embeddings": pool.max_model_len},
        "quantization": _QUANTIZATIONS.get(_requantized(deployment) or ""),
        "kv-cache-dtype": {"fp8": "fp8", "bf16": "bfloat16"}.get(unless_stock("kv_dtype")),
        "kv-cache-memory-bytes": _kv_bytes_a_gpu(pool, deployment),
        "block-size": unless_stock("block_size"),
        "gpu-memory-utilization": unless_stock("gpu_memory_utilization"),
        "max-cudagraph-capture-size": unless_stock("cudagraph_tokens"),
        "enforce-eager": not pool.cudagraph_tokens,
        "no-async-scheduling": not pool.async_scheduling,
        "no-enable-prefix-caching": not pool.prefix_caching,
        "speculative-config": pool.draft_tokens and {"method": "mtp", "num_speculative_tokens": pool.draft_tokens},
        "scheduler-cls": hook and SCHEDULER_CLASS,
        "middleware": hook and MIDDLEWARE_CLASS,
        "additional-config": hook and {"cascade": {"config": hook}},
        "kv-transfer-config": several if len(connectors) > 1 else next(iter(connectors), None),
    }
    return _line(["vllm", "serve", deployment.served_model or pool.model.removesuffix("/config.json")], flags)


def _line(start: list[str], flags: Mapping[str, Any]) -> str:
    for name, value in flags.items():
        if value:
            start += [f"--{name}", *([] if value is True else [value if isinstance(value, str) else json.dumps(value)])]
    return shlex.join(start)


def _requantized(deployment: Deployment) -> str | None:
    """The weights' precision, if it is not the checkpoint's."""
    model = deployment.model
    own = model.weights_name(model.precisions) if model and model.precisions else "bf16"
    return deployment.weights if model and deployment.weights != own else None


def _kv_bytes_a_gpu(pool: Scenario, deployment: Deployment) -> int | None:
    if not (pool.hbm_kv_tokens and deployment.model):
        return None
    per_token = load_model(pool.model).memory(pool.kv_dtype, pool.tensor_parallel).per_token
    return math.ceil(pool.hbm_kv_tokens // pool.attention_dp * per_token)


def _tier_connector(*, with_hook: bool) -> dict[str, Any]:
    name, module = (
        (CASCADE, "cascade.live") if with_hook else (LMCACHE, "lmcache.integration.vllm.lmcache_mp_connector")
    )
    connector = {"kv_connector": name, "kv_connector_module_path": module, "kv_role": BOTH}
    return connector | {"kv_load_failure_policy": "recompute", "kv_connector_extra_config": _LMCACHE_ADDRESS}


def _lmcache(scenario: Scenario) -> str:
    dram_gib, nvme_gib = (
        float(f"{(gb or 0) / GB_A_GIB / WATERMARK:.7g}") for gb in (scenario.dram_gb, scenario.nvme_gb)
    )
    disk = {"type": "fs_native", "base_path": "/nvme/lmcache", "max_capacity_gb": nvme_gib}
    flags = {"host": "127.0.0.1", "port": _LMCACHE_ADDRESS["lmcache.mp.port"], "http-host": "127.0.0.1"}
    flags |= {"l1-size-gb": dram_gib, "eviction-policy": "LRU", "l2-prefetch-policy": nvme_gib and "retain"}
    return _line(
        ["lmcache", "server"], flags | {"l2-adapter": nvme_gib and {**disk, "eviction": {"eviction_policy": "LRU"}}}
    )


def _hook_config(scenario: Scenario, deployment: Deployment, slo: Slos) -> dict[str, Any]:
    served = {
        "model": scenario.model,
        "preset": scenario.preset,
        "kv_dtype": scenario.kv_dtype,
        "weights": scenario.weights,
    }
    config: dict[str, Any] = {
        "hardware": scenario.hardware,
        **({} if deployment.served_model else served),
        "policy": scenario.policy,
    }
    chosen = scenario.model_fields_set.intersection(HOOK_FIELDS)
    config |= {name: getattr(scenario, name) for name in sorted(chosen)}
    loosest = max(slo, key=lambda name: slo[name]["ttft_s"])
    config |= {"slo": {name: {key: float(f"{value:.4g}") for key, value in each.items()} for name, each in slo.items()}}
    config |= {"default_class": None if DEFAULT_CLASS in slo else loosest}
    return {name: value for name, value in config.items() if value}


def _remarks(scenario: Scenario, deployment: Deployment, slo: Slos, config: dict[str, Any] | None) -> Iterator[str]:
    router, model = scenario.router or scenario.default_router, deployment.model
    if scenario.prefill_pool.instances > 1:
        yield f"Give each server its own GPUs and --port, behind a router that {_ROUTERS[router]} ({router})."
    if scenario.prefill_instances:
        yield (
            "A proxy such as Dynamo's must send each request to a prefill server and then to a decode server "
            f"({scenario.decode_router}). Each server needs its own VLLM_NIXL_SIDE_CHANNEL_PORT."
        )
    if any(_spans_nodes(pool) for pool in (scenario.prefill_pool, scenario)):
        yield "A server spans nodes. Give each --nnodes, --node-rank and --master-addr, and all but one --headless."
    if scenario.nvme_gb:
        yield "Set base_path to a folder on the node's NVMe."
    if config and len(slo) > 1:
        yield 'Each request must name its class, as in "vllm_xargs": {"cascade_class": "NAME"}.'
    if config and scenario.policy in catalog.HOLD_KV:
        yield 'For its KV to be held, each turn must name its session, as in "vllm_xargs": {"cascade_session": "ID"}.'
    if model and (scenario.model in catalog.model_names() or Path(scenario.model).suffix == ".json"):
        yield f"{scenario.model} is only a shape. Put your checkpoint's id or folder after `serve`."
    if _requantized(deployment) not in (None, "fp8"):
        yield f"vLLM cannot convert weights to {deployment.weights} as it loads them. Serve a checkpoint that has them."
    if model and model.longest_tokens and scenario.max_model_len > model.longest_tokens:
        yield "Add the model card's rope_parameters to --hf-overrides, or long prompts will get poor answers."
    if scenario.draft_tokens:
        yield "Set the method, and any drafter's model, in --speculative-config."


def _spans_nodes(pool: Scenario) -> bool:
    profile = load_profile(pool.hardware)
    gpus = pool.tensor_parallel * pool.attention_dp
    return not isinstance(profile, ServerProfile) and gpus > profile.figures.gpus_per_node.value
