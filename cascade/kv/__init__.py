"""The tiered KV manager. Its functions are compiled, and ordinary Python can call them too.

A request's life: `index.assign`, `index.lookup`, `restore.accept_offer` and the staging hops, `hbm.reserve`,
`restore.load`, `hbm.mark_computed`, `pool.write_through`, `hbm.release`.
"""
