"""Making a hook of a user's function, and blaming it when it fails."""

import functools
import hashlib
import inspect
import math
import numbers
import re
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from cascade.compiler import IS_INTERPRETED
from cascade.errors import CascadeError, unknown_name, users_frames, warn_at_users_line
from cascade.records import PolicyState
from cascade.scheduler import lines
from cascade.scheduler.callbacks import Interruptible, called_back
from cascade.scheduler.hooks import PAIR, SIGNATURES, Hooks, hook_number
from cascade.scheduler.lines import described

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba numbers its symbols by the order of compiling, and by where objects lie in memory. A message that names
# a symbol also grows with its number.
_SERIAL_NUMBERS = re.compile(r'B\d+v\d+|(?<=pickledata\.)\d+|(?<=picklebuf\.)\d+|\d+(?= x i8\] c"missing Environment)')
_NO_NUMBER = "returned NaN, or an infinite count"
# By what a hook returns: whether an answer is faulty, and the answer as the planner takes it.
_CHECKS = {
    types.int64: (lambda count: not math.isfinite(count), lambda count: int(count)),
    types.float64: (lambda seconds: math.isnan(seconds), lambda seconds: float(seconds)),
    PAIR: (lambda pair: math.isnan(pair[0]) or math.isnan(pair[1]), lambda pair: pair),
}
_FROM_PAIR = {PAIR: lambda pair: pair, types.boolean: lambda pair: pair[0] != 0, types.none: lambda pair: None}


class _WrongAnswerError(TypeError):
    """A hook returns another kind of value than the engine takes."""


def plain_python(function: Function) -> Function:
    """Mark a hook as one that is not to be compiled. It is slow, but may use any library, and stops in a debugger."""

    @functools.wraps(function)
    def plain(*arguments: Any) -> Any:
        return function(*arguments)

    cast(Any, plain).is_plain = True
    return cast(Function, plain)


def compile_hook(name: str, function: Callable[..., Any]) -> Any:
    """The function, plain Python or already under Numba, compiled to the hook's signature."""
    signature = SIGNATURES[name]
    try:
        if not is_built_in(function):
            return _compile_own(function, name)
        if not IS_INTERPRETED:
            cast(Any, function).compile(signature)
    except (NumbaError, TypeError, KeyError) as error:
        line, cause = _fault(function, signature, error)
        message = f"The {name} hook {described(function, line)} cannot be compiled. {cause}"
        raise CascadeError(message + lines.quoted(function, line)) from None
    return function


def _fault(function: Callable[..., Any], signature: Any, error: Exception) -> tuple[int | None, object]:
    """Its line, and its cause."""
    if isinstance(error, KeyError):  # how Numba reports a field that a record lacks
        records = (record for record in signature.args if isinstance(record, types.Record))
        fields = dict.fromkeys(field for each in records for field in each.fields)
        return lines.line_naming(function, error.args[0]), unknown_name("field", error.args[0], fields)
    if isinstance(error, NumbaError):
        return lines.rejected_line(function, error), _first_reason(error)
    return lines.returning_line(function) if isinstance(error, _WrongAnswerError) else None, error


def _first_reason(error: Exception) -> str:
    reason = next(line for line in str(error).splitlines() if line and not line.startswith("Failed in"))
    return f"{reason.removesuffix(':').removesuffix('.')}."


@contextmanager
def blamed(hooks: Hooks, state: PolicyState) -> Iterator[None]:
    """Turns an exception within a user's hook into an error that points to the hook."""
    try:
        yield
    except Exception as error:
        if not state.running_hook or isinstance(error, CancelledError):
            raise
        name, hook = Hooks._fields[state.running_hook - 1], hooks[state.running_hook - 1]
        state.running_hook = 0  # or else a second pool with the same state would blame it again
        is_ours = isinstance(error, CascadeError) or error.args == (_NO_NUMBER,)
        deed = error if is_ours else f"raised {type(error).__name__}: {error}"
        # Only an interpreted hook has frames for a debugger to open.
        has_frames = IS_INTERPRETED or is_plain(hook)
        if has_frames:
            line = lines.raising_line(hook, error) or (lines.returning_line(hook) if is_ours else None)
            error.__traceback__ = users_frames(error.__traceback__)
        else:
            line = lines.running_line(hook, int(state.running_line))
        message = f"The {name} hook {described(hook, line)} {deed}.{lines.quoted(hook, line)}"
        raise CascadeError(message) from (error if has_frames and error.__traceback__ else None)


def fingerprint(hooks: Hooks) -> str:
    """Changes whenever the hooks would act differently: compiled code holds every constant and helper that they use."""
    digest = hashlib.sha256()
    for hook in hooks:
        digest.update((f"{hook.__module__}.{hook.__name__};" if is_built_in(hook) else _code_of(hook)).encode())
    return digest.hexdigest()


def is_built_in(function: object) -> bool:
    is_ours = (getattr(function, "__module__", None) or "").startswith("cascade.")
    return is_ours and not (hasattr(function, "own_function") or is_plain(function))


def is_plain(hook: object) -> bool:
    return getattr(hook, "is_plain", False)


def _code_of(hook: Any) -> str:
    """Unique where nothing tells whether the hook has changed: it is interpreted, or it reads a large array."""
    if IS_INTERPRETED or is_plain(hook):
        return uuid.uuid4().hex
    (library,) = (overload.library for overload in hook.overloads.values())
    return uuid.uuid4().hex if library.has_dynamic_globals else _SERIAL_NUMBERS.sub("", library.get_llvm_str())


def _compile_own(function: Callable[..., Any], name: str) -> Any:
    """Afresh, because Numba freezes the values of the variables that a function reads.

    A hook that fails leaves its number in the policy's state.
    """
    signature, number, source = SIGNATURES[name], hook_number(name), getattr(function, "py_func", function)
    inspect.signature(source).bind(*signature.args)
    compiled = source if IS_INTERPRETED else None if is_plain(function) else _compiled_if_possible(source, name)
    hook = compiled or _through_python(source, signature)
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
    wrapper.own_function, wrapper.is_plain = function, compiled is None
    return wrapper


def _compiled_if_possible(function: Callable[..., Any], name: str) -> Any:
    """None for one that needs Python. A misspelt name is a mistake, and no reason to run slowly."""
    signature, reason, line = SIGNATURES[name], "It is not a function.", None
    try:
        if inspect.isfunction(function):
            hook = numba.njit(boundscheck=True, pipeline_class=Interruptible)(function)
            hook.compile(signature.args)
            (returned,) = (compiled.return_type for compiled in hook.nopython_signatures)
            if not hook.typingctx.can_convert(returned, signature.return_type):
                raise _WrongAnswerError(
                    f"It returns {returned}, where the engine takes {_expected(signature.return_type)}."
                )
            return hook
    except (NumbaError, UnsupportedBytecodeError) as error:
        if "NameError" in str(error):
            raise
        reason, line = _first_reason(error), lines.rejected_line(function, error)
    message = (
        f"The {name} hook {described(function, line)} cannot be compiled, so it runs as plain Python, slowly. "
        f"If that is what you want, mark it with cascade.plain_python. {reason}"
    )
    warn_at_users_line(message)
    return None


def _through_python(function: Callable[..., Any], signature: Any) -> Any:
    kind = signature.return_type

    def as_pair(*arguments: Any) -> tuple[float, float]:
        value = function(*arguments)
        pair = (0, 0) if kind == types.none else value if kind == PAIR else (value, 0)
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not (is_pair and all(isinstance(each, numbers.Real | np.bool_) for each in pair)):
            raise CascadeError(f"returned {value!r:.80}, where the engine takes {_expected(kind)}")
        return float(pair[0]), float(pair[1])

    call, from_pair = called_back(as_pair, signature.args), numba.njit(_FROM_PAIR.get(kind, lambda pair: pair[0]))
    return numba.njit(lambda *arguments: from_pair(call(arguments[0], arguments[1], arguments[2], arguments[-1])))


def _expected(kind: Any) -> str:
    if kind == PAIR:
        return "a pair of numbers, such as `return 0, key`"
    return {types.boolean: "True or False", types.none: "nothing"}.get(kind, "a number")
