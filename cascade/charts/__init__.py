"""Charts and tables of results, capacity plans and traces. The charts are Altair's, and can be changed as such."""

import lazy_loader

# The exports are listed in __init__.pyi, and imported on first use: printing a table must not wait for Altair.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
