"""What recording adds to a run's time, and what a step adds to a recording."""

import statistics
import tempfile
from pathlib import Path

from workloads import train

ROUNDS = 31

with tempfile.TemporaryDirectory() as scratch:
    file = Path(scratch, "run.tpurec")
    train(1, record=file)
    for width in (16, 256):
        ratio = statistics.median(train(100, width=width, record=file) / train(100, width=width) for _ in range(ROUNDS))
        long = file.stat().st_size
        train(10, width=width, record=file)
        added = (long - file.stat().st_size) / 90
        print(f"width {width}: recording takes {ratio:.2f} times the time, and {added:.0f} bytes a step")
