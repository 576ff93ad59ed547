"""What a replay or a diff holds does not grow with the steps."""

import tracemalloc

import numpy as np
import pytest

import tpusim


def record(path, steps):
    with tpusim.Simulator(record=path) as sim:
        weights = tpusim.Variable(np.zeros(1024))

        @tpusim.replicate(sim, replicas=2)
        def step(x):
            weights.assign(weights + tpusim.cross_replica_sum(x))
            return tpusim.outside_compilation(np.sin, x * 2, returns=x) + 1

        random = np.random.default_rng(0)
        for _ in range(steps):
            step(random.normal(size=(2, 1024)))
    return path


def peak_bytes(verb, path):
    tracemalloc.start()
    try:
        assert verb(path).ok
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("verb", [tpusim.replay, lambda path: tpusim.diff(path, path)], ids=["replay", "diff"])
def test_arrays_are_forgotten_after_their_last_use(tmp_path, verb):
    short, long = record(tmp_path / "short", 30), record(tmp_path / "long", 230)
    verb(short)
    added_to_the_file = long.stat().st_size - short.stat().st_size
    assert peak_bytes(verb, long) - peak_bytes(verb, short) < added_to_the_file / 20
