"""Many runs at once: on every core or on Dask, each kept in a cache."""
