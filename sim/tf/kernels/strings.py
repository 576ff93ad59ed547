"""Ops from strings to strings, and their lengths."""

import math
from collections.abc import Callable, Sequence
from types import MappingProxyType

import numpy as np

from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.tf.graph.ir import Node, Shape
from tpusim.tf.kernels.kernel import HostOp, failure, like_first_input, quoted, string_array


def add(node: Node, inputs: Sequence[Array]) -> list[Array]:
    left, right = _broadcast(node, inputs)
    return [string_array(map(bytes.__add__, left.flat, right.flat), left.shape)]


def _broadcast(node: Node, inputs: Sequence[Array]) -> Sequence[Array]:
    try:
        return np.broadcast_arrays(*inputs)
    except ValueError:
        raise failure(node, f"the shapes of {_types(inputs)} do not broadcast.") from None


def _types(inputs: Sequence[Array]) -> str:
    return " and ".join(str(ArrayType.of(array)) for array in inputs)


def broadcast_shapes(node: Node, inputs: Sequence[Shape]) -> list[Shape]:
    known = [shape.dims for shape in inputs if shape.dims is not None]
    if len(known) < len(inputs):
        return [Shape()]
    rank = max(map(len, known), default=0)
    columns = zip(*((1,) * (rank - len(dims)) + dims for dims in known), strict=True)
    return [Shape(tuple(max((size for size in sizes if size != 1), default=1) for sizes in columns))]


def join(node: Node, inputs: Sequence[Array]) -> list[Array]:
    if len({array.shape for array in inputs if array.ndim}) > 1:
        raise failure(node, f"it got {_types(inputs)}.", "give it scalars or inputs of one shape.")
    parts = _broadcast(node, inputs)
    rows = zip(*(part.flat for part in parts), strict=True)
    return [string_array(map(node.attrs["separator"].join, rows), parts[0].shape)]


def reduce_join(node: Node, inputs: Sequence[Array]) -> list[Array]:
    texts, indices = inputs
    given = indices.ravel().tolist()
    axes = [axis % texts.ndim for axis in given if -texts.ndim <= axis < texts.ndim]
    if len(set(axes)) < len(given):
        raise failure(node, f"{given} are not distinct axes of {ArrayType.of(texts)}.")
    kept = [axis for axis in range(texts.ndim) if axis not in axes]
    # The axis that is listed first is joined first, so it varies fastest.
    rows = texts.transpose(*kept, *reversed(axes)).reshape(
        math.prod(texts.shape[axis] for axis in kept), math.prod(texts.shape[axis] for axis in axes)
    )
    shown = range(texts.ndim) if node.attrs["keep_dims"] else kept
    shape = tuple(1 if axis in axes else texts.shape[axis] for axis in shown)
    return [string_array(map(node.attrs["separator"].join, rows), shape)]


def _reduce_join_shapes(node: Node, inputs: Sequence[Shape]) -> list[Shape]:
    texts, indices = inputs
    if texts.dims is None or indices.dims is None or not indices.is_known:
        return [Shape()]
    rank, count = len(texts.dims), math.prod(indices.dims)
    if node.attrs["keep_dims"]:
        return [Shape((1 if count == rank else -1,) * rank)]
    return [Shape((-1,) * (rank - count))]


def _boundaries(node: Node, text: bytes) -> Sequence[int]:
    """Where each of the node's units starts, then where the text ends."""
    if node.attrs["unit"] == b"BYTE":
        return range(len(text) + 1)
    return [*(offset for offset, byte in enumerate(text) if byte & 0xC0 != 0x80), len(text)]


def length(node: Node, inputs: Sequence[Array]) -> list[Array]:
    lengths = [len(_boundaries(node, text)) - 1 for text in inputs[0].flat]
    return [np.array(lengths, np.int32).reshape(inputs[0].shape)]


def substr(node: Node, inputs: Sequence[Array]) -> list[Array]:
    if inputs[1].shape != inputs[2].shape:
        raise failure(node, f"`pos` and `len` are {_types(inputs[1:])}.", "give them one shape.")
    texts, starts, counts = _broadcast(node, inputs)
    pieces = []
    for text, start, count in zip(texts.flat, starts.ravel().tolist(), counts.ravel().tolist(), strict=True):
        boundaries = _boundaries(node, text)
        size = len(boundaries) - 1
        if count < 0 and node.attrs["unit"] == b"BYTE":
            count = size
        if abs(start) > size or max(start, count) < 0:
            raise failure(node, f"position {start} with length {count} is outside {quoted(text)}.")
        first = start + size if start < 0 else start
        pieces.append(text[boundaries[first] : boundaries[min(first + max(count, 0), size)]])
    return [string_array(pieces, texts.shape)]


def _recase(of_bytes: Callable[[bytes], bytes], of_text: Callable[[str], str]) -> HostOp:
    def kernel(node: Node, inputs: Sequence[Array]) -> list[Array]:
        (texts,) = inputs
        if node.text("encoding") not in ("", "utf-8"):
            raise failure(node, f"the encoding {node.text('encoding')!r} is not supported.", "use 'utf-8' or none.")
        if node.text("encoding"):
            return [string_array((of_text(text.decode(errors="replace")).encode() for text in texts.flat), texts.shape)]
        return [string_array(map(of_bytes, texts.flat), texts.shape)]

    return HostOp(kernel, like_first_input)


def strip(node: Node, inputs: Sequence[Array]) -> list[Array]:
    return [string_array(map(bytes.strip, inputs[0].flat), inputs[0].shape)]


OPS = MappingProxyType(
    {
        "ReduceJoin": HostOp(reduce_join, _reduce_join_shapes),
        "StringJoin": HostOp(join, broadcast_shapes),
        "StringLength": HostOp(length, like_first_input),
        "StringLower": _recase(bytes.lower, str.lower),
        "StringStrip": HostOp(strip, like_first_input),
        "StringUpper": _recase(bytes.upper, str.upper),
        "Substr": HostOp(substr, broadcast_shapes),
    }
)
