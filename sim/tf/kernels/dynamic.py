"""Ops whose result shape depends on the data."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.tf.graph.ir import Node, Shape
from tpusim.tf.kernels.kernel import VECTOR, HostOp, failure


def where(node: Node, inputs: Sequence[Array]) -> list[Array]:
    if inputs[0].ndim == 0:
        raise failure(node, "a scalar has no positions.", "reshape it to a vector.")
    return [np.argwhere(inputs[0]).astype(np.int64)]


def _where_shapes(node: Node, inputs: Sequence[Shape]) -> list[Shape]:
    return [Shape((-1, -1 if inputs[0].dims is None else len(inputs[0].dims)))]


def _require_vectors(node: Node, *arrays: Array) -> None:
    for array in arrays:
        if array.ndim != 1:
            raise failure(node, f"it needs a vector, not {ArrayType.of(array)}.", "reshape it first.")


def unique(node: Node, inputs: Sequence[Array]) -> list[Array]:
    """Distinct values in order of first appearance, each element's place among them, and their counts if asked."""
    (values,) = inputs
    _require_vectors(node, values)
    places: dict[Any, int] = {}
    indices = np.array([places.setdefault(item, len(places)) for item in values.tolist()], node.dtypes[1].numpy)
    _, firsts, counts = np.unique(indices, return_index=True, return_counts=True)
    return [values[firsts], indices, counts.astype(indices.dtype)][: len(node.dtypes)]


def _unique_shapes(node: Node, inputs: Sequence[Shape]) -> list[Shape]:
    return [VECTOR, VECTOR if inputs[0].dims is None else inputs[0], VECTOR][: len(node.dtypes)]


def list_diff(node: Node, inputs: Sequence[Array]) -> list[Array]:
    values, removed = inputs
    _require_vectors(node, values, removed)
    unwanted = set(removed.tolist())
    indices = np.flatnonzero([item not in unwanted for item in values.tolist()])
    return [values[indices], indices.astype(node.dtypes[1].numpy)]


def dynamic_partition(node: Node, inputs: Sequence[Array]) -> list[Array]:
    data, partitions = inputs
    count = node.attrs["num_partitions"]
    if data.shape[: partitions.ndim] != partitions.shape:
        raise failure(node, f"the shape of {ArrayType.of(data)} must start with that of {ArrayType.of(partitions)}.")
    strays = partitions[(partitions < 0) | (partitions >= count)]
    if strays.size:
        raise failure(node, f"partition {strays[0]} is not in [0, {count}).", "raise `num_partitions` or fix the data.")
    return [data[partitions == number] for number in range(count)]


def _partition_shapes(node: Node, inputs: Sequence[Shape]) -> list[Shape]:
    data, partitions = (shape.dims for shape in inputs)
    shape = Shape() if data is None or partitions is None else Shape((-1, *data[len(partitions) :]))
    return [shape] * int(node.attrs["num_partitions"])


def bincount(node: Node, inputs: Sequence[Array]) -> list[Array]:
    values, size, weights = inputs
    if size.ndim != 0 or size < 0:
        raise failure(node, f"its size must be one number that is not negative, not {size}.")
    if (values < 0).any():
        raise failure(node, f"it cannot count the negative value {values.min()}.")
    if weights.size and weights.shape != values.shape:
        raise failure(node, f"the weights {ArrayType.of(weights)} must be empty or shaped as {ArrayType.of(values)}.")
    counted = values < size
    return [
        _sum_into(
            int(size), values[counted], (weights if weights.size else np.ones(values.shape, weights.dtype))[counted]
        )
    ]


def segment_sum(node: Node, inputs: Sequence[Array]) -> list[Array]:
    data, segments = inputs
    if segments.ndim != 1 or data.shape[:1] != segments.shape:
        raise failure(node, f"it needs a segment id per row of {ArrayType.of(data)}, not {ArrayType.of(segments)}.")
    if (np.diff(segments, prepend=0) < 0).any():
        raise failure(node, "segment ids must be sorted and not negative.", "sort them, or use UnsortedSegmentSum.")
    return [_sum_into(int(segments.max(initial=-1)) + 1, segments, data)]


def _sum_into(count: int, places: Array, rows: Array) -> Array:
    totals = np.zeros((count, *rows.shape[1:]), rows.dtype)
    with np.errstate(all="ignore"):
        np.add.at(totals, places, rows)
    return totals


def _segment_shapes(node: Node, inputs: Sequence[Shape]) -> list[Shape]:
    return [Shape() if inputs[0].dims is None else Shape((-1, *inputs[0].dims[1:]))]


OPS = MappingProxyType(
    {
        "Bincount": HostOp(bincount, lambda node, inputs: [VECTOR]),
        "DynamicPartition": HostOp(dynamic_partition, _partition_shapes),
        "ListDiff": HostOp(list_diff, lambda node, inputs: [VECTOR, VECTOR]),
        "SegmentSum": HostOp(segment_sum, _segment_shapes),
        "Unique": HostOp(unique, _unique_shapes),
        "UniqueWithCounts": HostOp(unique, _unique_shapes),
        "Where": HostOp(where, _where_shapes),
    }
)
