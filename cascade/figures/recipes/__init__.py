"""A module for each figure, named like its notebook."""
