"""The host's part of a graph, run as tasks of the machine."""
