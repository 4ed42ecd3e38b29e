"""NumPy records, declared as annotated classes so that mypy checks the code that uses them."""

from collections.abc import Callable
from typing import Annotated, Any, Protocol, TypeVar, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cascade.compiler.jit import IS_INTERPRETED

Row = TypeVar("Row", covariant=True)

Int32 = Annotated[int, np.int32]

_FOR_WRITING, _INTO_ALL_LEVELS, _DATA = 1, 3, 1
_CACHE_LINE_BYTES = 64


class Record:
    """Base of the classes that only declare a record's fields."""


class Table(Protocol[Row]):
    """An array of records. `table[i]` refers to the row: assigning to its fields changes the table."""

    def __getitem__(self, index: int | tuple[int, int], /) -> Row: ...
    def __setitem__(self, index: int | tuple[int, int], row: Any, /) -> None: ...
    def __len__(self) -> int: ...


def new_table(record: type[Record], shape: int | tuple[int, int], **columns: Any) -> Any:
    """A `Table` of zeros, but for the given columns."""
    table = np.zeros(shape, (np.record, _dtype(record)))
    for name, values in columns.items():
        table[name] = values
    return table


def numba_type(record: type[Record]) -> Any:
    return numba.typeof(new_table(record, 1)[0])


def _dtype(record: type[Record]) -> np.dtype[np.void]:
    def field_dtype(hint: Any) -> Any:
        if IS_INTERPRETED and hint == Int32:  # Numba widens before it multiplies, and NumPy would overflow
            return np.int64
        if hasattr(hint, "__metadata__"):
            return hint.__metadata__[0]
        return _dtype(hint) if issubclass(hint, Record) else {int: np.int64}.get(hint, hint)

    hints = get_type_hints(record, include_extras=True)
    return np.dtype([(name, field_dtype(hint)) for name, hint in hints.items()], align=True)


def _prefetch(typing_context: Any, record: Any) -> tuple[Any, Callable[..., Any]]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        options = [cgutils.int32_t(value) for value in (_FOR_WRITING, _INTO_ALL_LEVELS, _DATA)]
        hint_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * len(options)])
        hint = cgutils.get_or_insert_function(builder.module, hint_type, "llvm.prefetch.p0")
        for offset in (*range(0, record.size, _CACHE_LINE_BYTES), record.size - 1):
            builder.call(hint, [cgutils.pointer_add(builder, arguments[0], offset, cgutils.voidptr_t), *options])
        return context.get_dummy_value()

    return types.none(record), generate


# A hint to the processor that a record will soon be needed, since waiting for memory is most of a run's time.
prefetch: Callable[[Record], None] = (lambda record: None) if IS_INTERPRETED else intrinsic(_prefetch)
