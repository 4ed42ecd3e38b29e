import os
from functools import partial

import pytest

_SHARED_KERNEL = pytest.StashKey()


def pytest_collectstart(collector):
    if collector.path.suffix == ".ipynb":
        # Progress bars and the compiler's notice go to standard error, and differ from run to run.
        collector.skip_compare += ("stderr",)
        # Pictures depend on the machine's fonts. Each comes with a digest of its data, which is compared instead.
        collector.skip_compare += ("image/svg+xml",)
        collector.sanitize_patterns[r"data:image/[\w+]+;base64,[\w+/=]+"] = "PIXELS"
        if collector.path.parent.name in ("figures", "studies"):
            collector.setup, collector.teardown = partial(_share_kernel, collector), lambda: None


def pytest_runtest_setup(item):
    if item.path.name == "validation.ipynb" and not os.environ.get("CASCADE_REFERENCE_DATA"):
        pytest.skip("its saved outputs include runs in $CASCADE_REFERENCE_DATA, which is unset")


def _share_kernel(notebook):
    """Most figures find their runs in the cache, so a kernel of their own would be most of their time."""
    kernel = notebook.config.stash.get(_SHARED_KERNEL, None)
    if kernel and kernel.is_alive():
        kernel.await_reply(kernel.execute_cell_input("%reset -f"))
        notebook.kernel = kernel
    else:
        type(notebook).setup(notebook)
        notebook.config.stash[_SHARED_KERNEL] = notebook.kernel
        notebook.config.add_cleanup(partial(type(notebook).teardown, notebook))
