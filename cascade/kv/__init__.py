"""The tiered KV manager. Its functions are compiled, and ordinary Python can call them too.

A request's life: `assign`, `lookup`, `accept_offer` and the staging transfers, `reserve`, `load`, `mark_computed`,
`write_through`, `release`.
"""
