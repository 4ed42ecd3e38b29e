"""Workloads: readers for recorded traces, and synthetic stand-ins for the paper's."""
