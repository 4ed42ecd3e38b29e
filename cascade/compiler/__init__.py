"""How Cascade uses Numba: one decorator and its cache, typed records, and cheap passing of state."""

from cascade.compiler.jit import compiled
from cascade.compiler.prefetching import prefetch
from cascade.compiler.references import by_reference
from cascade.compiler.tables import Int32, Record, Table, new_table, numba_type

__all__ = ["Int32", "Record", "Table", "by_reference", "compiled", "new_table", "numba_type", "prefetch"]
