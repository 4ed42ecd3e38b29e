import os

import pytest


def pytest_collectstart(collector):
    if collector.path.suffix == ".ipynb":
        # Progress bars and the compiler's notice go to standard error, and differ from run to run.
        collector.skip_compare += ("stderr",)
        # Pictures depend on the machine's fonts. Each comes with a digest of its data, which is compared instead.
        collector.skip_compare += ("image/svg+xml",)
        collector.sanitize_patterns[r"data:image/[\w+]+;base64,[\w+/=]+"] = "PIXELS"


def pytest_runtest_setup(item):
    if item.path.name == "validation.ipynb" and not os.environ.get("CASCADE_REFERENCE_DATA"):
        pytest.skip("its saved outputs include runs in $CASCADE_REFERENCE_DATA, which is unset")
