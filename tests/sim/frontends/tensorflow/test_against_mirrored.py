"""Whole programs give what MirroredStrategy gives on eight CPU devices."""

import os
import subprocess
import sys

import numpy as np
import pytest

from support.paths import TESTS

pytest.importorskip("tensorflow")
from support import strategy_programs


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    """Eight CPU devices can only be set up before TensorFlow starts, so the oracle has a process of its own."""
    path = tmp_path_factory.mktemp("mirrored") / "results.npz"
    environment = {**os.environ, "PYTHONPATH": str(TESTS)}
    with subprocess.Popen([sys.executable, "-m", strategy_programs.__name__, path], env=environment) as process:

        def result(name):
            assert process.wait() == 0
            with np.load(path) as results:
                return results[name]

        yield result


@pytest.mark.parametrize("name", strategy_programs.PROGRAMS)
def test_values(name, mirrored, simulator, strategy):
    values = strategy_programs.run(name, strategy)
    np.testing.assert_allclose(values, mirrored(name), rtol=1e-3, atol=1e-4, equal_nan=False)
    assert simulator.report().ok
    assert simulator.report().flops > 0
