"""Numbers to text and back."""

import math
import re
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from tpusim.devices.hlo.types import Array
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Node
from tpusim.tf.kernels.kernel import HostOp, failure, like_first_input, quoted, string_array

_FLOATS = (DType.HALF, DType.BFLOAT16, DType.FLOAT, DType.DOUBLE)
_COMPLEX = (DType.COMPLEX64, DType.COMPLEX128)
_DIGITS_MAX = 2**16
_INTEGER = re.compile(rb"[+-]?\d+")
_DECIMAL = re.compile(rb"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?|nan)", re.IGNORECASE)
_HEXADECIMAL = re.compile(rb"[+-]?0x([\da-f]+\.?[\da-f]*|\.[\da-f]+)(p[+-]?\d{1,3})?", re.IGNORECASE)


def as_string(node: Node, inputs: Sequence[Array]) -> list[Array]:
    (values,) = inputs
    dtype = DType.of(values.dtype)
    _check_notation(node, dtype)
    items = values.astype(np.float64) if dtype in _FLOATS else values
    return [string_array((_format(node, dtype, item) for item in items.ravel().tolist()), values.shape)]


def _check_notation(node: Node, dtype: DType) -> None:
    scientific, shortest = node.attrs["scientific"], node.attrs["shortest"]
    if dtype not in (*_FLOATS, *_COMPLEX, DType.STRING) and (scientific or shortest or node.attrs["precision"] >= 0):
        raise failure(node, f"`precision`, `scientific` and `shortest` do not apply to {dtype}.", "leave them unset.")
    if max(node.attrs["width"], node.attrs["precision"]) > _DIGITS_MAX:
        raise failure(node, f"`width` or `precision` is above the limit of {_DIGITS_MAX}.", "lower it.")
    if scientific and shortest:
        raise failure(node, "both `scientific` and `shortest` are set.", "choose one.")
    if node.text("fill") not in ("", " ", "+", "-", "0", "#"):
        raise failure(node, f"`fill` is {node.text('fill')!r}.", "use a space, '+', '-', '0' or '#'.")


def _format(node: Node, dtype: DType, item: Any) -> bytes:
    if dtype is DType.BOOL:
        return b"true" if item else b"false"
    if dtype in _COMPLEX:
        return b"(%s,%s)" % (_format(node, DType.DOUBLE, item.real), _format(node, DType.DOUBLE, item.imag))
    flag: bytes = node.attrs["fill"]
    width, precision = node.attrs["width"], node.attrs["precision"]
    size = (b"%d" % width if width > 0 else b"") + (b".%d" % precision if precision >= 0 else b"")
    if dtype is DType.STRING:
        return bytes((b"%" + flag + size + b"s") % item if width > 0 else item)
    if dtype not in _FLOATS:
        # C writes no sign in front of an unsigned number, whatever the flag.
        unsigned = dtype.numpy.kind == "u" and flag in b" +"
        return bytes((b"%" + (b"" if unsigned else flag) + size + b"d") % item)
    if math.isfinite(item):
        notation = b"g" if node.attrs["shortest"] else b"e" if node.attrs["scientific"] else b"f"
        return bytes((b"%" + flag + size + notation) % item)
    # Unlike Python, C keeps the sign of a NaN and never pads a word with zeros.
    sign = b"-" if math.copysign(1, item) < 0 else flag if flag in b" +" else b""
    word = sign + (b"nan" if math.isnan(item) else b"inf")
    return word.ljust(width) if flag == b"-" else word.rjust(width)


def string_to_number(node: Node, inputs: Sequence[Array]) -> list[Array]:
    (texts,) = inputs
    dtype: DType = node.attrs["out_type"]
    numbers = []
    for text in texts.flat:
        number = _parse_float(text.strip()) if dtype in _FLOATS else _parse_integer(text.strip(), dtype)
        if number is None:
            raise failure(node, f"{quoted(text)} is not a number of type {dtype}.", "check the text and `out_type`.")
        numbers.append(number)
    with np.errstate(over="ignore"):
        return [np.array(numbers, dtype.numpy).reshape(texts.shape)]


def _parse_float(text: bytes) -> float | None:
    if _DECIMAL.fullmatch(text):
        return float(text)
    return float.fromhex(text.decode()) if _HEXADECIMAL.fullmatch(text) else None


def _parse_integer(text: bytes, dtype: DType) -> int | None:
    limits = np.iinfo(dtype.numpy)
    if not _INTEGER.fullmatch(text) or len(text.lstrip(b"+-0")) > len(str(limits.max)):
        return None
    if limits.min == 0 and text.startswith(b"-"):
        return None
    return int(text) if limits.min <= int(text) <= limits.max else None


OPS = MappingProxyType(
    {
        "AsString": HostOp(as_string, like_first_input),
        "StringToNumber": HostOp(string_to_number, like_first_input),
    }
)
