"""Where the shipped files are."""

from pathlib import Path

PACKAGE = Path(__file__).parent
# A wheel carries these inside the package; a checkout keeps them beside it.
_SHIPPED = PACKAGE if (PACKAGE / "data").is_dir() else PACKAGE.parent
DATA = _SHIPPED / "data"
NOTEBOOKS = _SHIPPED / "notebooks"
