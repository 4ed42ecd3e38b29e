"""Where the shipped files are, and where Cascade keeps what it can make again."""

import os
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).parent
# A wheel carries these inside the package; a checkout keeps them beside it.
_SHIPPED = PACKAGE if (PACKAGE / "data").is_dir() else PACKAGE.parent
DATA = _SHIPPED / "data"
NOTEBOOKS = _SHIPPED / "notebooks"


def cache_root() -> Path:
    return Path(os.environ.get("CASCADE_CACHE_DIR") or platformdirs.user_cache_dir("cascade")).expanduser()
