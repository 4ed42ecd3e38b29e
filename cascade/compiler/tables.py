"""NumPy records, declared as annotated classes so that mypy checks the code that uses them."""

from typing import Annotated, Any, Protocol, TypeVar, get_type_hints

import numba
import numpy as np

Row = TypeVar("Row", covariant=True)

Int32 = Annotated[int, np.int32]


class Record:
    """Base of the classes that only declare a record's fields."""


class Table(Protocol[Row]):
    """An array of records. `table[i]` refers to the row: assigning to its fields changes the table."""

    def __getitem__(self, index: int | tuple[int, int], /) -> Row: ...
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
        if hasattr(hint, "__metadata__"):
            return hint.__metadata__[0]
        return _dtype(hint) if issubclass(hint, Record) else {int: np.int64}.get(hint, hint)

    hints = get_type_hints(record, include_extras=True)
    return np.dtype([(name, field_dtype(hint)) for name, hint in hints.items()], align=True)
