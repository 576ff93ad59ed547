"""What every later release owes to recordings of format 1. These files are never rewritten."""

from pathlib import Path

import pytest

import tpusim

FOLDER = Path(__file__).parent / "format_1"


@pytest.mark.parametrize(
    ("name", "status", "launches"),
    [
        ("deadlock", "deadlock", 2),
        ("feeds", "ok", 1),
        ("jax_callbacks", "ok", 4),
        ("killed", "ok", 3),
        ("restart", "ok", 26),
        ("two_cores", "ok", 1),
    ],
)
def test_it_replays(name, status, launches):
    """Floats may round differently on this CPU and NumPy, and then the file keeps too little to vouch for them."""
    path = FOLDER / f"{name}.tpurec"
    exact, report = tpusim.replay(path), tpusim.replay(path, tolerance=1e-2)
    assert exact.status in (status, "diverged"), exact
    expected = "unverified" if (status, exact.status) == ("ok", "diverged") else status
    assert (report.status, report.launches) == (expected, launches), report


def test_its_hashes_and_digests_are_still_worked_out_the_same_way():
    report = tpusim.replay(FOLDER / "integers.tpurec")
    assert (report.status, report.launches) == ("ok", 18), report


def test_it_still_serves_as_the_golden_of_its_program(tmp_path):
    tpusim.run(FOLDER / "integers.py", record=tmp_path / "today.tpurec", executor="numpy")
    report = tpusim.diff(FOLDER / "integers.tpurec", tmp_path / "today.tpurec")
    assert report.ok, report
