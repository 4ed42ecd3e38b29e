"""Where compiled code comes back to Python in mid-run: for a hook that is plain Python, and to be interrupted."""

import ctypes
import itertools
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from numba import types
from numba.core import cgutils, compiler, compiler_machinery, ir, typed_passes
from numba.extending import intrinsic

from cascade.records import PolicyState
from cascade.scheduler.lines import NoteLines

_ROUNDS_BETWEEN_LOOKS = 2**16  # of a hook's loops
_LOOK = 0  # in the place of a function's key


class _Run(threading.local):
    """This thread's."""

    states: tuple[Any, ...] = ()
    look: Callable[[], object] | None = None
    failure: BaseException | None = None
    is_in_python = False
    is_ctrl_c_waiting = False


class _PlainRecord(np.record):  # type: ignore[misc]
    """Its numbers are Python's, which do not overflow."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        return value.item() if isinstance(value, np.number | np.bool_) else value


_run = _Run()
_keys = itertools.count(_LOOK + 1)
_functions: dict[int, Callable[..., tuple[float, float]]] = {}


@contextmanager
def calling_back(*states: PolicyState, look: Callable[[], object]) -> Iterator[None]:
    """Around compiled code that runs hooks with these states. `look` is called in long loops, and raises to stop."""
    outer = vars(_run).copy()
    _run.states, _run.look, _run.failure = states, look, None
    try:
        yield
    except Exception:
        if _run.failure:
            raise _run.failure from _run.failure.__cause__
        raise
    finally:
        vars(_run).clear()
        vars(_run).update(outer)


@contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """One that came while Numba unpacked the arguments would turn into some other exception."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return

    def note(number: int, frame: object) -> None:
        if _run.is_in_python:
            raise KeyboardInterrupt
        _run.is_ctrl_c_waiting = True

    handler = signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        was_pressed, _run.is_ctrl_c_waiting = _run.is_ctrl_c_waiting, False
        if was_pressed:
            signal.raise_signal(signal.SIGINT)


def called_back(function: Callable[..., tuple[float, float]], arguments: tuple[Any, ...]) -> Any:
    """A compiled function of four arguments, which calls this one with the first `len(arguments)` of them.

    It is given copies of the small records, so that it may keep them, and its changes to the request are copied back.
    """
    key = next(_keys)

    def call(request: int, instance: int, state: int, more: int, seconds: float) -> tuple[float, float]:
        records = [_copy_of(*each) for each in zip((request, instance), arguments, strict=False)]
        (table,) = {id(each.base): each.base for each in _run.states if each.base.ctypes.data == state}.values()
        tables = [*records, table.view(_dtype(arguments[2])), *(_copy_of(more, kind) for kind in arguments[3:] if more)]
        answer = function(*(each[0] for each in tables), *[seconds] * (len(arguments) - len(tables)))
        ctypes.memmove(request, records[0].ctypes.data, records[0].nbytes)
        return answer

    @numba.njit  # type: ignore[untyped-decorator]
    def from_compiled(request: Any, instance: Any, state: Any, more: Any) -> tuple[float, float]:
        answer: tuple[float, float] = _ask(
            key, _address(request), _address(instance), _address(state), _address(more), _seconds(more)
        )
        return answer

    _functions[key] = call
    weakref.finalize(from_compiled, _functions.pop, key)
    return from_compiled


class Interruptible(compiler.CompilerBase):  # type: ignore[misc]
    """Compiles a hook so that its loops now and then look whether the run is to stop, and it notes each line."""

    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes = [each for each, _ in pipeline.passes]
        pipeline.add_pass_after(_LookInLoops, passes[passes.index(typed_passes.NopythonTypeInference) - 1])
        pipeline.add_pass_after(NoteLines, _LookInLoops)
        pipeline.finalize()
        return [pipeline]


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _LookInLoops(compiler_machinery.FunctionPass):  # type: ignore[misc]
    _name = "cascade_look_in_loops"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for label, block in state.func_ir.blocks.items():
            # However the blocks are numbered, every loop has such a jump.
            if any(target <= label for target in block.terminator.get_targets()):
                place = block.terminator.loc
                look, answer = (block.scope.make_temp(place) for _ in range(2))
                block.insert_before_terminator(ir.Assign(ir.Global("look", _look_at_times, place), look, place))
                block.insert_before_terminator(ir.Assign(ir.Expr.call(look, (), (), place), answer, place))
        return True


@cache
def _dtype(kind: Any) -> np.dtype[Any]:
    return np.dtype((_PlainRecord, kind.dtype))


def _copy_of(address: int, kind: Any) -> Any:
    return np.frombuffer(bytearray(ctypes.string_at(address, kind.size)), _dtype(kind))


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5, ctypes.c_double, ctypes.POINTER(ctypes.c_double))  # type: ignore[untyped-decorator]
def _answer(key: int, request: int, instance: int, state: int, more: int, seconds: float, answer: Any) -> None:
    """An exception cannot pass through compiled code, so it is kept, and the answer is left unfinished."""
    try:
        _run.is_in_python = True
        if _run.is_ctrl_c_waiting:
            raise KeyboardInterrupt
        if key != _LOOK:
            answer[0], answer[1] = _functions[key](request, instance, state, more, seconds)
        elif _run.look:
            _run.look()
        answer[2], _run.is_in_python = True, False
    except BaseException as error:
        _run.is_in_python, _run.failure = False, error


# By name, since an address in a hook's code would keep its runs out of the cache.
llvmlite.binding.add_symbol("cascade_answer", ctypes.cast(_answer, ctypes.c_void_p).value)
_answer_by_name = types.ExternalFunction("cascade_answer", types.void(*[types.int64] * 5, types.float64, types.uintp))


@numba.njit  # type: ignore[untyped-decorator]
def _ask(key: int, request: int, instance: int, state: int, more: int, seconds: float) -> tuple[float, float]:
    answer = np.zeros(3)
    _answer_by_name(key, request, instance, state, more, seconds, answer.ctypes.data)
    if not answer[2]:
        raise RuntimeError("was interrupted")
    return answer[0], answer[1]


@numba.njit  # type: ignore[untyped-decorator]
def _look_at_times() -> None:
    if _count_round() % _ROUNDS_BETWEEN_LOOKS == 0:
        _ask(_LOOK, 0, 0, 0, 0, 0.0)


@intrinsic  # type: ignore[untyped-decorator]
def _count_round(typing_context: Any) -> tuple[Any, Callable[..., Any]]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rounds = cgutils.add_global_variable(builder.module, cgutils.intp_t, "cascade_rounds")
        rounds.linkage, rounds.initializer = "internal", cgutils.intp_t(0)
        count = builder.add(builder.load(rounds), cgutils.intp_t(1))
        builder.store(count, rounds)
        return count

    return types.intp(), generate


@intrinsic  # type: ignore[untyped-decorator]
def _address(typing_context: Any, value: Any = None) -> tuple[Any, Callable[..., Any]]:
    """Of a record; or else 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], cgutils.intp_t) if isinstance(value, types.Record) else cgutils.intp_t(0)

    return types.intp(value), generate


@intrinsic  # type: ignore[untyped-decorator]
def _seconds(typing_context: Any, value: Any = None) -> tuple[Any, Callable[..., Any]]:
    """The value, if it is a number; or else 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return arguments[0] if value == types.float64 else context.get_constant(types.float64, 0.0)

    return types.float64(value), generate
