"""Cascade in a real vLLM: the hook that it loads, and the tools that measure it from outside."""

import lazy_loader

from cascade.live.seams import importing_seams

# The exports are listed in __init__.pyi. Each is imported on first use: a client needs no vLLM, and the scheduler
# no LMCache.
_import_export, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = importing_seams()(_import_export)
