"""Writing HLO an instruction at a time."""
