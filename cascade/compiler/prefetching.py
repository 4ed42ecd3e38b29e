"""A hint to the processor that a record will soon be needed. It never changes a result.

A run's state is far larger than the processor's caches, and waiting for memory is most of its time.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cascade.compiler.tables import Record

_FOR_WRITING, _INTO_ALL_LEVELS, _DATA = 1, 3, 1
_CACHE_LINE_BYTES = 64


def _prefetch(typing_context: Any, record: Any) -> tuple[Any, Callable[..., Any]]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        options = [cgutils.int32_t(value) for value in (_FOR_WRITING, _INTO_ALL_LEVELS, _DATA)]
        hint_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * len(options)])
        hint = cgutils.get_or_insert_function(builder.module, hint_type, "llvm.prefetch.p0")
        for offset in (*range(0, record.size, _CACHE_LINE_BYTES), record.size - 1):
            builder.call(hint, [cgutils.pointer_add(builder, arguments[0], offset, cgutils.voidptr_t), *options])
        return context.get_dummy_value()

    return types.none(record), generate


prefetch = cast(Callable[[Record], None], intrinsic(_prefetch))
