"""What a script drops is freed, on the host and on the cores."""

import gc
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import tpusim

TABLE_BYTES = 4 << 20


def run_and_drop(sim, number):
    table = np.arange(TABLE_BYTES // 4, dtype=np.float32) + number
    step = tpusim.replicate(sim, replicas=1)(
        lambda x: tpusim.outside_compilation(np.abs, (x * table).max(), returns=np.float32(0)) + 1
    )
    assert step(np.ones(1)) == table[-1] + 1


def jit_and_drop(sim, number):
    import jax

    table = np.arange(TABLE_BYTES // 4, dtype=np.float32) + number
    assert jax.jit(lambda x: (x * table).max())(np.float32(1)) == table[-1]
    jax.clear_caches()


def growth(sim, work, held_bytes):
    held = []
    for number in range(12):
        work(sim, number)
        gc.collect()
        held.append(held_bytes())
    return held[-1] - held[3]


@pytest.fixture
def traced_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_scenario_s_steps(tmp_path, traced_bytes, is_recorded):
    with tpusim.Simulator(executor="numpy", record=tmp_path / "run.tpurec" if is_recorded else None) as sim:
        assert growth(sim, run_and_drop, traced_bytes) < TABLE_BYTES
    if is_recorded:
        assert tpusim.replay(tmp_path / "run.tpurec").digest == sim.report().digest


def test_jax_s_functions(traced_bytes):
    pytest.importorskip("jax")
    with tpusim.simulate_jax(executor="numpy") as sim:
        assert growth(sim, jit_and_drop, traced_bytes) < TABLE_BYTES


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")
@pytest.mark.usefixtures("ray_instance")
def test_on_a_core_s_actor():
    def anonymous_bytes():
        (core,) = (device for device in sim.report().devices if device.kind == "core")
        return int(Path(f"/proc/{core.pid}/status").read_text().partition("RssAnon:")[2].split()[0]) << 10

    with tpusim.Simulator(executor="numpy", engine="ray") as sim:
        assert growth(sim, run_and_drop, anonymous_bytes) < 4 * TABLE_BYTES


def test_a_dropped_variable_leaves_hbm_and_a_kept_one_stays():
    def count_with_new_weights():
        weights = tpusim.Variable(np.zeros((256, 256)))

        @tpusim.replicate(sim, replicas=2)
        def step():
            weights.assign(weights + 1)
            kept.assign(kept + 1)

        step()

    with tpusim.Simulator() as sim:
        kept, peaks = tpusim.Variable(np.arange(4.0)), []
        for _ in range(4):
            count_with_new_weights()
            gc.collect()
            peaks.append(sim.report().memory["peak_bytes"])
        assert peaks == peaks[:1] * 4
        np.testing.assert_array_equal(kept.numpy(1), np.arange(4.0) + 4)
