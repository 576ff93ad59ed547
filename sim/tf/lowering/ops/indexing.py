"""Gathers, scatters and segments."""

import math

import numpy as np

from tpusim.devices.builder import arrays as hlo
from tpusim.devices.builder.ops import Op
from tpusim.devices.builder.reductions import neutral
from tpusim.devices.hlo.elements import is_integer, limits
from tpusim.tf.lowering.rules import Call, Family, axis_in, require, require_rank, scalar, widen

family = Family("Gathers and scatters")

_COMBINERS = {
    "Add": "add",
    "Div": "divide",
    "Max": "maximum",
    "Min": "minimum",
    "Mul": "multiply",
    "Prod": "multiply",
    "Sub": "subtract",
    "Sum": "add",
    "Update": "replace",
}


def combiner_of(op: str) -> str:
    """The opcode that the end of a scatter's name stands for."""
    return next(opcode for ending, opcode in _COMBINERS.items() if op.endswith(ending))


def gather_along(c: Call, x: Op, indices: Op, axis: int, batch_dims: int) -> Op:
    axis = axis_in(axis, x.rank)
    batch_dims += indices.rank * (batch_dims < 0)
    require(
        0 <= batch_dims <= axis and x.shape[:batch_dims] == indices.shape[:batch_dims],
        f"{x.type} and the indices {indices.type} must share {batch_dims} batch axes, all before axis {axis}",
    )
    c.check_indices(indices, x.shape[axis])
    if indices.dtype.itemsize < 4:
        indices = indices.astype(np.int32)
    coordinates = [*(c.builder.iota(indices.shape, i, indices.dtype) for i in range(batch_dims)), indices]
    gathered = hlo.gather(x, hlo.stack(coordinates, indices.rank), [*range(batch_dims), axis])
    between = axis - batch_dims  # These axes of x now precede the batch axes, and belong after them.
    return hlo.transpose(gathered, [*range(between, axis), *range(between), *range(axis, gathered.rank)])


@family("Gather", "GatherV2", strings=True)
def gather(c: Call, x: Op, indices: Op, axis: Op | None = None) -> Op:
    return gather_along(c, x, indices, c.integer(axis) if axis else 0, c.get("batch_dims", 0))


def _check_coordinates(c: Call, x: Op, indices: Op) -> None:
    require_rank(indices, 1)
    require(indices.shape[-1] <= x.rank, f"the indices {indices.type} have more coordinates than {x.type} has axes")
    if c.node.text("bad_indices_policy") != "IGNORE":
        c.check_indices(indices, x.shape[: indices.shape[-1]])


@family("GatherNd", strings=True)
def gather_nd(c: Call, x: Op, indices: Op) -> Op:
    _check_coordinates(c, x, indices)
    return hlo.gather(x, indices, range(indices.shape[-1]))


def scatter_nd(c: Call, x: Op, indices: Op, updates: Op, opcode: str) -> Op:
    if indices.rank == 1 and updates.shape == (*indices.shape, *x.shape[1:]):
        indices = hlo.expand(indices, 1)
    _check_coordinates(c, x, indices)
    return hlo.scatter(x, indices, updates, "or" if x.dtype == np.bool_ and opcode == "add" else opcode)


@family("ScatterNd")
def scatter_into_zeros(c: Call, indices: Op, updates: Op, shape: Op) -> Op:
    return scatter_nd(c, c.builder.zeros(c.sizes(shape), updates.dtype), indices, updates, "add")


@family("TensorScatterUpdate", strings=True)
@family("TensorScatterAdd", "TensorScatterSub", "TensorScatterMin", "TensorScatterMax")
def scatter_into_tensor(c: Call, x: Op, indices: Op, updates: Op) -> Op:
    return scatter_nd(c, x, indices, updates, combiner_of(c.node.op))


@family("UnsortedSegmentSum", "UnsortedSegmentProd", "UnsortedSegmentMin", "UnsortedSegmentMax")
def segments(c: Call, x: Op, ids: Op, number: Op) -> Op:
    (count,), opcode, wide = c.sizes(scalar(number)), combiner_of(c.node.op), widen(x)
    require(x.shape[: ids.rank] == ids.shape, f"the shape of {x.type} must start with that of the ids {ids.type}")
    c.check(lambda: ids.astype(np.int64) >= count, ids, f"the segment id {{}} is out of range for {count} segments")
    start = neutral(wide, opcode)
    if opcode in ("maximum", "minimum") and not is_integer(x.dtype):
        start = wide.like(limits(x.dtype).min if opcode == "maximum" else limits(x.dtype).max)
    empty = start.broadcast_to((count, *x.shape[ids.rank :]))
    return hlo.scatter(empty, hlo.expand(ids, ids.rank), wide, opcode).astype(x.dtype)


@family("DynamicStitch", "ParallelDynamicStitch", strings=True)
def stitch(c: Call, *inputs: Op) -> Op:
    indices, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    row = parts[0].shape[indices[0].rank :]
    for index, part in zip(indices, parts, strict=True):
        require(part.shape == (*index.shape, *row), f"{part.type} must hold a row of shape {list(row)} per index")
    targets = [target for index in indices for target in c.ints(index)]
    require(min(targets, default=0) >= 0, "an index is negative")
    rows = [part.reshape((index.size, *row)) for index, part in zip(indices, parts, strict=True)]
    sources = np.full(max(targets, default=-1) + 1, len(targets), np.int32)  # A row that nobody writes is zero.
    sources[targets] = range(len(targets))
    table = hlo.concatenate([*rows, c.builder.zeros((1, *row), c.dtype)], 0)
    return hlo.gather(table, c.builder.constant(sources[:, None]), [0])


@family("OneHot", strings=True)
def one_hot(c: Call, indices: Op, depth: Op, on: Op, off: Op) -> Op:
    axis = axis_in(c["axis"], indices.rank + 1)
    indices = hlo.expand(indices.astype(np.result_type(indices.dtype, np.int32)), axis)
    positions = c.builder.iota(hlo.replaced(indices.shape, axis, *c.sizes(scalar(depth))), axis, indices.dtype)
    return positions.eq(indices).where(scalar(on), scalar(off))


@family("ReverseSequence")
def reverse_sequence(c: Call, x: Op, lengths: Op) -> Op:
    batch, time = axis_in(c["batch_dim"], x.rank), axis_in(c["seq_dim"], x.rank)
    require(batch != time and lengths.shape == (x.shape[batch],), f"{x.type} needs one length per row of axis {batch}")
    c.check_indices(lengths, x.shape[time] + 1)
    order = [batch, time, *(axis for axis in range(x.rank) if axis not in (batch, time))]
    x, lengths = hlo.transpose(x, order), hlo.expand(lengths, 1)
    rows, steps = (c.builder.iota(x.shape[:2], axis, lengths.dtype) for axis in (0, 1))
    flipped = hlo.gather(x, hlo.stack([rows, (steps < lengths).where(lengths - 1 - steps, steps)], 2), [0, 1])
    return hlo.transpose(flipped, [order.index(axis) for axis in range(x.rank)])


@family("Bincount", "DenseBincount")
def count_values(c: Call, values: Op, size: Op, weights: Op) -> Op:
    rows = values.shape[:1] if c.node.op == "DenseBincount" and values.rank == 2 else ()
    c.check(lambda: values < 0, values, "cannot count the negative value {}")
    if weights.size:
        hlo.require_same_shape(values, weights)
    binary = c.get("binary_output")
    updates = weights if weights.size and not binary else c.result(1).broadcast_to(values.shape)
    coordinates = [*(c.builder.iota(values.shape, 0, values.dtype) for _ in rows), values]
    bins = c.builder.zeros((*rows, math.prod(c.sizes(scalar(size)))), c.dtype)
    return hlo.scatter(bins, hlo.stack(coordinates, values.rank), updates, "maximum" if binary else "add")
