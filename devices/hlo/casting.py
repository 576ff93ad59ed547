"""Giving a user's numbers another element type. A float may be rounded, and no number may become another."""

from typing import Any

import numpy as np

from tpusim.devices.hlo.elements import DType, kind, limits, working_dtype
from tpusim.devices.hlo.types import Array


class DoesNotFit(ValueError):
    def __init__(self, value: Any, dtype: DType) -> None:
        super().__init__(value, dtype)

    def __str__(self) -> str:
        value, dtype = self.args
        return f"{value!s} does not fit in {dtype}"


def cast_faithfully(given: Array, dtype: DType) -> Array:
    """A row-major copy. Raises DoesNotFit with the first number that the type cannot hold."""
    if given.dtype == dtype:
        return given.copy()
    with np.errstate(all="ignore"):
        numbers = given.astype(working_dtype(given.dtype), copy=False)  # ml_dtypes' types do not all mix.
        result = numbers.astype(dtype, order="C")
        if kind(dtype) == "c":
            is_lost = _overflows(numbers.real, result.real) | _overflows(numbers.imag, result.imag)
        elif kind(dtype) == "f":
            is_lost = _overflows(numbers, result)
        else:
            is_lost = result.astype(working_dtype(dtype), copy=False) != numbers
            if kind(dtype) != "b" and numbers.dtype.kind == "f":  # A saturated integer may round back to the float.
                is_lost |= numbers >= np.float64(int(limits(dtype).max) + 1)
    if is_lost.any():
        raise DoesNotFit(given[is_lost].flat[0], dtype)
    return result


def huge_integer(given: Array) -> int | None:
    """A Python integer that made NumPy fall back to an array of objects, if there is one."""
    objects = given.flat if given.dtype.hasobject else ()
    return next((each for each in objects if isinstance(each, int) and not -(2**63) <= each < 2**64), None)


def _overflows(numbers: Array, result: Array) -> Any:
    """Past its range a type gives an infinity, a NaN if it has none, or its largest number if it has neither."""
    if result.dtype.name.startswith("float4"):
        info = limits(result.dtype)
        half_step = 2.0 ** (info.maxexp - info.nmant - 2)
        return ~(np.abs(numbers.astype(np.float64)) < float(info.max) + half_step)
    is_finite = np.isfinite(result)
    if is_finite.all():
        return ~is_finite
    return (np.isfinite(numbers) & ~is_finite) | (np.isinf(numbers) & ~np.isinf(result))
