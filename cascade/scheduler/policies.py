"""Policies, each a composition of separate choices."""

import contextlib
import dataclasses
import pickle
import re
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import cloudpickle

from cascade import catalog
from cascade.errors import CascadeError, unknown_name
from cascade.scheduler import baselines, gates, plus, preemption, restores, steps, tiers, token_counter
from cascade.scheduler import order as orders
from cascade.scheduler import routers as router
from cascade.scheduler.hooks import (
    AcceptHook,
    AdmitHook,
    AfterStepHook,
    CountHook,
    Hooks,
    RankHook,
    RestoreHook,
    SpillHook,
    compile_hook,
    fingerprint,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy:
    """One function for each decision. The defaults are vLLM's with LMCache."""

    route: RankHook = router.prefix_aware
    order: RankHook = orders.first_come
    tier: CountHook = tiers.single_tier
    restore: RestoreHook = restores.every_hit
    victim: RankHook = orders.first_come
    spill: SpillHook = preemption.always_spill
    chunk_size: CountHook = steps.fixed_chunk
    after_step: AfterStepHook = steps.keep_no_account
    accept: AcceptHook = gates.accept_all
    admit: AdmitHook = gates.whenever_it_fits

    def replace(self, **hooks: Callable[..., Any]) -> Self:
        for name in hooks.keys() - Hooks._fields:
            raise unknown_name("hook", name, Hooks._fields)
        return dataclasses.replace(self, **hooks)


class Snapshot(NamedTuple):
    """A user's policy as it was when registered, with the values that its hooks read at that moment."""

    fingerprint: str
    pickled: bytes  # empty if it cannot be sent to another process


_CASCADE = Policy(
    order=orders.least_budget,
    tier=tiers.by_slack,
    restore=restores.within_budget,
    victim=preemption.most_budget,
    spill=preemption.spill_within_budget,
)
_EDF_DEMOTE = Policy(order=orders.earliest_deadline, tier=tiers.by_slack, victim=baselines.tier2_then_latest_deadline)
_BUILT_IN = {
    "fcfs": Policy(),
    "edf": Policy(order=orders.earliest_deadline, victim=orders.earliest_deadline),
    "sjf": Policy(order=orders.shortest_input, victim=orders.shortest_input),
    "cascade": _CASCADE,
    "cascade-literal": Policy(
        order=orders.least_initial_budget,
        tier=tiers.by_initial_budget,
        restore=restores.within_initial_budget,
        victim=orders.least_initial_budget,
        spill=preemption.spill_within_initial_budget,
    ),
    "edf-demote": _EDF_DEMOTE,
    "shed": Policy(accept=baselines.reject_early),
    "qoserve": _EDF_DEMOTE.replace(order=baselines.hybrid_priority, chunk_size=baselines.slack_driven_chunk),
    "vtc": Policy(order=token_counter.least_served, after_step=token_counter.count_output),
    "cascade-plus": _CASCADE.replace(
        route=plus.by_backlog_and_room,
        order=plus.expendable_last,
        tier=plus.by_slack_marking_the_costly,
        chunk_size=plus.chunk_within_tpot,
        after_step=plus.learn_outputs,
        admit=plus.tier2_leaves_room,
    ),
}
_registered = dict(_BUILT_IN)
_compiled: dict[str, Hooks] = {}
_snapshots: dict[str, Snapshot] = {}


def get_policy(name: str) -> Policy:
    if name not in _registered:
        raise unknown_name("policy", name, _registered)
    return _registered[name]


def register_policy(name: str, policy: Policy) -> None:
    """Make the policy available to scenarios under this name, in place of any earlier one of yours."""
    if name in _BUILT_IN:
        raise CascadeError(f"{name!r} is a built-in policy. Register yours under another name.")
    if not re.fullmatch(r"\w[\w.+-]*", name):  # it becomes a folder's name
        raise CascadeError(f"A policy's name is made of letters, digits and . _ + -, unlike {name!r}.")
    _compiled[name] = compile_policy(policy)  # now, so that a mistake shows where it was made
    pickled = b""
    with contextlib.suppress(pickle.PicklingError, TypeError, ValueError):
        pickled = cloudpickle.dumps(policy)
    _registered[name], _snapshots[name] = policy, Snapshot(fingerprint(_compiled[name]), pickled)
    if name not in catalog.policy_names:
        catalog.policy_names.append(name)


def forget_own_policies() -> None:
    """Undo every `register_policy`, so that only the built-in policies are left."""
    for name in _registered.keys() - _BUILT_IN.keys():
        del _registered[name], _compiled[name], _snapshots[name]
    catalog.policy_names[:] = _BUILT_IN


def snapshot_of(name: str) -> Snapshot | None:
    """None for a built-in policy."""
    return _snapshots.get(name)


def compiled_hooks(name: str) -> Hooks:
    """A registered policy as an engine takes it."""
    if name not in _compiled:
        _compiled[name] = compile_policy(get_policy(name))
    return _compiled[name]


def with_router(hooks: Hooks, router_name: str | None) -> Hooks:
    return hooks._replace(route=compile_hook("route", router.ROUTERS[router_name])) if router_name else hooks


def compile_policy(policy: Policy) -> Hooks:
    return Hooks(*(compile_hook(name, getattr(policy, name)) for name in Hooks._fields))
