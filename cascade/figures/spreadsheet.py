"""Tables as CSV that a spreadsheet opens safely."""

import polars as pl


def as_csv(table: pl.DataFrame) -> bytes:
    """Text that would be read as a formula gets a leading apostrophe."""
    return table.with_columns(pl.col(pl.String).str.replace(r"^(\s*[=+\-@]|[\t\r])", "'${1}")).write_csv().encode()
