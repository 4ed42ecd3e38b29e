"""Asking questions of the simulator: simulate, compare, sweep, capacity, validate and explain."""
