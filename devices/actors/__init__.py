"""Cores and hosts as Ray actors, and host 0's handle on them."""
