"""NumPy's indexing, by slices and by arrays of integers, which may be traced."""

import operator
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tpusim.frontends.scenario.numpy_ops.arrangement import hollow
from tpusim.frontends.scenario.tensor import Operand, Tensor, apply, as_tensor, integers
from tpusim.tf.graph.dtypes import DType


def select(tensor: Tensor, index: Any) -> Tensor:
    items = [_checked(item) for item in (index if isinstance(index, tuple) else (index,))]
    examples = (np.broadcast_to(0, item.shape) if isinstance(item, Operand) else item for item in items)
    shape = np.shape(hollow(tensor.shape)[tuple(examples)])
    per_axis = _one_per_axis(items, tensor.ndim)
    if all(isinstance(item, int | slice) for item in per_axis):
        parts = [slice(item, item + 1 or None) if isinstance(item, int) else item for item in per_axis]
        return _slice(tensor, parts).reshape(shape)
    axes = [axis for axis, item in enumerate(per_axis) if not isinstance(item, slice)]
    sliced = _slice(tensor, [item if isinstance(item, slice) else slice(None) for item in per_axis])
    indices = [_wrapped(per_axis[axis], tensor.shape[axis]) for axis in axes]
    picked = _gather(sliced, axes, indices)
    # NumPy puts the picked axes where the index arrays stood if those are side by side, and first otherwise.
    places = [place for place, item in enumerate(items) if not _is_basic(item)]
    if places[-1] - places[0] < len(places):
        rank = max(each.ndim for each in indices)
        picked = picked.transpose([*range(rank, rank + axes[0]), *range(rank), *range(rank + axes[0], picked.ndim)])
    return picked.reshape(shape)


def _is_basic(item: Any) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice)


def _checked(item: Any) -> Any:
    if _is_basic(item):
        return item
    array = item if isinstance(item, Operand) else np.asarray(item)
    if array.dtype == bool:
        raise IndexError("a mask gives a shape that depends on data. Use np.where(mask, x, 0), or outside_compilation")
    if array.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, not {array.dtype}")
    return operator.index(array) if isinstance(array, np.ndarray) and not array.ndim else array


def _one_per_axis(items: Sequence[Any], rank: int) -> list[Any]:
    named = [item for item in items if item is not None]
    gap = next((place for place, item in enumerate(named) if item is Ellipsis), len(named))
    before, after = named[:gap], named[gap + 1 :]
    return [*before, *[slice(None)] * (rank - len(before) - len(after)), *after]


def _slice(tensor: Tensor, parts: Sequence[slice]) -> Tensor:
    ranges = [range(size)[part] or range(0) for size, part in zip(tensor.shape, parts, strict=True)]
    if ranges == list(map(range, tensor.shape)):
        return tensor
    begin, end, strides = zip(*((each.start, each.stop, each.step) for each in ranges), strict=True)
    # A backward slice that includes element 0 stops at -1, which the op would count from the end.
    end_mask = sum(1 << axis for axis, stop in enumerate(end) if stop < 0)
    return apply("StridedSlice", tensor, *map(integers, (begin, end, strides)), Index=DType.INT32, end_mask=end_mask)


def _wrapped(index: Any, size: int) -> Tensor:
    """Negative indices count from the end."""
    index = index.astype(np.int32) if isinstance(index, Operand) else np.asarray(index)
    return as_tensor(np.where(index < 0, index + size, index)).astype(np.int32)


def _gather(tensor: Tensor, axes: Sequence[int], indices: Sequence[Tensor]) -> Tensor:
    """The result has the indices' axes first."""
    front = tensor.transpose([*axes, *(axis for axis in range(tensor.ndim) if axis not in axes)])
    types = {"T": None, "Tparams": DType.of(tensor.dtype), "Tindices": DType.INT32}
    if len(indices) == 1:
        return apply("GatherV2", front, indices[0], integers(0), Taxis=DType.INT32, **types)
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    return apply(
        "GatherNd", front, as_tensor(np.stack([np.broadcast_to(each, shape) for each in indices], -1)), **types
    )


def _take(a: Any, indices: Any, axis: int | None = None) -> Tensor:
    tensor = as_tensor(a).ravel() if axis is None else as_tensor(a)
    return tensor[(slice(None),) * normalize_axis_index(axis or 0, tensor.ndim) + (indices,)]


def _take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Tensor:
    tensor = as_tensor(arr)
    if np.ndim(indices) != tensor.ndim:
        raise ValueError(f"the indices need {tensor.ndim} axes, as the array has")
    grid = list(np.indices(tensor.shape, sparse=True))
    grid[normalize_axis_index(axis, tensor.ndim)] = indices
    return tensor[tuple(grid)]


IMPLEMENTATIONS: Mapping[Any, Callable[..., Any]] = MappingProxyType(
    {np.take: _take, np.take_along_axis: _take_along_axis}
)
