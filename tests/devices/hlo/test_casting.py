"""A user's numbers in another element type: rounded at most."""

import ml_dtypes
import numpy as np
import pytest

from tpusim.channels.faults import InputError
from tpusim.tf.graph.inputs import conform
from tpusim.tf.graph.ir import Shape


def given(values, dtype):
    return conform("x", values, np.dtype(dtype), Shape(np.shape(values)))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1e60, np.float32),
        (-3.4e38, ml_dtypes.bfloat16),
        (65520, np.float16),
        (500.0, ml_dtypes.float8_e4m3fn),
        (np.inf, ml_dtypes.float8_e4m3fn),
        (7.0, ml_dtypes.float4_e2m1fn),
        (np.nan, ml_dtypes.float4_e2m1fn),
        (1 + 1e60j, np.complex64),
        (2**31, np.int32),
        (-1, np.uint64),
        (2**63, np.int64),
        (2.0**63, np.int64),
        (2**64, np.uint64),
        (8, ml_dtypes.int4),
        (0.5, np.int32),
        (np.nan, np.int32),
        (2, np.bool_),
    ],
)
def test_a_number_that_would_become_another_is_refused(value, dtype):
    for values in (value, [1, value]):
        with pytest.raises(InputError, match=r"The input 'x' .* does not fit in"):
            given(values, dtype)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([0.1, np.inf, -np.inf, np.nan, 1e-60], np.float32, [13421773 / 2**27, np.inf, -np.inf, np.nan, 0]),
        ([65519, -65504], np.float16, [65504, -65504]),
        ([450.0, np.nan], ml_dtypes.float8_e4m3fn, [448, np.nan]),
        ([6.9, -0.5], ml_dtypes.float4_e2m1fn, [6, -0.5]),
        (np.array([3], ml_dtypes.bfloat16), ml_dtypes.float8_e5m2, [3]),
        ([-8, 7], ml_dtypes.int4, [-8, 7]),
        ([-(2.0**31), 2.0**31 - 1], np.int32, [-(2**31), 2**31 - 1]),
        ([0, 1], np.bool_, [0, 1]),
        ([], np.int8, []),
    ],
)
def test_the_ends_of_a_range_and_rounding_pass(values, dtype, expected):
    result = given(values, dtype)
    assert result.dtype == dtype
    np.testing.assert_array_equal(result.astype(float), expected)
