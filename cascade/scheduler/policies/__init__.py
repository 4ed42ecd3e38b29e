"""The policies by name: the built-in ones, each in the file of its name, and those that a user registers."""

import contextlib
import importlib
import pickle
import re
from typing import NamedTuple

import cloudpickle

from cascade import catalog
from cascade.errors import CascadeError, unknown_name, without_own_frames
from cascade.scheduler.compiling import compile_hook, fingerprint, is_plain
from cascade.scheduler.hooks import Hooks
from cascade.scheduler.local_prefill import RULES
from cascade.scheduler.policies.fcfs import Policy as Policy
from cascade.scheduler.policies.fcfs import as_received
from cascade.scheduler.routers import ROUTERS, load_aware, prefix_aware


class Snapshot(NamedTuple):
    """A user's policy as it was when registered, with the values that its hooks read at that moment."""

    fingerprint: str
    pickled: bytes  # empty if it cannot be sent to another process
    has_plain_hooks: bool  # which are not frozen, so that no run of it can be reused


_own: dict[str, Policy] = {}
_compiled: dict[str, Hooks] = {}
_snapshots: dict[str, Snapshot] = {}


def get_policy(name: str) -> Policy:
    """The built-in or registered policy of this name, whose hooks another policy may borrow."""
    if name in catalog.BUILT_IN_POLICIES:
        policy: Policy = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").POLICY
        return policy
    if name not in _own:
        raise unknown_name("policy", name, catalog.policy_names)
    return _own[name]


@without_own_frames
def register_policy(name: str, policy: Policy) -> None:
    """Make the policy available to scenarios under this name, in place of any earlier one of yours."""
    if name in catalog.BUILT_IN_POLICIES:
        raise CascadeError(f"{name!r} is a built-in policy. Register yours under another name.")
    if not re.fullmatch(r"\w[\w.+-]*", name):  # it becomes a folder's name
        raise CascadeError(f"A policy's name is made of letters, digits and . _ + -, unlike {name!r}.")
    _compiled[name] = compile_policy(policy)  # now, so that a mistake shows where it was made
    pickled = b""
    with contextlib.suppress(pickle.PicklingError, TypeError, ValueError):
        pickled = cloudpickle.dumps(policy)
    _own[name], _snapshots[name] = (
        policy,
        Snapshot(fingerprint(_compiled[name]), pickled, any(map(is_plain, _compiled[name]))),
    )
    if name not in catalog.policy_names:
        catalog.policy_names.append(name)


def forget_own_policies() -> None:
    """Leave only the built-in policies registered."""
    for name in _own:
        del _compiled[name], _snapshots[name]
        catalog.policy_names.remove(name)
    _own.clear()


def snapshot_of(name: str) -> Snapshot | None:
    """None for a built-in policy."""
    return _snapshots.get(name)


def compiled_hooks(name: str) -> Hooks:
    """A registered policy as an engine takes it."""
    if name not in _compiled:
        _compiled[name] = compile_policy(get_policy(name))
    return _compiled[name]


def with_router(hooks: Hooks, router_name: str | None, default_name: str) -> Hooks:
    if hooks.route is Policy().route:
        router_name = router_name or default_name
    return hooks._replace(route=compile_hook("route", ROUTERS[router_name])) if router_name else hooks


def as_in_vllm(hooks: Hooks) -> Hooks:
    """Without the hooks for which vLLM's scheduler and LMCache have no seam."""
    stock = compiled_hooks("fcfs")
    return hooks._replace(route=stock.route, prefetch=stock.prefetch, pause=stock.pause, overlap=stock.overlap)


def for_two_pools(hooks: Hooks, decode_router: str, local_prefill: str | None) -> tuple[Hooks, Hooks]:
    """The policy runs on the prefill pool. The decode pool is a stock vLLM, which serves requests as they reach it."""
    if hooks.route is load_aware:  # without decodes, all that is left of it
        hooks = hooks._replace(route=compile_hook("route", prefix_aware))
    rule = compile_hook("local_prefill", RULES[local_prefill]) if local_prefill else hooks.local_prefill
    decode = compile_policy(Policy(route=ROUTERS[decode_router], order=as_received))
    return hooks, decode._replace(local_prefill=rule)


def compile_policy(policy: Policy) -> Hooks:
    return Hooks(*(compile_hook(name, getattr(policy, name)) for name in Hooks._fields))
