import os
import subprocess
import sys

import pytest

import tpusim
from support.generated import digests, run_generated
from support.paths import TESTS


def test_generated_programs_give_one_digest_under_another_hash_seed():
    ours = digests(range(25))
    code = "from support.generated import digests; print(digests(range(25)))"
    environment = os.environ | {"PYTHONHASHSEED": "12345", "PYTHONPATH": str(TESTS)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == str(ours)
    assert len(set(ours)) == 25


@pytest.mark.parametrize("seed", range(25, 45))
def test_a_generated_program_replays(seed, tmp_path):
    report = run_generated(seed, record=tmp_path / "run.tpurec")
    again = tpusim.replay(tmp_path / "run.tpurec")
    assert (again.status, again.digest, again.timing_digest) == ("ok", report.digest, report.timing_digest)
