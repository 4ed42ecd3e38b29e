"""Passing a named tuple as one pointer.

Numba copies a tuple at every call, seven words for each array in it. For the engine's state that took more
time than the simulation. A reference reads just like the tuple, so functions need not know which they have.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    models,
    register_model,
    unbox,
)

from cascade.compiler.jit import IS_INTERPRETED, compiled

Value = TypeVar("Value")

_MOST_BYTES = 256  # of one field that is not itself a tuple


def by_reference(state: Value) -> Value:
    """The named tuple, as a handle that Python passes to a compiled function in a microsecond."""
    return state if IS_INTERPRETED else cast(Value, _Handle(state))


class _Handle:
    """Keeps the tuple alive beside Numba's copy of it, whose arrays and records are views of the same memory."""

    def __init__(self, state: Any) -> None:
        kind = numba.typeof(state)
        self._state, self._copy = state, np.zeros(_MOST_BYTES * _leaves(state), np.uint8)
        self.address, self._numba_type_ = self._copy.ctypes.data, _Reference(kind)
        cast(Any, copy_to).compile((numba.int64, kind))(self.address, state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)


def _leaves(value: object) -> int:
    return sum(map(_leaves, value)) if isinstance(value, tuple) else 1


class _Reference(types.Type):  # type: ignore[misc]
    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"{target.instance_class.__name__}Reference")

    @property
    def key(self) -> Any:
        return self.target

    def field_type(self, name: str) -> Any:
        field = self.target[self.target.fields.index(name)]
        return _Reference(field) if isinstance(field, types.BaseNamedTuple) else field


class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, reference: _Reference) -> None:
        super().__init__(manager, reference, manager.lookup(reference.target).get_value_type().as_pointer())


class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = _Reference

    def generic_resolve(self, reference: _Reference, name: str) -> Any:
        return reference.field_type(name) if name in reference.target.fields else None


def _read_field(context: Any, builder: Any, reference: _Reference, pointer: Any, name: str) -> Any:
    address = cgutils.gep_inbounds(builder, pointer, 0, reference.target.fields.index(name))
    return address if isinstance(reference.field_type(name), _Reference) else builder.load(address)


def _read_handle(reference: _Reference, handle: Any, python: Any) -> Any:
    address = python.pyapi.object_getattr_string(handle, "address")
    pointer = python.builder.bitcast(python.pyapi.long_as_voidptr(address), python.context.get_value_type(reference))
    python.pyapi.decref(address)
    return NativeValue(pointer)


@intrinsic  # type: ignore[untyped-decorator]
def _store(typing_context: Any, address: Any, value: Any) -> tuple[Any, Callable[..., Any]]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[1], builder.inttoptr(arguments[0], arguments[1].type.as_pointer()))
        return context.get_dummy_value()

    return types.none(address, value), generate


@compiled
def copy_to(address: int, state: Any) -> None:
    _store(address, state)


register_model(_Reference)(_PointerModel)
infer_getattr(_Fields)
lower_getattr_generic(_Reference)(_read_field)
unbox(_Reference)(_read_handle)
