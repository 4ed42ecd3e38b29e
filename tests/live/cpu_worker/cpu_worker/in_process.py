"""vLLM's real engine core in this process, stepped by hand."""

import time
from collections import defaultdict
from unittest import mock

from vllm import SamplingParams
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from cpu_worker import rig
from cpu_worker.models import Checksum


def _without_collecting_garbage():
    """vLLM walks the whole heap as an engine starts and stops, which takes twenty times as long as all the rest."""
    return mock.patch("gc.collect")


class Core:
    """With a config the hook is on; without one this is stock vLLM."""

    def __init__(self, config=None, engine=rig.ENGINE, transfer=None, **changes):
        arguments = {
            "model": rig.MODEL,
            "enforce_eager": True,
            "skip_tokenizer_init": True,
            **rig.engine_arguments(engine),
        }
        if config:
            arguments["scheduler_cls"] = "cascade.live.CascadeScheduler"
            arguments["additional_config"] = {"cascade": {"config": str(config)}}
        if transfer:
            arguments["kv_transfer_config"] = KVTransferConfig(**transfer)
        vllm_config = EngineArgs(**{**arguments, **changes}).create_engine_config()
        with set_current_vllm_config(vllm_config), _without_collecting_garbage():
            self.core = EngineCore(vllm_config, Executor.get_class(vllm_config), log_stats=True)
        self.scheduler = self.core.scheduler
        self.outputs, self.endings = defaultdict(list), {}
        self._all_blocks = self.free_blocks

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with _without_collecting_garbage():
            self.core.shutdown()

    @property
    def free_blocks(self):
        return self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    @property
    def is_empty(self):
        return self.free_blocks == self._all_blocks and not self.scheduler.requests

    def add(self, name, prompt, output_tokens=1, arrival_s=None, **xargs):
        sampling = SamplingParams(max_tokens=output_tokens, ignore_eos=True, temperature=0, extra_args=xargs or None)
        request = Request(
            name, prompt, sampling, None, arrival_time=arrival_s, block_hasher=self.core.request_block_hasher
        )
        self.scheduler.add_request(request)
        return request

    def step(self):
        """A step with the worker, as the engine's loop takes it."""
        outputs, has_computed = self.core.step_fn()
        self._collect(outputs)
        if not has_computed:
            time.sleep(0.001)

    def run(self, until=None, patience_s=120):
        deadline_s = time.monotonic() + patience_s
        while not until() if until else self.scheduler.has_requests() or self.core.batch_queue:
            assert time.monotonic() < deadline_s, "the engine hangs"
            self.step()

    def hurry(self):
        """Run to the end with no sleeping, for when nothing races against LMCache."""
        with mock.patch.object(Checksum, "sleeps", False):
            self.run()

    def finish_without_worker(self, step):
        """End a scheduled step at once, with made-up tokens. Returns the requests that got their first."""
        names = list(step.num_scheduled_tokens)
        tokens = [[] if self.scheduler.requests[name].is_prefill_chunk else [1234] for name in names]
        first = [name for name, token in zip(names, tokens, strict=True) if token and not self.outputs[name]]
        output = ModelRunnerOutput(names, {name: at for at, name in enumerate(names)}, tokens)
        self._collect(self.scheduler.update_from_output(step, output))
        return first

    def _collect(self, outputs):
        for output in (output for batch in (outputs or {}).values() for output in batch.outputs):
            self.outputs[output.request_id] += output.new_token_ids
            if output.finish_reason is not None:
                self.endings[output.request_id] = str(output.finish_reason)
