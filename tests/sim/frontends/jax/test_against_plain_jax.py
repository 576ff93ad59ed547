import os
import subprocess
import sys

import numpy as np
import pytest

import tpusim

pytest.importorskip("jax")
from support import jax_programs


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """In a process of its own, since this one's CPU backend may already have a single device."""
    path = tmp_path_factory.mktemp("plain") / "results.npz"
    subprocess.run(
        [sys.executable, "-P", jax_programs.__file__, path], env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True
    )
    return dict(np.load(path))


@pytest.mark.parametrize(
    ("name", "executor"),
    [*((name, "numpy") for name in jax_programs.PROGRAMS), ("sharded_training_with_remat", "xla")],
)
def test_program_agrees_with_eight_cpu_devices(plain, name, executor):
    with tpusim.simulate_jax("v5e-8", executor=executor, precision="exact") as simulator:
        results = jax_programs.results_of(name)
    expected = [value for key, value in plain.items() if key.partition(".")[0] == name]
    assert simulator.report().status == "ok"
    assert simulator.report().launches > 0
    for got, wanted in zip(results, expected, strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)
