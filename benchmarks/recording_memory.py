"""The peak memory of `replay` and `diff` for 10,000 steps, against that for 1,000."""

import tempfile
from pathlib import Path

from workloads import measure, train

with tempfile.TemporaryDirectory() as scratch:
    short, long = Path(scratch, "short.tpurec"), Path(scratch, "long.tpurec")
    train(1_000, width=16, record=short)
    train(10_000, width=16, record=long)
    for verb, files in (("replay", 1), ("diff", 2)):
        few, many = (measure(["-m", "tpusim", verb, *[path] * files]).peak_bytes for path in (short, long))
        print(f"{verb}: {many / 1e6:.0f} MB, which is {many / few:.2f} times as much (at most 2)")
