"""Time and memory from shapes alone. docs/estimating.md describes it."""
