"""Workloads: readers for recorded traces, and synthetic traces in place of the paper's."""
