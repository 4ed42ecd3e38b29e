"""The ways to put a model on each GPU, less those that memory or speed rule out, all under one set of targets."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cascade.backends.experiment import Experiment, assemble, policy_state
from cascade.charts.labels import parallelism
from cascade.errors import CascadeError
from cascade.estimator import step_s
from cascade.models.sources import load_model
from cascade.profiles.deployment import deploy, load_profile
from cascade.profiles.hardware import HardwareProfile
from cascade.result import DERIVED
from cascade.runs.bounds import Bounds
from cascade.runs.capacity_problems import what_fails
from cascade.runs.jobs import loaded_trace
from cascade.runs.rules import SERVICE, shortfall, strain
from cascade.runs.tuning import BATCH_SIZES, CHUNK_SIZES
from cascade.scenario import Scenario

LAYOUT_FIELDS = ("tensor_parallel", "attention_dp", "expert_parallel")

_WIDTHS = (1, 2, 4, 8, 16)
_RANKS, _WIDEST_RANK, _MOST_GPUS = (2, 4, 8, 16, 32), 4, 32
_FIRST_STEP_SHARE = 0.8  # of the TPOT target, for a step of the chunk size that is tried first


class Layout(NamedTuple):
    scenario: Scenario  # with the chunk and batch size to try first
    fewest_instances: int
    can_prefill: bool  # in time, if a request is alone on it
    can_decode: bool


class Failure(NamedTuple):
    strain: float
    sentence: str


class Layouts:
    """Targets that the scenario leaves open are derived once, on the first GPU's narrowest layout that fits."""

    def __init__(
        self, stressed: Scenario, base: Scenario, gpus: Sequence[str], of_two_pools: Mapping[str, Any]
    ) -> None:
        self._trace, self._stressed = loaded_trace(base), stressed
        self.failures: dict[str, Failure] = {}  # by GPU: the nearest that it came
        deployable = {gpu: list(self._deployable(base.replace(hardware=gpu))) for gpu in gpus}
        if not (reference := next(itertools.chain(*(deployable[gpu] for gpu in gpus)), None)):
            raise CascadeError(" ".join(dict.fromkeys(failure.sentence for failure in self.failures.values())))
        experiment = self._experiment(reference)
        if not (base.concurrency or experiment.sessions or experiment.arrival_s[-1]):
            raise CascadeError("All the requests arrive at once, so there is no rate to plan for. Set concurrency.")
        targets = {name: dataclasses.asdict(each) for name, each in experiment.targets.items()}
        self.target_origins = experiment.target_origins
        self.derived_targets = [
            key for key in ("ttft_s", "tpot_s") if any(of[key] == DERIVED for of in self.target_origins.values())
        ]
        self.reference, self._pinned = reference, {"fallback_slo": targets} if self.derived_targets else {}
        self._tpot_s = min(each.tpot_s for each in experiment.targets.values())
        self._reusable = experiment.trace.prefixes.reusable_tokens() * base.prefix_caching
        self.has_reuse = bool(self._reusable.any())
        self.counts = [len(deployable[gpu]) for gpu in gpus]
        self.by_gpu = {gpu: list(filter(None, map(self._bounded, found))) for gpu, found in deployable.items()}
        own = {name: value for name in ("hardware", *LAYOUT_FIELDS) if (value := of_two_pools.get(f"prefill_{name}"))}
        self.is_prefill_alike, self.to_prefill = not own, dict(self.by_gpu)  # by the decode pool's GPU
        replaced = {*LAYOUT_FIELDS} if own.keys() - {"hardware"} else set()
        shared = {name: getattr(base, name) for name in base.model_fields_set - replaced}
        for gpu in gpus if own else ():
            found = self._deployable(Scenario(**{**shared, "hardware": gpu, **own}))
            self.to_prefill[gpu] = list(filter(None, map(self._bounded, found)))

    def note_failure(self, scenario: Scenario, failure: Failure) -> None:
        self.failures[scenario.hardware] = min(failure, self.failures.get(scenario.hardware, failure))

    def _deployable(self, base: Scenario) -> Iterator[Scenario]:
        """From the fewest GPUs up."""
        gpu = base.hardware
        held = {name: getattr(base, name) for name in LAYOUT_FIELDS if name in base.model_fields_set}
        shapes = _shapes(base) if isinstance(load_profile(gpu), HardwareProfile) else [{}]
        for shape in [each for each in shapes if held.items() <= each.items()] or [held]:
            try:
                longest = deploy(layout := base.replace(**shape)).longest_context_tokens
                if layout.expert_parallel not in (1, width := layout.tensor_parallel * layout.attention_dp):
                    raise CascadeError(
                        f"vLLM divides experts among all GPUs or none. Set expert_parallel to 1 or {width}."
                    )
                if "max_model_len" in base.model_fields_set and longest + 1 < base.max_model_len:
                    raise CascadeError(
                        f"On {layout.tensor_parallel} × {gpu}, HBM holds {longest:,} tokens, and vLLM does not start "
                        "with less than max_model_len. Lower that, or raise tensor_parallel."
                    )
            except CascadeError as error:
                self.failures.setdefault(gpu, Failure(float("inf"), str(error)))
            else:
                yield layout

    def _experiment(self, layout: Scenario) -> Experiment:
        load = {name: getattr(self._stressed, name) for name in ("load", "qps", "concurrency", "warmup_s")}
        return assemble(layout.replace(**load), self._trace, deploy(layout))

    def _bounded(self, layout: Scenario) -> Layout | None:
        layout = self._with_first_sizes(layout.replace(**self._pinned))
        if layout.arrivals == "sessions" or layout.concurrency:  # replies set their pace, so only a run can tell
            return Layout(layout, 1, can_prefill=True, can_decode=True)
        bounds = Bounds(self._experiment(layout), self._reusable)
        whole, prefill, decode = (
            bounds.best_summary(*causes) for causes in (("infeasible", "tpot"), ["infeasible"], ["tpot"])
        )
        if shortfall(whole, SERVICE):
            sentence = f"Even with each request alone on {describe(layout)}, {what_fails(whole, SERVICE)}"
            self.note_failure(layout, Failure(strain(whole, SERVICE), sentence))
        roles = not shortfall(prefill, SERVICE), not shortfall(decode, SERVICE)
        return Layout(layout, bounds.fewest_instances(), *roles) if any(roles) else None

    def _with_first_sizes(self, layout: Scenario) -> Scenario:
        """Under load every step has a whole chunk, so the TPOT target limits that."""
        held, state = layout.model_fields_set, policy_state(layout, deploy(layout))
        sizes = [size for size in CHUNK_SIZES[1:] if "max_batch_size" not in held or size >= layout.max_batch_size]
        quick = [size for size in sizes if step_s(state, 0, 0, size, 0.0) <= _FIRST_STEP_SHARE * self._tpot_s]
        chunk = layout.chunk_size if "chunk_size" in held else max(quick, default=sizes[0])
        batch = layout.max_batch_size if "max_batch_size" in held else max(1, min(chunk // 2, BATCH_SIZES[-1]))
        return layout.replace(chunk_size=chunk, max_batch_size=batch)


def _shapes(base: Scenario) -> list[dict[str, int]]:
    """vLLM divides the experts among all of an instance's GPUs, or among none."""
    shapes = [(width, 1, 1) for width in _WIDTHS]
    if load_model(base.model).has_experts:
        shapes += [(width, 1, width) for width in _WIDTHS[1:]]
        shapes += [
            (width, ranks, width * ranks)
            for width, ranks in itertools.product(_WIDTHS, _RANKS)
            if width <= _WIDEST_RANK and width * ranks <= _MOST_GPUS
        ]
    return [
        dict(zip(LAYOUT_FIELDS, shape, strict=True)) for shape in sorted(shapes, key=lambda each: each[0] * each[1])
    ]


def describe(layout: Scenario) -> str:
    return f"{layout.hardware} at {parallelism(layout)}"
