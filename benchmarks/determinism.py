"""Digests of 1,000 generated programs under two hash seeds, and of a sample across engines and packings."""

import os
import subprocess
import sys
from pathlib import Path

from tpusim.runtime.engines.ray_instance import INSTANCE

PROGRAMS, SAMPLE = 1000, 8
TESTS = str(Path(__file__).resolve().parents[1] / "tests")
sys.path.append(TESTS)
from support.generated import digests  # noqa: E402

code = f"from support.generated import digests; print(*digests(range({PROGRAMS})), sep='\\n')"
environments = (os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": TESTS} for seed in ("1", "2"))
processes = [subprocess.Popen([sys.executable, "-c", code], env=each, stdout=subprocess.PIPE) for each in environments]
first, second = (process.communicate()[0].splitlines() for process in processes)
alike = sum(a == b for a, b in zip(first, second, strict=True))
print(f"{alike} of {PROGRAMS} programs agree under two hash seeds; {len(set(first))} distinct digests")

local = digests(range(SAMPLE))
with INSTANCE.use():
    for packing in (1, 3):
        on_ray = digests(range(SAMPLE), engine="ray", cores_per_actor=packing)
        alike = sum(a == b for a, b in zip(local, on_ray, strict=True))
        print(f"{alike} of {SAMPLE} agree with the local engine on Ray, at {packing} cores per actor")
