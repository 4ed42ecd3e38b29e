"""Checking that this vLLM, with these settings, can carry the hook, and putting its parts together."""

from typing import Any, NamedTuple

from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.core.sched.scheduler import Scheduler

from cascade.backends.experiment import policy_state
from cascade.errors import CascadeError
from cascade.live.config import Config
from cascade.live.hook.intake import Intake
from cascade.live.hook.observer import Observer
from cascade.live.hook.offers import Offers
from cascade.live.hook.planner import Planner
from cascade.live.hook.queues import Queues
from cascade.live.hook.restoring import RestoringIntake
from cascade.live.hook.room import Room
from cascade.live.hook.rules import Rules
from cascade.live.seams import check_seams, check_uses, moved, warn_if_untested
from cascade.profiles.deployment import deploy
from cascade.scenario import Scenario
from cascade.scheduler.policies import compiled_hooks
from cascade.scheduler.steps import LARGEST_CHUNK, fixed_chunk

_METHODS = {
    "add_request": "request",
    "update_from_output": "scheduler_output",
    "_free_request": "request",
    "_handle_blocked_waiting_request": "request",
    "_inflight_prefill_reserved_blocks": "",
    "_preempt_request": "request timestamp",
    "_request_remaining_blocks": "request",
    "_reserve_prefill_lookahead": "request num_computed_tokens num_new_tokens",
}
_USED_BY_SCHEDULE = ("running", "waiting", "kv_holding_waiting", "_preempt_request", "_reserve_prefill_lookahead")
_STATE = {
    **dict.fromkeys(("deferred_frees", "has_mamba_layers", "max_num_active_reqs", "max_num_scheduled_tokens")),
    **dict.fromkeys(("pause_state", "kv_cache_manager.watermark_blocks")),
    "kv_cache_manager.block_pool.get_num_free_blocks": "",
    "kv_cache_manager.get_blocks": "request_id",
    "kv_cache_manager.get_computed_blocks": "request",
    "kv_cache_manager.coordinator.get_num_blocks_to_allocate": (
        "request_id num_tokens new_computed_blocks num_encoder_tokens total_computed_tokens "
        "num_local_computed_tokens num_tokens_main_model apply_admission_cap"
    ),
}


class Parts(NamedTuple):
    rules: Rules
    queues: Queues
    room: Room
    intake: Intake
    planner: Planner
    observer: Observer


def check_vllm_class() -> None:
    check_seams("vllm", Scheduler, _METHODS)
    check_uses("vllm", Scheduler.schedule, _USED_BY_SCHEDULE)


def assemble(engine: Any, config: Config) -> Parts:
    check_seams("vllm", engine, _STATE)
    _check_queues(engine)
    warn_if_untested("vllm")
    _check_settings(engine)
    hooks = compiled_hooks(config.policy)
    settings = {
        "chunk_size": engine.max_num_scheduled_tokens if hooks.chunk_size is fixed_chunk else _least_chunk(engine),
        "max_batch_size": engine.max_num_active_reqs,
        "block_size": engine.block_size,
        "max_model_len": engine.max_model_len,
        "hbm_kv_tokens": engine.kv_cache_manager.block_pool.get_num_free_blocks() * engine.block_size,
    }
    scenario = config.scenario(**settings)
    if config.model:
        scenario = scenario.replace(tensor_parallel=engine.parallel_config.tensor_parallel_size)
    deployment = deploy(scenario)
    if not (config.model or deployment.served_model):
        raise CascadeError(f"Beside hardware: {config.hardware}, Cascade's config needs the model. Or calibrate.")

    connector, room = engine.connector, Room(engine)
    restore_block_size = connector.chunk_tokens if connector else engine.block_size
    rules = Rules(hooks, policy_state(scenario, deployment), restore_block_size)
    observer = Observer(config, rules, engine.parallel_config.data_parallel_index, settings)
    queues = Queues(rules, observer)
    if connector:
        offers = Offers(deployment, _kv_bytes_per_token(engine), connector.chunk_tokens)
        intake: Intake = RestoringIntake(rules, queues, room, observer, connector, offers)
    else:
        intake = Intake(rules, queues, room, observer)
    observer.start(queues.waiting, queues.started)
    return Parts(rules, queues, room, intake, Planner(rules, queues, intake, room), observer)


def _least_chunk(engine: Any) -> int:
    """For a policy that sizes its steps. vLLM's own limit is then the most, and the policy counts on reaching it."""
    if engine.max_num_scheduled_tokens < LARGEST_CHUNK:
        raise CascadeError(f"This policy sizes its own steps. Set --max-num-batched-tokens to {LARGEST_CHUNK} or more.")
    return int(max(Scenario.model_fields["chunk_size"].default, engine.max_num_active_reqs))


def _check_queues(engine: Any) -> None:
    """Requests in a queue that the hook does not know would go round its plan."""
    queues = {name for name, value in vars(engine).items() if isinstance(value, RequestQueue)}
    for name in queues - {"waiting", "kv_holding_waiting"}:
        raise moved("vllm", f"its scheduler has a new queue, {name}")


def _check_settings(engine: Any) -> None:
    scheduling, vllm_config = engine.scheduler_config, engine.vllm_config
    refusals = {
        "needs chunked prefill. Drop --no-enable-chunked-prefill": not scheduling.enable_chunked_prefill,
        "sets the order itself. Drop --scheduling-policy": scheduling.policy != "fcfs",
        "sizes the chunks itself. Drop --long-prefill-token-threshold": scheduling.long_prefill_token_threshold,
        "does not model speculative decoding. Drop --speculative-config": vllm_config.speculative_config,
        "does not model state-space layers. Serve this model without the hook": engine.has_mamba_layers,
        "schedules models that generate. Serve this model without the hook": (
            vllm_config.model_config.runner_type != "generate" or vllm_config.model_config.is_diffusion
        ),
        "needs --async-scheduling beside pipeline parallelism": engine.use_pp and not scheduling.async_scheduling,
        "works with CascadeConnector or with no connector. Change kv_connector": (
            engine.connector and not hasattr(engine.connector, "look_up")
        ),
    }
    for refusal, applies in refusals.items():
        if applies:
            raise CascadeError(f"Cascade {refusal}.")


def _kv_bytes_per_token(engine: Any) -> float:
    """Over all the GPUs, as a profile's link speeds are."""
    specs = ((group.kv_cache_spec, len(group.layer_names)) for group in engine.kv_cache_config.kv_cache_groups)
    on_one_gpu = sum(layers * spec.page_size_bytes / spec.block_size for spec, layers in specs)
    return float(on_one_gpu * engine.parallel_config.world_size)
