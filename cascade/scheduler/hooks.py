"""The fixed signatures through which a policy reaches the planner, and compiling a user's function to one."""

import hashlib
import math
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import numba
from numba import types
from numba.core.errors import NumbaError
from numba.extending import typeof_impl

from cascade.compiler import IS_INTERPRETED, numba_type
from cascade.errors import CascadeError, unknown_name
from cascade.records import Instance, Offer, PolicyState, Request

RankHook = Callable[[Request, Instance, PolicyState], tuple[float, float]]
CountHook = Callable[[Request, Instance, PolicyState], int]
RestoreHook = Callable[[Request, Instance, PolicyState, Offer], int]
AcceptHook = Callable[[Request, Instance, PolicyState, Offer], bool]
AdmitHook = Callable[[Request, Instance, PolicyState], bool]
TimedHook = Callable[[Request, Instance, PolicyState, float], bool]
AfterStepHook = Callable[[Request, Instance, PolicyState], None]


class Hooks(NamedTuple):
    route: RankHook
    order: RankHook
    tier: CountHook
    restore: RestoreHook
    victim: RankHook
    spill: TimedHook
    chunk_size: CountHook
    after_step: AfterStepHook
    accept: AcceptHook
    admit: AdmitHook
    local_prefill: TimedHook


_RECORDS = tuple(map(numba_type, (Request, Instance, PolicyState)))
_OFFER = numba_type(Offer)
_PAIR = types.UniTuple(types.float64, 2)
_SIGNATURES = {
    "route": _PAIR(*_RECORDS),
    "order": _PAIR(*_RECORDS),
    "tier": types.int64(*_RECORDS),
    "restore": types.int64(*_RECORDS, _OFFER),
    "victim": _PAIR(*_RECORDS),
    "spill": types.boolean(*_RECORDS, types.float64),
    "chunk_size": types.int64(*_RECORDS),
    "after_step": types.none(*_RECORDS),
    "accept": types.boolean(*_RECORDS, _OFFER),
    "admit": types.boolean(*_RECORDS),
    "local_prefill": types.boolean(*_RECORDS, types.float64),
}

# Compiled code takes any policy's hooks as function pointers, so a new policy compiles alone.
_POINTERS = types.NamedTuple([types.FunctionType(_SIGNATURES[name]) for name in Hooks._fields], Hooks)
typeof_impl.register(Hooks, lambda hooks, context: _POINTERS)

# Numba numbers its symbols by the order of compiling, and by where objects lie in memory.
_SERIAL_NUMBERS = re.compile(r"B\d+v\d+|(?<=pickledata\.)\d+|(?<=picklebuf\.)\d+")
_NO_NUMBER = "returned NaN, or an infinite count"
# By what a hook returns: whether an answer is faulty, and the answer as the planner takes it.
_CHECKS = {
    types.int64: (lambda count: not math.isfinite(count), lambda count: int(count)),
    _PAIR: (lambda pair: math.isnan(pair[0]) or math.isnan(pair[1]), lambda pair: pair),
}


def hook_number(name: str) -> int:
    return Hooks._fields.index(name) + 1


def compile_hook(name: str, function: Callable[..., Any]) -> Any:
    """The function, plain Python or already under Numba, compiled to the hook's signature."""
    try:
        if not is_built_in(function):
            return _compile_own(function, _SIGNATURES[name], hook_number(name))
        if not IS_INTERPRETED:
            cast(Any, function).compile(_SIGNATURES[name])
    except (NumbaError, TypeError, KeyError) as error:
        cause: object = error
        if isinstance(error, KeyError):  # how Numba reports a field that a record lacks
            fields = dict.fromkeys(field for record in (*_RECORDS, _OFFER) for field in record.fields)
            cause = unknown_name("field", error.args[0], fields)
        raise CascadeError(f"The {name} hook {described(function)} cannot be compiled. {cause}") from None
    return function


@contextmanager
def blamed(hooks: Hooks, state: PolicyState) -> Iterator[None]:
    """Turns an exception within a user's hook into an error that points to the hook."""
    try:
        yield
    except Exception as error:
        if not state.running_hook:
            raise
        name, hook = Hooks._fields[state.running_hook - 1], hooks[state.running_hook - 1]
        is_ours = isinstance(error, CascadeError) or error.args == (_NO_NUMBER,)
        deed = error if is_ours else f"raised {type(error).__name__}: {error}"
        # Only an interpreted hook has frames for a debugger to open.
        raise CascadeError(f"The {name} hook {described(hook)} {deed}.") from (error if IS_INTERPRETED else None)


def fingerprint(hooks: Hooks) -> str:
    """Changes whenever the hooks would act differently: compiled code holds every constant and helper that they use."""
    digest = hashlib.sha256()
    for hook in hooks:
        digest.update((f"{hook.__module__}.{hook.__name__};" if is_built_in(hook) else _code_of(hook)).encode())
    return digest.hexdigest()


def is_built_in(function: object) -> bool:
    return getattr(function, "__module__", "").startswith("cascade.") and not hasattr(function, "own_function")


def described(hook: object) -> str:
    """Its name and where it is defined, for a message."""
    function = getattr(hook, "own_function", hook)
    if (code := getattr(getattr(function, "py_func", function), "__code__", None)) is None:
        return repr(function)
    in_cell = "ipykernel" in code.co_filename or code.co_filename.startswith("<")
    return f"`{code.co_name}` (line {code.co_firstlineno} of {'its cell' if in_cell else Path(code.co_filename).name})"


def _code_of(hook: Any) -> str:
    """Unique where nothing tells whether the hook has changed: it is interpreted, or it reads a large array."""
    if IS_INTERPRETED:
        return uuid.uuid4().hex
    (library,) = (overload.library for overload in hook.overloads.values())
    return uuid.uuid4().hex if library.has_dynamic_globals else _SERIAL_NUMBERS.sub("", library.get_llvm_str())


def _compile_own(function: Callable[..., Any], signature: Any, number: int) -> Any:
    """Afresh, because Numba freezes the values of the variables that a function reads.

    A hook that fails leaves its number in the policy's state.
    """
    hook = numba.njit(boundscheck=True)(getattr(function, "py_func", function))
    if not IS_INTERPRETED:
        hook.compile(signature.args)
        (returned,) = (compiled.return_type for compiled in hook.nopython_signatures)
        if not hook.typingctx.can_convert(returned, signature.return_type):
            raise TypeError(f"It returns {returned}, where the engine takes {_expected(signature.return_type)}.")
    is_faulty, convert = map(numba.njit, _CHECKS.get(signature.return_type, (lambda _: False, lambda value: value)))

    @numba.njit  # type: ignore[untyped-decorator]
    def checked(*arguments: Any) -> Any:
        # Left in place only by an exception, which Numba could catch but not pass on.
        arguments[2].running_hook = number
        value = hook(*arguments)
        if is_faulty(value):
            raise FloatingPointError(_NO_NUMBER)
        arguments[2].running_hook = 0
        return convert(value)

    def of_three(request: Any, instance: Any, state: Any) -> Any:
        return checked(request, instance, state)

    def of_four(request: Any, instance: Any, state: Any, more: Any) -> Any:
        return checked(request, instance, state, more)

    wrapper = numba.njit(of_three if len(signature.args) == 3 else of_four)
    if not IS_INTERPRETED:
        wrapper.compile(signature)
    wrapper.own_function = function
    return wrapper


def _expected(kind: Any) -> str:
    if isinstance(kind, types.UniTuple):
        return "a pair of numbers, such as `return 0, key`"
    return {types.int64: "a number", types.boolean: "True or False"}.get(kind, "nothing")
