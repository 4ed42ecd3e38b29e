def pytest_collectstart(collector):
    """Progress bars and the compiler's notice go to standard error, and differ from run to run."""
    if collector.path.suffix == ".ipynb":
        collector.skip_compare += ("stderr",)
