"""What every later release owes to recordings of format 1. These files are never rewritten."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import tpusim
from tpusim.devices.core import collectives
from tpusim.devices.executors import xla
from tpusim.recording import container

FOLDER = Path(__file__).parent / "format_1"


@pytest.mark.parametrize(
    ("name", "status", "launches"),
    [
        ("deadlock", "deadlock", 2),
        ("feeds", "ok", 1),
        pytest.param("jax_callbacks", "ok", 4, marks=pytest.mark.skipif(not find_spec("jax"), reason="it used XLA")),
        ("killed", "ok", 3),
        ("restart", "ok", 26),
        ("two_cores", "ok", 1),
    ],
)
def test_it_replays(name, status, launches):
    """Floats may round differently on this CPU and NumPy, and then the file may keep too little to vouch for them."""
    path = FOLDER / f"{name}.tpurec"
    exact, report = tpusim.replay(path), tpusim.replay(path, tolerance=1e-2)
    assert exact.status in (status, "diverged"), exact
    assert report.status == status or (report.status, exact.status) == ("unverified", "diverged"), report
    assert report.launches == launches


@pytest.mark.skipif(bool(find_spec("jax")), reason="XLA would replay it")
def test_without_jax_it_replays_every_launch_on_numpy():
    report = tpusim.replay(FOLDER / "jax_callbacks.tpurec")
    assert report.status in ("ok", "unverified"), report
    assert (report.launches, report.executors) == (4, ("numpy",))
    assert "other_executor" in {each.kind for each in report.findings}


def test_where_bits_differ_it_cannot_vouch_for_the_values(monkeypatch):
    reduce = collectives._reduce
    monkeypatch.setattr(collectives, "_reduce", lambda *arguments: reduce(*arguments) * np.float32(1.00001))
    report = tpusim.replay(FOLDER / "restart.tpurec", tolerance=1e-2)
    assert (report.status, report.exit_code, report.launches) == ("unverified", 1, 26)
    assert "record it again with this release" in report.findings[0].message


def test_its_hashes_and_digests_are_still_worked_out_the_same_way():
    report = tpusim.replay(FOLDER / "integers.tpurec")
    assert (report.status, report.launches) == ("ok", 18), report


def test_it_still_serves_as_the_golden_of_its_program(tmp_path):
    tpusim.run(FOLDER / "integers.py", record=tmp_path / "today.tpurec", executor="numpy")
    for tolerance in (0, 1e-3):
        report = tpusim.diff(FOLDER / "integers.tpurec", tmp_path / "today.tpurec", tolerance=tolerance)
        assert report.ok, report


def test_its_convolutions_still_sum_in_the_order_that_xla_picks(tmp_path, monkeypatch):
    """The bits depend on the CPU, so this one is recorded here, with convolutions as that release compiled them."""
    jax = pytest.importorskip("jax")
    rng, path, export = np.random.default_rng(0), tmp_path / "gradient.tpurec", xla.export_kernel
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((32, 32, 13, 13), (64, 32, 3, 3)))
    gradient = jax.jit(jax.grad(lambda w, x: (jax.lax.conv(x, w, (1, 1), "VALID") ** 2).sum()))
    with monkeypatch.context() as patch, tpusim.simulate_jax("v5e-1", executor="xla", record=path):
        patch.setattr(xla, "export_kernel", lambda computation, _: export(computation, False))
        gradient(w, x).block_until_ready()
    assert tpusim.replay(path).status == "diverged"
    data = path.read_bytes()
    head = container.head(len(data), version=1)
    path.write_bytes(head + data[len(head) :])
    assert tpusim.replay(path).status == "ok"
