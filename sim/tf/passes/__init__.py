"""Pure passes that split a graph between the host and the cores. See docs/passes.md."""
