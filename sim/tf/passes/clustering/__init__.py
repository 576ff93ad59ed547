"""Choosing which ordinary graph nodes are compiled, and on which core. See docs/clustering.md."""
