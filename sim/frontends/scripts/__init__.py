"""Running a Python script as `python` would, on a slice."""
