"""Looking for an order of host events that hangs a program or changes its result."""
