"""A few numbers that stand for an array, and show how far another is from it. Recordings store them, so they are fixed.

An array of floats is cut into equal blocks, in row-major order. Each gives its norm and its products with four fixed
random vectors. The root mean square of the differences between two blocks' products estimates the norm of the
difference between the blocks, wherever in them it lies. The bytes are:

    2        a power of two, which scales every figure
    15 each  a block's five figures, as 24-bit integers
    8        only if some elements are not finite: how many, and a hash of where each kind is

Integers, booleans and strings are never rounded, so their sketch is a hash.
"""

import hashlib
import math
from functools import cache
from typing import NamedTuple

import numpy as np

from tpusim.devices.hlo.elements import kind
from tpusim.devices.hlo.hashing import hash_arrays
from tpusim.devices.hlo.types import Array, ArrayType

_BLOCK_MAX = 4096  # The larger it is, the further off a single element has to be before it shows.
_PROJECTIONS = 4
_FIGURE_BYTES = 3
_FIGURE_BITS = 8 * _FIGURE_BYTES - 1
_ALL_ZERO = -(1 << 12)  # An exponent below any float's.
_HASH_BYTES = 8


class Figures(NamedTuple):
    """A sketch of floats, read back. Norms and products count in units of 2**exponent, and are off by less than one."""

    exponent: int
    norms: Array  # By block.
    products: Array  # By block and vector.
    block_size: int  # In real numbers, of which a complex one has two.
    non_finite: int
    where_non_finite: bytes


def is_rounded(type_: ArrayType) -> bool:
    return kind(type_.dtype) in "fc" and type_.size > 0


@np.errstate(all="ignore")
def sketch(array: Array) -> bytes:
    if kind(array.dtype) not in "fc" or not array.size:
        return hash_arrays([array])[:_HASH_BYTES]
    values = array.ravel()
    values = values.view(values.real.dtype) if array.dtype.kind == "c" else values
    # Only float64 can overflow or underflow when it is squared.
    if values.itemsize < 8 and math.isfinite(sum(figures := _measure(values))):
        return _packed(figures, 0)
    values = values.astype(np.float64)
    if not (is_finite := np.isfinite(values)).all():
        kinds = np.select([np.isnan(values), values == np.inf, values == -np.inf], [1, 2, 3]).astype(np.uint8)
        count = min(values.size - int(is_finite.sum()), (1 << 32) - 1)
        ending = count.to_bytes(4, "little") + hash_arrays([kinds])[:4]
        values[~is_finite] = 0
    else:
        ending = b""
    shift = math.frexp(max(values.max(), -values.min()))[1]
    return _packed(_measure(np.ldexp(values, -shift, out=values)), shift) + ending


def check_length(data: bytes, type_: ArrayType) -> None:
    end = _layout(type_)[1] if is_rounded(type_) else 0
    if len(data) not in (end, end + _HASH_BYTES):
        raise ValueError("a sketch does not fit its type")


def read_figures(data: bytes, type_: ArrayType) -> Figures:
    block_size, end = _layout(type_)
    digits = np.frombuffer(data[2:end], np.uint8).reshape(-1, 1 + _PROJECTIONS, _FIGURE_BYTES)
    figures = digits[..., 0] + 256.0 * digits[..., 1] + 65536.0 * digits[..., 2].view(np.int8)
    exponent, count = int.from_bytes(data[:2], "little", signed=True), int.from_bytes(data[end : end + 4], "little")
    return Figures(exponent, figures[:, 0], figures[:, 1:], block_size, count, data[end + 4 :])


def _layout(type_: ArrayType) -> tuple[int, int]:
    """The size of a block, and the byte at which the figures end."""
    size = type_.size * (2 if type_.dtype.kind == "c" else 1)
    block_size = _block_size(size)
    return block_size, 2 + -(-size // block_size) * (1 + _PROJECTIONS) * _FIGURE_BYTES


def _block_size(size: int) -> int:
    return -(-size // -(-size // _BLOCK_MAX))


@cache
def _vectors() -> Array:
    """From a hash, since NumPy's generators may change. The mean square is 1. No weight is near 0, so each element
    counts, and they take many values, so two elements that trade places do not cancel."""
    drawn = np.frombuffer(hashlib.shake_128(b"tpusim sketch").digest(2 * _PROJECTIONS * _BLOCK_MAX), "<i2") / (1 << 15)
    return np.reshape((drawn + np.copysign(0.5, drawn)) / math.sqrt(13 / 12), (_PROJECTIONS, _BLOCK_MAX))


def _measure(values: Array) -> list[float]:
    figures, vectors, step = [], _vectors(), _block_size(values.size)
    for start in range(0, values.size, step):
        block = values[start : start + step].astype(np.float64)
        figures.append(math.sqrt(block.dot(block)))
        figures += (vectors[:, : block.size] @ block).tolist()
    return figures


def _packed(figures: list[float], shift: int) -> bytes:
    largest = max(map(abs, figures))
    exponent = math.frexp(largest)[1] - _FIGURE_BITS
    scale = math.ldexp(1.0, -exponent)
    digits = [int(figure * scale).to_bytes(_FIGURE_BYTES, "little", signed=True) for figure in figures]
    return (exponent + shift if largest else _ALL_ZERO).to_bytes(2, "little", signed=True) + b"".join(digits)
