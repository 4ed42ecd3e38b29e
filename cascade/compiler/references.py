"""Passing a named tuple as one pointer.

Numba copies a tuple at every call, seven words for each array in it. For the engine's state that took more
time than the simulation. A reference reads just like the tuple, so functions need not know which they have.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model

Value = TypeVar("Value")


class _Identity(Protocol):
    def __call__(self, value: Value, /) -> Value: ...


class TupleReference(types.Type):  # type: ignore[misc]
    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"{target.instance_class.__name__}Reference")

    @property
    def key(self) -> Any:
        return self.target

    def field_type(self, name: str) -> Any:
        field = self.target[self.target.fields.index(name)]
        return TupleReference(field) if isinstance(field, types.BaseNamedTuple) else field


class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, reference: TupleReference) -> None:
        super().__init__(manager, reference, manager.lookup(reference.target).get_value_type().as_pointer())


class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = TupleReference

    def generic_resolve(self, reference: TupleReference, name: str) -> Any:
        return reference.field_type(name) if name in reference.target.fields else None


def _read_field(context: Any, builder: Any, reference: TupleReference, pointer: Any, name: str) -> Any:
    address = cgutils.gep_inbounds(builder, pointer, 0, reference.target.fields.index(name))
    return address if isinstance(reference.field_type(name), TupleReference) else builder.load(address)


def _take_reference(typing_context: Any, target: Any) -> tuple[Any, Callable[..., Any]]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once_value(builder, arguments[0])

    return TupleReference(target)(target), generate


register_model(TupleReference)(_PointerModel)
infer_getattr(_Fields)
lower_getattr_generic(TupleReference)(_read_field)

# For compiled code only. The reference lasts until the function that took it returns.
by_reference = cast(_Identity, intrinsic(_take_reference))
