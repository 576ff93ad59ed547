"""Signed zeros, subnormals, infinities and NaNs, and a comparison that tells them apart."""

import numpy as np

from tpusim.devices.hlo.elements import kind, limits


def special_floats(dtype):
    info = limits(np.dtype(dtype))
    least = float(info.smallest_normal)
    sizes = [0, float(info.smallest_subnormal), least * 0.75, least, least**0.5 / 4, 0.5, 1, 3, 100, np.inf]
    with np.errstate(all="ignore"):
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan]).astype(dtype)


def assert_alike(found, expected, label="", roundings=0):
    """NaNs, zeros and their signs must be equal. Other floats may be a few roundings apart."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), label
    if kind(found.dtype) == "c":
        assert_alike(found.real, expected.real, label, roundings)
        assert_alike(found.imag, expected.imag, label, roundings)
    elif kind(found.dtype) == "f":
        tolerance = roundings * float(limits(found.dtype).eps)
        with np.errstate(all="ignore"):
            found, expected = found.astype(float), expected.astype(float)
        np.testing.assert_allclose(found, expected, tolerance, 0, err_msg=label)
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(expected[numbers]), label)
    else:
        np.testing.assert_array_equal(found, expected, label)
