"""A simulation's lifetime: its session on host 0, and the engine that puts it and the cores in processes."""
