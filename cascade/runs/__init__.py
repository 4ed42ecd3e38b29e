"""Questions that take one run or many: simulate, compare, sweep, capacity, validate and explain."""
