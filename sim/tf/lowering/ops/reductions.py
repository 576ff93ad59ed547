"""Reductions, running totals, and the positions of extremes."""

import math

import numpy as np

from tpusim.devices.builder.arrays import expand, pad, take_range
from tpusim.devices.builder.ops import Op
from tpusim.devices.builder.reductions import Window, neutral, reduce, reduce_window, top_k
from tpusim.devices.hlo.elements import is_integer
from tpusim.tf.lowering.ops.arithmetic import conjugate, sqrt
from tpusim.tf.lowering.rules import Call, Family, axis_in, require, require_rank, widen

family = Family("Reductions")

_OPCODES = {"All": "and", "Any": "or", "Max": "maximum", "Min": "minimum", "Prod": "multiply", "Sum": "add"}


def _axes(c: Call, x: Op, axes: Op) -> list[int]:
    found = [axis_in(axis, x.rank) for axis in c.ints(axes)]
    require(len(set(found)) == len(found), f"the axes {found} repeat")
    return found


@family(*_OPCODES)
def reduction(c: Call, x: Op, axes: Op) -> Op:
    return reduce(widen(x), _OPCODES[c.node.op], _axes(c, x, axes), c["keep_dims"]).astype(x.dtype)


@family("Mean")
def mean(c: Call, x: Op, axes: Op) -> Op:
    reduced = _axes(c, x, axes)
    count = math.prod(x.shape[axis] for axis in reduced)
    if is_integer(x.dtype):
        wide, count = x.astype(f"{x.dtype.kind}{8 if c.on_host else max(x.dtype.itemsize, 4)}"), max(count, 1)
    else:
        wide = widen(x)
    return (reduce(wide, "add", reduced, c["keep_dims"]) / count).astype(x.dtype)


@family("EuclideanNorm")
def norm(c: Call, x: Op, axes: Op) -> Op:
    wide = x.astype(np.float32) if is_integer(x.dtype) else widen(x)
    return sqrt(reduce(wide * conjugate(wide), "add", _axes(c, x, axes), c["keep_dims"])).astype(x.dtype)


@family("L2Loss")
def l2_loss(c: Call, x: Op) -> Op:
    wide = widen(x)
    return (reduce(wide * wide, "add", range(x.rank)) / 2).astype(x.dtype)


@family("ArgMax", "ArgMin")
def position_of_extreme(c: Call, x: Op, dimension: Op) -> Op:
    axis = axis_in(c.integer(dimension), x.rank)
    require(x.shape[axis], f"axis {axis} of {x.type} is empty")
    opcode = "maximum" if c.node.op == "ArgMax" else "minimum"
    if x.dtype == np.bool_:
        x = x.astype(np.int32)
    elif not is_integer(x.dtype):
        x = x.ne(x).where(neutral(x, opcode), x)  # TensorFlow never picks a NaN over a number.
    positions = x.eq(reduce(x, opcode, [axis], keep_dims=True)).where(c.builder.iota(x.shape, axis), x.shape[axis])
    return reduce(positions, "minimum", [axis]).astype(c.dtype)


@family("Cumsum", "Cumprod")
def running_total(c: Call, x: Op, dimension: Op) -> Op:
    axis = axis_in(c.integer(dimension), x.rank)
    if not x.size:
        return x
    opcode, size, backwards = "add" if c.node.op == "Cumsum" else "multiply", x.shape[axis], int(c["reverse"])
    window = Window(size, padding_high=size - 1) if backwards else Window(size, padding_low=size - 1)
    totals = reduce_window(widen(x), opcode, [window if i == axis else Window() for i in range(x.rank)])
    if c["exclusive"]:
        widths = [(1 - backwards, backwards, 0) if i == axis else (0, 0, 0) for i in range(x.rank)]
        totals = take_range(pad(totals, widths, neutral(totals, opcode)), axis, backwards, size + backwards)
    return totals.astype(x.dtype)


@family("TopK", "TopKV2")
def largest(c: Call, x: Op, k: Op | None = None) -> list[Op]:
    values, positions = top_k(x, c.integer(k) if k else c["k"])
    return [values, positions.astype(c.node.dtypes[1].numpy)]


@family("InTopK", "InTopKV2")
def in_top_k(c: Call, predictions: Op, targets: Op, k: Op | None = None) -> Op:
    require_rank(predictions, 2, 2)
    require(targets.shape == predictions.shape[:1], f"{targets.type} must have one class per row of {predictions.type}")
    is_target = c.builder.iota(predictions.shape, 1, targets.dtype).eq(expand(targets, 1))
    chosen = reduce(is_target.where(predictions, 0), "add", [1], keep_dims=True)
    better = reduce((predictions > chosen).astype(targets.dtype), "add", [1])
    valid = reduce(is_target, "or", [1]) & reduce(predictions.map("is-finite"), "and", [1])
    return valid & (better < (k or c["k"]))


@family("LowerBound", "UpperBound")
def search_sorted(c: Call, rows: Op, values: Op) -> Op:
    require_rank(rows, 2, 2)
    require_rank(values, 2, 2)
    rows, values = expand(rows, 1), expand(values, 2)
    return reduce((rows < values if c.node.op == "LowerBound" else rows <= values).astype(c.dtype), "add", [2])


@family("Bucketize", elementwise=True)
def bucketize(c: Call, x: Op) -> Op:
    boundaries = c.builder.constant(c["boundaries"], np.result_type(x.dtype, np.float32))
    return reduce((expand(x, x.rank).astype(boundaries.dtype) >= boundaries).astype(np.int32), "add", [x.rank])
