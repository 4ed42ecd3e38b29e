"""How large a trace may be, and the errors for one that is faulty or past a limit. The manual lists the limits."""

from cascade.errors import CascadeError

MAX_ROWS = 100_000_000  # empty ones too
MAX_COLUMNS = 10_000
MAX_LINE_CHARACTERS = 16_000_000
MAX_DOCUMENT_CHARACTERS = 500_000_000  # JSON that must be parsed in one piece
MAX_PIPED_BYTES = 1_000_000_000  # and of one file in an archive
MAX_FILES = 100_000
MAX_UNPACKED_BYTES = 50_000_000_000
MAX_EXPANSION = 500  # of compressed text, once it has passed FREE_UNPACKED_BYTES
MAX_ARCHIVE_EXPANSION = 2000  # the block ids of agents' sessions pack several hundred to one
FREE_UNPACKED_BYTES = 200_000_000
MAX_TOKENS = 100_000_000
MAX_BLOCK_IDS = 1_000_000_000
MAX_CLASSES = 10_000
# Much later than this, a float can no longer tell the steps of a simulation apart.
MAX_DURATION_S = 1e9


class TraceError(ValueError):
    """A fault in a file's content. Its message goes after the file's name, which only the caller knows."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line

    def in_file(self, name: object, place: str = "line") -> CascadeError:
        """The error for the user. `place` is the word for what `line` counts."""
        return CascadeError(f"{name} {self}" if self.line is None else f"{name}, {place} {self.line}: {self}")


class ColumnsNotFoundError(TraceError):
    """In delimited text, this may only mean that the header is further down."""


def check_row_count(rows: int) -> None:
    if rows > MAX_ROWS:
        raise TraceError(f"has more than {MAX_ROWS:,} rows, which is the limit. Split it.")
