"""How Cascade uses Numba: one decorator and its cache, typed records, and cheap passing of state."""

from cascade.compiler.jit import IS_INTERPRETED, compile_for, compiled, compiled_without_gil, inlined
from cascade.compiler.methods import CalledBack, compiled_methods, public_methods
from cascade.compiler.references import by_reference
from cascade.compiler.tables import Int32, Record, Table, new_table, numba_type, prefetch

__all__ = [
    "IS_INTERPRETED",
    "CalledBack",
    "Int32",
    "Record",
    "Table",
    "by_reference",
    "compile_for",
    "compiled",
    "compiled_methods",
    "compiled_without_gil",
    "inlined",
    "new_table",
    "numba_type",
    "prefetch",
    "public_methods",
]
