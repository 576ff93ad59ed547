"""A tolerance passes rounding and nothing else, though a recording keeps only a sketch of most arrays.

The oracle is the arrays themselves: each test knows what it changed, and by how much.
"""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpusim
from support.programs import messages, script
from tpusim.devices.hlo.sketches import sketch
from tpusim.devices.hlo.types import ArrayType
from tpusim.recording.samples import Difference, Sample, compare

SIZES = (5, 64, 4096, 4097, 30_000)


def verdict(old, new, tolerance=1e-3):
    found = compare(Sample(ArrayType.of(old), sketch=sketch(old)), Sample.of(new), tolerance)
    return "differs" if isinstance(found, Difference) else "same" if found else "unsure"


def normal(size, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=size).astype(dtype)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def swapped(array):
    ends = [array.argmin(), array.argmax()]
    return changed(array, ends, array[ends[::-1]])


MISTAKES = {
    "scaled": lambda x: x * 500,
    "a hundredth larger": lambda x: x * np.float32(1.01),
    "negated": np.negative,
    "reversed": np.flip,
    "shifted by one place": lambda x: np.roll(x, 1),
    "two swapped": swapped,
    "zeroed": np.zeros_like,
    "one off": lambda x: changed(x, -1, x[-1] + 1),
    "one NaN": lambda x: changed(x, x.size // 2, np.nan),
    "one infinity": lambda x: changed(x, 1, np.inf),
}


def test_large_values_do_not_hide_the_small_ones_beside_them():
    pair = np.float32([1e6, -0.5])
    assert isinstance(compare(Sample.of(pair), Sample.of(pair * np.float32([1, 500])), 1e-3), Difference)
    small, large = normal(4096) * np.float32(1e-5), normal(4096, seed=1)
    assert verdict(np.append(large, small), np.append(large, small * 500)) == "differs"
    assert verdict(np.append(large, small), np.append(large, small) * np.float32(1.0001)) == "same"


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_shows(mistake, size):
    for seed in range(20):
        array = normal(size, seed)
        assert verdict(array, MISTAKES[mistake](array)) == "differs"


@given(st.sampled_from(SIZES), st.integers(0, 1 << 30), st.sampled_from([1e-5, 1e-3, 0.1]), st.integers(-30, 30))
def test_errors_within_the_tolerance_pass_at_any_scale(size, seed, tolerance, exponent):
    array = normal(size, seed) * np.float32(10.0**exponent)
    errors = np.random.default_rng(seed + 1).uniform(-tolerance, tolerance, size)
    assert verdict(array, (array * (1 + errors)).astype(np.float32), tolerance) == "same"
    assert verdict(array, array * np.float32(1 + 0.9 * tolerance), tolerance) == "same"


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_the_ends_of_float64_are_checked(scale):
    array = normal(100, dtype=np.float64) * scale
    assert (verdict(array, array * (1 + 1e-6)), verdict(array, np.flip(array))) == ("same", "differs")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e4m3fn, np.complex64])
def test_other_floats_are_checked(dtype):
    array = normal(100).astype(dtype)
    assert (verdict(array, array.copy()), verdict(array, np.flip(array))) == ("same", "differs")


def test_an_imaginary_part_counts():
    array = normal(100) + 1j * normal(100, 1)
    assert verdict(array, array.conj()) == "differs"


def test_values_beside_non_finite_ones_are_checked_and_so_are_their_places():
    array = changed(normal(100), [3, 7], [np.nan, -np.inf])
    assert verdict(array, array * np.float32(1.00001)) == "same"
    for other in (array * 2, changed(array, [3, 4], [array[4], np.nan]), changed(array, 7, np.inf)):
        assert verdict(array, other) == "differs"


def test_integers_are_never_rounded():
    array = np.arange(10**6, 10**6 + 100, dtype=np.int32)
    assert (verdict(array, array.copy(), 0.1), verdict(array, changed(array, 5, 10**6), 0.1)) == ("same", "differs")


def test_a_tolerance_finer_than_a_sketch_proves_nothing():
    array = normal(100, dtype=np.float64)
    assert verdict(array, array * (1 + 1e-9), 1e-12) == "unsure"


TRAINING = """
    with tpusim.Simulator() as sim:
        weights = tpusim.Variable(np.linspace(1, 2, {size}))

        @tpusim.replicate(sim, replicas=2)
        def step(n):
            updated = weights * {rate}
            weights.assign(np.where(n == 21, {at_step_21}, updated))

        for n in range(1, 24):
            step(np.full(2, n, np.int32))
"""


def record(folder, name, size, rate=1.01, at_step_21="updated"):
    source = script(folder, TRAINING.format(size=size, rate=rate, at_step_21=at_step_21), f"{name}.py")
    assert tpusim.run(source, record=folder / f"{name}.tpurec").ok
    return folder / f"{name}.tpurec"


@pytest.mark.parametrize("size", [64, 100_000])
@pytest.mark.parametrize("wrong", ["updated * np.nan", "updated * 500", "np.flip(updated)"])
def test_weights_that_never_leave_the_cores_are_checked_at_every_step(tmp_path, wrong, size):
    good, bad = record(tmp_path, "good", size), record(tmp_path, "bad", size, at_step_21=wrong)
    report = tpusim.diff(good, bad, tolerance=1e-3)
    assert report.status == "diverged"
    assert "in step 21, in core 0's results" in messages(report)


def test_rounding_passes_and_what_cannot_be_told_from_it_is_unverified(tmp_path):
    good, near = record(tmp_path, "good", 64), record(tmp_path, "near", 64, at_step_21="updated * 1.0000002")
    assert tpusim.diff(good, near).status == "diverged"
    assert tpusim.diff(good, near, tolerance=1e-5).ok
    report = tpusim.diff(good, near, tolerance=1e-9)
    assert (report.status, report.exit_code) == ("unverified", 1)
    assert "raise it, or compare bits" in messages(report)


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_a_recording_is_the_same_on_either_engine_and_replays_under_a_tolerance(tmp_path, engine, request):
    if engine == "ray":
        request.getfixturevalue("ray_instance")
    local = record(tmp_path, "local", 100_000)
    assert tpusim.run(tmp_path / "local.py", record=tmp_path / "other.tpurec", engine=engine).ok
    assert tpusim.diff(local, tmp_path / "other.tpurec", tolerance=1e-5).ok
    assert tpusim.replay(local, engine=engine, tolerance=1e-5).ok
