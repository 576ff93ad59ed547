"""XLA's shape rules. opcodes.py says which rule each opcode has, and `rule.py` what a rule is."""
