"""Tensor lists and optionals on the host: what TensorArray, map_fn and the gradients of control flow are made of."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from types import MappingProxyType
from typing import Any

import numpy as np

from tpusim.devices.hlo.types import Array
from tpusim.tf.graph.ir import Node, Shape
from tpusim.tf.kernels.kernel import failure

MAX_LIST_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class HostList:
    """An element that was never written is None, and reads as zeros."""

    elements: tuple[Any, ...]
    shape: Shape


@dataclass(frozen=True)
class Maybe:
    """TensorFlow's Optional."""

    values: tuple[Any, ...] | None


def _shape(sizes: Array) -> Shape:
    return Shape(tuple(sizes.ravel().tolist()) if sizes.ndim else None)


def _resized(node: Node, items: HostList, length: int) -> HostList:
    if not 0 <= length <= MAX_LIST_ELEMENTS:
        raise failure(node, f"a list cannot have {length:,} elements. The limit is {MAX_LIST_ELEMENTS:,}.")
    return replace(items, elements=items.elements[:length] + (None,) * (length - len(items.elements)))


def _position(node: Node, items: HostList, index: int) -> int:
    if not 0 <= index < len(items.elements):
        raise failure(
            node,
            f"the index {index} is outside a list of {len(items.elements)} elements.",
            "give the TensorArray a larger size, or dynamic_size=True.",
        )
    return index


def _written(node: Node, items: HostList, indices: Sequence[int], rows: Iterable[Any], *, grows: bool) -> HostList:
    if grows:
        items = _resized(node, items, max(len(items.elements), max(indices, default=-1) + 1))
    elements = list(items.elements)
    for index, row in zip(indices, rows, strict=True):
        if not items.shape.admits(np.shape(row)):
            raise failure(node, f"it adds an element of shape {Shape(row.shape)} to a list of shape {items.shape}.")
        elements[_position(node, items, index)] = row
    return replace(items, elements=tuple(elements))


def _zeros(node: Node, items: HostList, stated: Array) -> Array:
    written = (Shape(each.shape) for each in items.elements if each is not None)
    shape = next((each for each in (items.shape, _shape(stated), *written) if each.is_known), None)
    if shape is None:
        raise failure(node, "it reads an element that was never written.", "give the TensorArray an element_shape.")
    dtype = node.attrs["element_dtype"].numpy
    return np.full(shape.dims or (), b"" if dtype.hasobject else 0, dtype)


def _read(node: Node, items: HostList, indices: Iterable[int], stated: Array) -> list[Any]:
    found = [items.elements[_position(node, items, index)] for index in indices]
    zeros = _zeros(node, items, stated) if any(each is None for each in found) else None
    return [zeros if each is None else each for each in found]


def _rows(x: Array) -> list[Array]:
    return [x[index, ...] for index in range(len(x))]


def _gather(node: Node, items: HostList, indices: Array, stated: Array) -> list[Array]:
    rows = _read(node, items, indices.tolist(), stated)
    return [np.stack(rows) if rows else _zeros(node, items, stated)[None][:0]]


def _stack(node: Node, items: HostList, stated: Array) -> list[Array]:
    if node.attrs["num_elements"] not in (-1, len(items.elements)):
        raise failure(node, f"it expects {node.attrs['num_elements']} elements, not {len(items.elements)}.")
    return _gather(node, items, np.arange(len(items.elements)), stated)


def _concatenate(node: Node, items: HostList, stated: Array, leading_sizes: Array) -> list[Array]:
    rows = _read(node, items, range(len(items.elements)), stated)
    joined = np.concatenate(rows) if rows else np.zeros((0, *stated[1:]), node.dtypes[0].numpy)
    return [joined, np.array([len(row) for row in rows], np.int64)]


def _split(node: Node, x: Array, stated: Array, lengths: Array) -> list[HostList]:
    if lengths.sum() != len(x) or (lengths < 0).any():
        raise failure(node, f"the lengths {lengths.tolist()} do not make up {len(x)} rows.")
    return [HostList(tuple(np.split(x, np.cumsum(lengths))[:-1]), _shape(stated))]


def _scatter_into(node: Node, items: HostList, x: Array, indices: Array) -> list[HostList]:
    return [_written(node, items, indices.tolist(), _rows(x), grows=True)]


def _scatter(node: Node, x: Array, indices: Array, stated: Array, length: Any = 0) -> list[HostList]:
    return _scatter_into(node, _resized(node, HostList((), _shape(stated)), max(int(length), 0)), x, indices)


def _pop(node: Node, items: HostList, stated: Array) -> list[Any]:
    return [replace(items, elements=items.elements[:-1]), *_read(node, items, [len(items.elements) - 1], stated)]


def _optional_values(node: Node, optional: Maybe) -> Sequence[Any]:
    if optional.values is None:
        raise failure(node, "the optional has no value.")
    return optional.values


def _zeros_like(value: Any) -> Any:
    if isinstance(value, HostList):
        return replace(value, elements=tuple(map(_zeros_like, value.elements)))
    if isinstance(value, Maybe):
        return Maybe(value.values and tuple(map(_zeros_like, value.values)))
    return None if value is None else np.zeros_like(value)


def _add(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, HostList):
        return replace(first, elements=tuple(_add(*pair) for pair in zip(first.elements, second.elements, strict=True)))
    if isinstance(first, Maybe):
        return Maybe(first.values and tuple(_add(*pair) for pair in zip(first.values, second.values, strict=True)))
    return np.asarray(first + second)


OPS: Mapping[str, Callable[..., Sequence[Any]]] = MappingProxyType(
    {
        "AddN": lambda node, *terms: [reduce(_add, terms)],
        "EmptyTensorList": lambda node, stated, most: [HostList((), _shape(stated))],
        "OptionalFromValue": lambda node, *values: [Maybe(values)],
        "OptionalGetValue": _optional_values,
        "OptionalHasValue": lambda node, optional: [np.asarray(optional.values is not None)],
        "OptionalNone": lambda node: [Maybe(None)],
        "TensorListConcatV2": _concatenate,
        "TensorListElementShape": lambda node, items: [
            np.array(-1 if items.shape.dims is None else items.shape.dims, node.dtypes[0].numpy)
        ],
        "TensorListFromTensor": lambda node, x, stated: [HostList(tuple(_rows(x)), _shape(stated))],
        "TensorListGather": _gather,
        "TensorListGetItem": lambda node, items, index, stated: _read(node, items, [int(index)], stated),
        "TensorListLength": lambda node, items: [np.asarray(len(items.elements), np.int32)],
        "TensorListPopBack": _pop,
        "TensorListPushBack": lambda node, items, x: [_written(node, items, [len(items.elements)], [x], grows=True)],
        "TensorListReserve": lambda node, stated, length: [_resized(node, HostList((), _shape(stated)), int(length))],
        "TensorListResize": lambda node, items, length: [_resized(node, items, int(length))],
        "TensorListScatter": _scatter,
        "TensorListScatterIntoExistingList": _scatter_into,
        "TensorListScatterV2": _scatter,
        "TensorListSetItem": lambda node, items, index, x: [
            _written(node, items, [int(index)], [x], grows=node.attrs["resize_if_index_out_of_bounds"])
        ],
        "TensorListSplit": _split,
        "TensorListStack": _stack,
        "ZerosLike": lambda node, value: [_zeros_like(value)],
    }
)


def run_list_op(node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    try:
        return OPS[node.op](node, *inputs)
    except (ValueError, TypeError, IndexError, AttributeError) as error:  # NumPy's refusal of a shape, or no list.
        raise failure(node, f"its inputs do not fit together ({error}).") from None
