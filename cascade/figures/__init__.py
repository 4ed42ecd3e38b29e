"""The paper's figures: the runs behind each, its chart, its numbers, and its claims judged."""
