"""The host's side of a slice: it submits launches, carries messages and keeps simulated time."""
