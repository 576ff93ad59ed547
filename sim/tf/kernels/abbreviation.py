"""A tensor as TensorFlow abbreviates it in text."""

import math
from typing import Any

import numpy as np

from tpusim.devices.hlo.types import Array

_ESCAPED = b"\n\r\t\"'\\"
_ESCAPES = (rb"\n", rb"\r", rb"\t", rb"\"", rb"\'", rb"\\")


def summarize_ends(array: Array, count: int) -> bytes:
    """The first and last `count` entries of each axis (all if negative), as in StringFormat and `tf.print`."""
    count = array.size if count < 0 else min(count, array.size)
    if count == 0 and array.dtype == bool and array.size:
        return b""
    if array.dtype.kind == "c":
        return (b"[%s]" if array.ndim else b"%s") % summarize_start(array, count)
    if array.ndim == 0 and count == 0:
        return b"..."
    return _nested_ends(array, count, 0)


def _nested_ends(array: Array, count: int, depth: int) -> bytes:
    if array.ndim == 0:
        return b'"%s"' % _element(array[()]) if array.dtype.hasobject else _element(array[()])
    length = len(array)
    head = [_nested_ends(array[index, ...], count, depth + 1) for index in range(min(count, length))]
    tail = [_nested_ends(array[index, ...], count, depth + 1) for index in range(max(count, length - count), length)]
    gap = [b"..."] if length > 2 * count else []
    separator = b" " if array.ndim == 1 else b"\n" * (array.ndim - 1) + b" " * (depth + 1)
    return b"[" + separator.join(head) + b"".join(separator + part for part in gap + tail) + b"]"


def summarize_start(array: Array, count: int) -> bytes:
    """The first `count` elements (all if negative), as in Assert and Print."""
    count = array.size if count < 0 else min(count, array.size)
    # TensorFlow has no text for complex numbers.
    shown = b" ".join([b"?"] * count) if array.dtype.kind == "c" else _nested_start(np.atleast_1d(array), count)
    is_cut = count < array.size and (count > 0 or array.dtype != bool)
    return shown + (b"..." if is_cut else b"")


def _nested_start(array: Array, count: int) -> bytes:
    if array.ndim == 1 or count == 0:
        return b" ".join(_element(item) for item in array.ravel()[:count])
    rows = []
    for row, left in zip(array, range(count, 0, -array[0].size), strict=False):
        rows.append(b"[" + _nested_start(row, left) + (b"..." if row.ndim == 1 and left < row.size else b"") + b"]")
    return b"".join(rows)


def _element(item: Any) -> bytes:
    if isinstance(item, bytes):
        return b"".join(map(_escape, item))
    return b"%d" % int(item) if item.dtype.kind == "b" or "int" in item.dtype.name else _real(item)


def _escape(byte: int) -> bytes:
    if byte in _ESCAPED:
        return _ESCAPES[_ESCAPED.index(byte)]
    return b"\\%03o" % byte if byte < 0x20 or byte == 0x7F else bytes([byte])


def _real(item: Any) -> bytes:
    """Few digits if they read back as the same number, else as many as the type can need."""
    kind, few, enough = (np.float64, 15, 17) if item.dtype == np.float64 else (np.float32, 6, 9)
    number = float(item)
    if math.isnan(number):
        return b"-nan" if math.copysign(1, number) < 0 else b"nan"
    short = b"%.*g" % (few, number)
    with np.errstate(over="ignore"):
        return short if float(kind(float(short))) == number else b"%.*g" % (enough, number)
