"""One TPU core, and what a host says to it."""
