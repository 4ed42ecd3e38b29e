"""Two ways to give compiled code an object with methods: compile them too, or have it call back into Python."""

import ctypes
import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast, get_type_hints

from numba import types
from numba.extending import overload_method

from cascade.compiler.jit import OPTIONS
from cascade.compiler.references import by_reference

Value = TypeVar("Value")

_C_TYPES: dict[type, Any] = {int: ctypes.c_int64, float: ctypes.c_double, bool: ctypes.c_bool, type(None): None}


def compiled_methods(kind: type[Value]) -> type[Value]:
    """Let compiled code call the public methods of a named tuple."""

    def register(name: str, method: Callable[..., Any]) -> None:
        def implementation(owner: Any, *arguments: Any) -> Any:
            return method if owner.instance_class is kind else None

        implementation.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
        overload_method(types.BaseNamedTuple, name, jit_options={**OPTIONS, "no_cfunc_wrapper": True})(implementation)

    for name, method in public_methods(kind).items():
        register(name, method)
    return kind


class CalledBack(Generic[Value]):
    """A Python object's methods, for compiled code. They take and return plain numbers, and a call costs a microsecond.

    `pointers` is a named tuple with a field for each method.
    """

    def __init__(self, owner: Value, pointers: type) -> None:
        self._failure: BaseException | None = None
        fields = cast(Any, pointers)._fields
        self.methods = cast(Value, by_reference(pointers(*(self._pointer(getattr(owner, name)) for name in fields))))

    def raise_any_failure(self) -> None:
        """An exception cannot pass through compiled code. It is kept for this, and till then every method returns 0."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _pointer(self, method: Callable[..., Any]) -> Any:
        def guarded(*arguments: Any) -> Any:
            try:
                return 0 if self._failure else method(*arguments)
            except BaseException as error:
                self._failure = error
                return 0

        *takes, returns = (_C_TYPES[hint] for hint in get_type_hints(method).values())
        return ctypes.CFUNCTYPE(returns, *takes)(guarded)


def public_methods(kind: type) -> dict[str, Callable[..., Any]]:
    return {name: value for name, value in vars(kind).items() if inspect.isfunction(value) and not name.startswith("_")}
