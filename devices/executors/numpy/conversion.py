"""Changes of element type and of precision."""

from typing import Any

import ml_dtypes
import numpy as np

from tpusim.devices.executors.numpy.kernel import Kernel, Op
from tpusim.devices.hlo.elements import DType, bit_width, kind, limits, unsigned_dtype, working_dtype
from tpusim.devices.hlo.types import Array


def converter(source: DType, target: DType) -> Kernel:
    """XLA's convert. The result is always a new array."""
    if kind(source) == "c" and kind(target) != "c":
        from_real = converter(np.finfo(source).dtype, target)
        return (lambda x: x != 0) if kind(target) == "b" else lambda x: from_real(x.real)
    if kind(source) == "f" and kind(target) in "iu":
        return _saturating(working_dtype(source), target)
    if source == ml_dtypes.float8_e8m0fnu and target in (np.float64, np.complex128):
        # Its least value is a subnormal float32.
        return lambda x: np.where(np.isnan(x), np.nan, np.ldexp(1.0, x.view(np.uint8).astype(int) - 127)).astype(target)
    if working_dtype(source) not in (source, target) and source != target:
        # ml_dtypes has no casts between most pairs of narrow types.
        return lambda x: x.astype(working_dtype(source)).astype(target)
    return lambda x: x.astype(target)


def _saturating(working: DType, target: DType) -> Kernel:
    """Rounds towards zero, clamps to the target's range, and turns NaN into zero."""
    bounds, wide = limits(target), working_dtype(target)
    low, beyond, high = working.type(bounds.min), working.type(bounds.max + 1), wide.type(bounds.max)

    def convert(x: Array) -> Array:
        x = x.astype(working, copy=False)
        inside = np.where(x < beyond, np.maximum(x, low), 0).astype(wide)
        return np.where(x >= beyond, high, inside).astype(target, copy=False)

    return convert


def convert(op: Op) -> Kernel:
    return converter(op.operands[0].dtype, op.result.dtype)


def bitcast_convert(op: Op) -> Kernel:
    source, target, shape = op.operands[0].dtype, op.result.dtype, op.result.shape
    source_bits, target_bits = bit_width(source), bit_width(target)
    if source_bits == target_bits:
        return lambda x: np.asarray(x).view(target)

    def regroup(x: Array) -> Array:
        data = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
        if min(source_bits, target_bits) < 8:  # NumPy gives each narrow element a byte; XLA packs them.
            bits = np.unpackbits(data[:, None], axis=1, count=min(source_bits, 8), bitorder="little")
            data = np.packbits(bits.reshape(-1, min(target_bits, 8)), axis=1, bitorder="little").reshape(-1)
        return data.view(target).reshape(shape)

    return regroup


def reduce_precision(op: Op) -> Kernel:
    dtype = op.result.dtype
    working = working_dtype(dtype)
    exponent_bits, mantissa_bits = op.attrs["exponent_bits"], op.attrs["mantissa_bits"]
    if working == np.float32 and (exponent_bits, mantissa_bits) == (8, 7):
        return lambda x: x.astype(ml_dtypes.bfloat16).astype(dtype)
    unsigned = unsigned_dtype(working)
    dropped = np.finfo(working).nmant - mantissa_bits
    narrows_range = exponent_bits < limits(dtype).nexp
    bias = 2 ** (min(exponent_bits, 11) - 1) - 1

    def reduce(x: Array) -> Array:
        result = x = np.asarray(x, working)
        if dropped > 0:  # To nearest, ties to even.
            bits = x.view(unsigned)
            rounded = (bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)) >> dropped << dropped
            result = rounded.view(working)
        if narrows_range:  # The narrow format has no subnormals.
            size = np.abs(result)
            limited = np.where(size >= 2.0 ** (bias + 1), np.inf, np.where(size < 2.0 ** (1 - bias), 0, size))
            result = np.copysign(limited, x)
        return np.where(np.isnan(x), x, result).astype(dtype, copy=False)

    return reduce


def stochastic_convert(op: Op) -> Kernel:
    """Rounds away from zero when the random operand, read as a fraction, is below the value's own fraction."""
    to_integer = _saturating(np.dtype(np.float64), op.result.dtype)
    scale = 2.0 ** bit_width(op.operands[1].dtype)

    def round_at_random(x: Array, random: Array) -> Any:
        x = x.astype(np.float64)
        fraction, whole = np.modf(np.abs(x))
        return to_integer(np.copysign(whole + (random < np.floor(fraction * scale)), x))

    return round_at_random


def total_order_key(x: Array) -> Array:
    """Integers that sort as IEEE's total order sorts these floats: -NaN, -inf, -0, +0, inf, NaN."""
    bits = np.asarray(x).view(f"i{x.dtype.itemsize}")
    if x.dtype == ml_dtypes.float8_e8m0fnu:  # It has no sign.
        return bits.view(np.uint8)
    if x.dtype.name.endswith("fnuz"):  # Its one NaN has the bits of -0, and sorts as a negative NaN.
        return np.where(bits == -128, bits, np.where(bits < 0, -(bits & 127), bits))
    width = 8 * x.dtype.itemsize
    if spare := width - bit_width(x.dtype):
        bits = bits << spare
    key: Array = bits ^ ((bits >> (width - 1)) & (2 ** (width - 1) - 1))
    return key
