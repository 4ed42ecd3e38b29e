"""Notebooks to reports: a page for each, and an index with the scorecard."""
