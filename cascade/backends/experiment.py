"""A scenario with its files read and its defaults worked out: what every backend starts from."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cascade import catalog
from cascade.errors import CascadeError, unknown_name
from cascade.estimator import new_policy_state, prefill_s, step_s
from cascade.fields import Slo
from cascade.profiles.deployment import Deployment, deploy
from cascade.records import Floats, PolicyState
from cascade.result import DERIVED, FALLBACK, FROM_PAPER, FROM_TRACE, GIVEN
from cascade.scenario import Scenario
from cascade.scheduler.compiling import is_built_in
from cascade.scheduler.hooks import Hooks
from cascade.scheduler.lines import described
from cascade.scheduler.policies import as_in_vllm, compiled_hooks, with_router
from cascade.traces.loading import load_trace
from cascade.traces.playing import SessionPlan, copies_to_last, plan_sessions, ramped, repeated
from cascade.traces.prefix_tree import Integers
from cascade.traces.trace import DEFAULT_CLASS, Trace, with_lengths_scaled
from cascade.workload import loading_arguments, played, selected

# Section V-A: targets are multiples of what a request takes alone.
_TTFT_FACTOR = 10
_TPOT_FACTOR = 5
_SLO_PERCENTILE = 90

_TARGETS = ("ttft_s", "tpot_s")
_RUN_BYTES_A_REQUEST = 1000  # the least; prefixes add to it


@dataclass(frozen=True)
class Targets:
    ttft_s: float
    tpot_s: float


class _Target(NamedTuple):
    seconds: float
    origin: str


_Found = dict[str, dict[str, _Target]]  # by class and target


@dataclass(frozen=True, eq=False)
class Experiment:
    scenario: Scenario
    trace: Trace  # the scenario's window and sample of it, as many times over as run_s needs
    trace_checksum: str  # of the whole trace
    arrival_s: Floats  # at the scenario's load; closed-loop clients ignore them, and a turn has its session's start
    deployment: Deployment
    targets: dict[str, Targets]  # in the order of the trace's classes
    target_origins: dict[str, dict[str, str]]  # by class and target: GIVEN, DERIVED and so on
    whole_trace_s: float  # from the first arrival of the whole trace to its last
    own_hooks: Hooks | None = None  # of a policy that is not registered in this process
    sessions: SessionPlan | None = None  # if they are played as such

    def with_more_sessions(self) -> "Experiment":
        assert self.sessions
        plan = _repeated(self.sessions, 2 * self.sessions.copies)
        plan = ramped(plan, self.scenario.concurrency, self.scenario.ramp_s)
        return replace(self, trace=plan.trace, arrival_s=plan.start_s[plan.session], sessions=plan)

    @property
    def hooks(self) -> Hooks:
        scenario = self.scenario
        hooks = self.own_hooks or compiled_hooks(scenario.policy)
        return with_router(
            as_in_vllm(hooks) if scenario.live_limits else hooks, scenario.router, scenario.default_router
        )

    @property
    def unused_route_hook(self) -> str | None:
        """A warning, if the scenario's router takes the place of a function that the user wrote."""
        policy, router = self.scenario.policy, self.scenario.router
        if not router or is_built_in(hook := (self.own_hooks or compiled_hooks(policy)).route):
            return None
        return (
            f"The route hook {described(hook)} of the policy {policy!r} was not used, because the scenario sets "
            f"router to {router!r}. Leave router unset to route with the hook."
        )

    @property
    def ttft_target_s(self) -> Floats:
        return self._by_request("ttft_s", self.trace.ttft_slo_s)

    @property
    def tpot_target_s(self) -> Floats:
        return self._by_request("tpot_s", self.trace.tpot_slo_s)

    @property
    def longest_tokens(self) -> int:
        """The last token's KV is never computed, so HBM has room for one token more than it holds."""
        return min(self.scenario.max_model_len, self.deployment.longest_context_tokens + 1)

    @property
    def longest_prompt_tokens(self) -> int:
        return min(self.longest_tokens - 1, self.deployment.prefill_pool.longest_context_tokens)

    def new_policy_state(self) -> PolicyState:
        return policy_state(self.scenario, self.deployment)

    def _by_request(self, target: str, own_s: Floats | None) -> Floats:
        """The scenario's target comes before a request's own, and that before its class's."""
        by_class_s = np.array([getattr(targets, target) for targets in self.targets.values()])[self.trace.class_index]
        if own_s is None:
            return by_class_s
        is_stated = np.array([bool(_given_s(self.scenario.slo, name, target)) for name in self.targets])
        return np.where(is_stated[self.trace.class_index] | np.isnan(own_s), by_class_s, own_s)


def prepare(scenario: Scenario) -> Experiment:
    deployment = deploy(scenario)  # first, because its mistakes are quicker to find
    return assemble(scenario, trace_of(scenario), deployment)


def trace_of(scenario: Scenario) -> Trace:
    return load_trace(**loading_arguments(scenario))


def assemble(scenario: Scenario, whole_trace: Trace, deployment: Deployment) -> Experiment:
    """The part of `prepare` that reads none of the user's files."""
    checksum = whole_trace.checksum
    if scenario.length_scale != 1:
        whole_trace = with_lengths_scaled(whole_trace, scenario.length_scale)
    if not (whole_trace.has_arrivals or scenario.qps or scenario.concurrency):
        example = "" if whole_trace.conversation is None else ", as in --arrivals sessions --concurrency 32"
        raise CascadeError(
            f"{whole_trace.name} has no arrivals. Give a rate as qps, or closed-loop clients as concurrency{example}. "
            "If it does have a column of arrivals, name that, as in --trace-columns arrival=NAME."
        )
    plan = _plan(scenario, whole_trace) if scenario.arrivals == "sessions" else None
    trace, arrival_s = (plan.trace, plan.start_s[plan.session]) if plan else played(scenario, whole_trace)
    _check_fits_in_memory(len(trace), "Cut a window with start_s and duration_s, or take a sample.")
    if scenario.concurrency is None and not plan:
        check_warmup(scenario, arrival_s[-1])
    found = _targets(scenario, whole_trace, deployment)
    origins = {name: {target: each.origin for target, each in both.items()} for name, both in found.items()}
    return Experiment(
        scenario,
        trace,
        checksum,
        arrival_s,
        deployment,
        _in_seconds(found),
        origins,
        whole_trace.duration_s,
        None,
        plan,
    )


def _plan(scenario: Scenario, whole_trace: Trace) -> SessionPlan:
    trace = selected(scenario, whole_trace)
    plan = plan_sessions(trace, load=scenario.load, qps=scenario.qps, max_gap_s=scenario.max_gap_s)
    plan = _repeated(plan, copies_to_last(plan, scenario.run_s, scenario.concurrency)) if scenario.run_s else plan
    return ramped(plan, scenario.concurrency, scenario.ramp_s)


def _repeated(plan: SessionPlan, copies: int) -> SessionPlan:
    _check_fits_in_memory(len(plan.trace) // plan.copies * copies, "Shorten run_s, or lower the load.")
    return repeated(plan, copies)


def check_warmup(scenario: Scenario, last_arrival_s: float) -> None:
    if scenario.warmup_s > last_arrival_s:
        raise CascadeError(
            f"warmup_s is {scenario.warmup_s:g}, but the last request arrives at {last_arrival_s:g} s, "
            "so nothing would be measured. Shorten the warm-up."
        )


def _check_fits_in_memory(requests: int, remedy: str) -> None:
    with contextlib.suppress(AttributeError):  # Windows does not tell
        memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if (needed_bytes := requests * _RUN_BYTES_A_REQUEST) > memory_bytes:
            raise CascadeError(
                f"A run of {requests:,} requests needs over {needed_bytes / 1e9:,.0f} GB, and this "
                f"machine has {memory_bytes / 1e9:,.0f}. {remedy}"
            )


def policy_state(scenario: Scenario, deployment: Deployment) -> PolicyState:
    """Of the pool on which the policy runs."""
    return pool_state(scenario.prefill_pool, deployment.prefill_pool, only_prefills=deployment.prefill is not None)


def pool_state(scenario: Scenario, deployment: Deployment, *, only_prefills: bool = False) -> PolicyState:
    state = new_policy_state(
        deployment.step_times,
        chunk_size=scenario.chunk_size,
        max_batch_size=scenario.most_running,
        block_size=deployment.kv.block_size,
        hbm_tokens=deployment.hbm_tokens,
        accepted_tokens=scenario.tokens_a_step,
        only_prefills=only_prefills,
    )
    state.guardband = scenario.guardband or state.guardband
    state.tier2_share = scenario.tier2_share
    return state


def derived_targets(input_tokens: Integers, state: PolicyState) -> Targets:
    """For a class with these prompts."""
    tokens = int(np.percentile(input_tokens, _SLO_PERCENTILE))
    return Targets(_TTFT_FACTOR * prefill_s(state, tokens, 0, 0, 0), _TPOT_FACTOR * step_s(state, 1, tokens, 0, 0.0))


def usual_targets(scenario: Scenario, trace: Trace, deployment: Deployment) -> dict[str, Targets]:
    """What each class gets if neither `slo` nor the trace gives it a target: Table III, `fallback_slo`, or derived."""
    return _in_seconds(_usual_targets(scenario, trace, deployment))


def _usual_targets(scenario: Scenario, trace: Trace, deployment: Deployment) -> _Found:
    table_iii = catalog.shipped("paper")["slos"].get(deployment.served_model or scenario.model, {"ttft_s": {}})
    # Of an instance that does both phases and has no drafts, so that neither choice moves its own target.
    state = pool_state(scenario, replace(deployment, step_times=deployment.undrafted_times or deployment.step_times))
    found: _Found = {}
    for name, members in zip(trace.class_names, _members_by_class(trace), strict=True):
        if name in table_iii["ttft_s"]:
            stated_s = (table_iii["ttft_s"][name], table_iii["tpot_s"])
            found[name] = {target: _Target(s, FROM_PAPER) for target, s in zip(_TARGETS, stated_s, strict=True)}
        else:
            derived = derived_targets(trace.input_tokens[members], state)
            found[name] = {
                target: _target(_given_s(scenario.fallback_slo, name, target), FALLBACK)
                or _Target(getattr(derived, target), DERIVED)
                for target in _TARGETS
            }
    return found


def _targets(scenario: Scenario, trace: Trace, deployment: Deployment) -> _Found:
    """The user's for the class, else the user's default, else the trace's median, else the usual one."""
    for field in ("slo", "fallback_slo"):
        for name in getattr(scenario, field).keys() - {*trace.class_names, DEFAULT_CLASS}:
            raise unknown_name(f"class in {field}", name, dict.fromkeys([*trace.class_names, DEFAULT_CLASS]))
    usual, own_s = _usual_targets(scenario, trace, deployment), {"ttft_s": trace.ttft_slo_s, "tpot_s": trace.tpot_slo_s}
    return {
        name: {
            target: _target(_given_s(scenario.slo, name, target), GIVEN)
            or _target(_median_s(own_s[target], members), FROM_TRACE)
            or usual[name][target]
            for target in _TARGETS
        }
        for name, members in zip(trace.class_names, _members_by_class(trace), strict=True)
    }


def _members_by_class(trace: Trace) -> list[Integers]:
    classes = len(trace.class_names)
    order = np.argsort(trace.class_index.astype(np.min_scalar_type(classes)), kind="stable")  # narrow, for a radix sort
    return np.split(order, np.cumsum(np.bincount(trace.class_index, minlength=classes))[:-1])


def _target(seconds: float | None, origin: str) -> _Target | None:
    return _Target(seconds, origin) if seconds else None


def _in_seconds(found: _Found) -> dict[str, Targets]:
    return {name: Targets(*(each.seconds for each in both.values())) for name, both in found.items()}


def _given_s(slo: Mapping[str, Slo], class_name: str, target: str) -> float | None:
    own, default = (getattr(slo.get(name), target, None) for name in (class_name, DEFAULT_CLASS))
    given_s: float | None = own or default
    return given_s


def _median_s(targets_s: Floats | None, members: Integers) -> float | None:
    if targets_s is None or not len(known_s := targets_s[members][~np.isnan(targets_s[members])]):
        return None
    return float(np.median(known_s))
