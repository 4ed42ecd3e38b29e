"""Cascade: a workbench for SLO-aware LLM serving."""

import lazy_loader

__version__ = "0.1.0"

# The exports are listed in __init__.pyi. Each is imported on first use, so that `import cascade` costs nothing.
__getattr__, __dir__, _exports = lazy_loader.attach_stub(__name__, __file__)

# These two need optional libraries, which `from cascade import *` must not require.
__all__ = [name for name in _exports if name not in ("live", "widgets")]
