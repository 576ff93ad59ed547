"""Maximum and minimum as IEEE 754 has them: -0 is less than +0. NumPy's give whichever zero they meet last."""

import math
from typing import Any

import numpy as np

from tpusim.devices.executors.numpy.kernel import UfuncLike
from tpusim.devices.executors.numpy.movement import choose
from tpusim.devices.executors.numpy.subnormals import flush
from tpusim.devices.hlo.elements import DType
from tpusim.devices.hlo.types import Array


class Extremum(UfuncLike):
    """The methods of a ufunc, for floats. Only a result that is zero differs from the ufunc's.

    A maximum is negative if all its operands are, and a minimum if any is. `is_negative` says so of their signs.
    """

    identity = None

    def __init__(self, function: np.ufunc, is_negative: np.ufunc) -> None:
        self._function, self._is_negative = function, is_negative

    def __call__(self, x: Array, y: Array, out: Array | None = None) -> Any:
        if self._function is np.maximum and (_is_positive_scalar(y) or _is_positive_scalar(x)):
            result = np.maximum(x, y, out=out)
            result += 0  # As in a ReLU. No result is negative, and -0 + 0 is +0.
            return result
        result = self._function(x, y)
        if not np.count_nonzero(is_zero := result == 0):
            return result
        return _with_zeros(result, is_zero, self._is_negative(np.signbit(x), np.signbit(y)))

    def reduce(self, x: Array, axes: tuple[int, ...], dtype: DType) -> Any:
        result = self._function.reduce(x, axes, dtype)
        if not np.count_nonzero(is_zero := result == 0):
            return result
        return _with_zeros(result, is_zero, self._is_negative.reduce(np.signbit(x), axes))

    def accumulate(self, x: Array, axis: int, dtype: DType) -> Any:
        result = self._function.accumulate(x, axis, dtype)
        if not np.count_nonzero(is_zero := result == 0):
            return result
        return _with_zeros(result, is_zero, self._is_negative.accumulate(np.signbit(x), axis))

    def at(self, target: Array, places: Array, updates: Array) -> None:
        before = target[places]
        self._function.at(target, places, updates)
        if (is_zero := flush(target[places]) == 0).any():
            zeros, which = np.unique(places[is_zero], return_inverse=True)
            negative = np.empty(zeros.shape, bool)
            negative[which] = np.signbit(before[is_zero])
            self._is_negative.at(negative, which, np.signbit(updates[is_zero]))
            target[zeros] = np.where(negative, -0.0, 0.0)


def _is_positive_scalar(x: Array) -> bool:
    return not x.ndim and math.copysign(1, x) > 0


def _with_zeros(result: Array, is_zero: Array, is_negative: Array) -> Array:
    """`result` is float32 or float64."""
    sign_bits = is_negative.astype(f"u{result.itemsize}") << (8 * result.itemsize - 1)
    return choose(is_zero, sign_bits.view(result.dtype), result)


maximum = Extremum(np.maximum, np.logical_and)
minimum = Extremum(np.minimum, np.logical_or)
