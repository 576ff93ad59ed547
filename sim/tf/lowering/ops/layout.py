"""Ops that make arrays, report their shapes, or rearrange them whole."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpusim.devices.builder import arrays as hlo
from tpusim.devices.builder.arrays import replaced
from tpusim.devices.builder.ops import BuildError, Op, broadcast_shapes
from tpusim.devices.hlo.elements import is_integer
from tpusim.tf.lowering.ops.arithmetic import conjugate
from tpusim.tf.lowering.rules import Call, Family, axis_in, require, require_rank, scalar, widen

family = Family("Shapes and layout")


@family("Const", strings=True)
def constant(c: Call) -> Op:
    return c.builder.constant(c["value"])


@family("PlaceholderWithDefault", strings=True)
def default(c: Call, x: Op) -> Op:
    return x


@family("Fill", strings=True)
def fill(c: Call, shape: Op, value: Op) -> Op:
    return scalar(value).broadcast_to(c.sizes(shape))


@family("Empty", strings=True)
def empty(c: Call, shape: Op) -> Op:
    return c.builder.zeros(c.sizes(shape), c.dtype)


@family("FakeParam")
def unused_branch_result(c: Call) -> Op:
    return c.builder.zeros([max(size, 0) for size in c["shape"].dims or ()], c.dtype)


@family("ZerosLike", strings=True, elementwise=True)
def zeros_like(c: Call, x: Op) -> Op:
    return c.builder.zeros(x.shape, x.dtype)


@family("OnesLike", elementwise=True)
def ones_like(c: Call, x: Op) -> Op:
    return x.full(1)


@family("Range")
def count(c: Call, start: Op, limit: Op, delta: Op) -> Op:
    number: Callable[[Any], Any] = int if is_integer(start.dtype) else start.dtype.type
    first, last, step = (number(c.constant(scalar(x))) for x in (start, limit, delta))
    is_finite = all(map(math.isfinite, (first, last, step)))
    require(is_finite and step and (last - first) * step >= 0, f"cannot count from {first} to {last} by {step}")
    size = -((first - last) // step) if is_integer(start.dtype) else math.ceil((last - first) / step)
    wide = widen(c.result(first))
    return (c.builder.iota([size], 0, wide.dtype) * wide.like(step) + wide).astype(c.dtype)


@family("LinSpace")
def evenly_spaced(c: Call, start: Op, stop: Op, number: Op) -> Op:
    size, start, stop = c.integer(number), widen(scalar(start)), widen(scalar(stop))
    require(size > 0, f"the number of values must be positive, not {size}")
    steps = c.builder.iota([size], 0, start.dtype)
    values = start + steps * ((stop - start) / max(size - 1, 1))
    return steps.eq(max(size - 1, 1)).where(stop, values).astype(c.dtype)


@family("Shape", "ShapeN", strings=True)
def shape(c: Call, *inputs: Op) -> list[Op]:
    return [c.result(x.shape) for x in inputs]


@family("Size", strings=True)
def size(c: Call, x: Op) -> Op:
    require(x.size <= np.iinfo(c.dtype).max, f"the size of {x.type} does not fit in {c.dtype}", "ask for int64")
    return c.result(x.size)


@family("Rank", strings=True)
def rank(c: Call, x: Op) -> Op:
    return c.result(x.rank)


@family("EnsureShape", strings=True)
def ensure_shape(c: Call, x: Op) -> Op:
    require(c["shape"].admits(x.shape), f"{x.type} does not have the expected shape {c['shape']}")
    return x


@family("Reshape", strings=True)
def reshape(c: Call, x: Op, shape: Op) -> Op:
    sizes = c.ints(shape)
    if sizes.count(-1) == 1:
        rest = [size for size in sizes if size != -1]
        # With a zero among the rest, TensorFlow divides what is left after leaving the zeros out of both shapes.
        have = math.prod(filter(None, x.shape)) if 0 in rest else x.size
        missing, left_over = divmod(have, math.prod(filter(None, rest)))
        if not left_over:
            sizes = replaced(sizes, sizes.index(-1), missing)
    return x.reshape(sizes)


@family("ExpandDims", strings=True)
def expand_dims(c: Call, x: Op, axis: Op) -> Op:
    return hlo.expand(x, axis_in(c.integer(axis), x.rank + 1))


@family("Squeeze", strings=True)
def squeeze(c: Call, x: Op) -> Op:
    axes = [axis_in(axis, x.rank) for axis in c["squeeze_dims"]] or [i for i, n in enumerate(x.shape) if n == 1]
    require(all(x.shape[axis] == 1 for axis in axes), f"the axes {axes} of {x.type} must have size 1")
    return x.reshape(hlo.without(x.shape, axes))


@family("Transpose", "ConjugateTranspose", strings=True)
def transpose(c: Call, x: Op, permutation: Op) -> Op:
    moved = hlo.transpose(x, [axis_in(axis, x.rank) for axis in c.ints(permutation)])
    return moved if c.node.op == "Transpose" else conjugate(moved)


@family("InvertPermutation")
def invert_permutation(c: Call, x: Op) -> Op:
    require_rank(x, 1, 1)
    if (order := c.known(x)) is None:
        return hlo.scatter(x.full(0), hlo.expand(x, 1), c.builder.iota(x.shape, 0, x.dtype), "replace")
    require(sorted(order) == list(range(x.size)), f"{order.tolist()} is not a permutation")
    return c.result(np.argsort(order))


@family("Reverse", "ReverseV2", strings=True)
def reverse(c: Call, x: Op, which: Op) -> Op:
    axes = c.ints(which) if c.node.op == "ReverseV2" else [i for i, flag in enumerate(c.ints(which)) if flag]
    chosen = sorted({axis_in(axis, x.rank) for axis in axes})
    require(len(chosen) == len(axes), f"the axes {list(axes)} repeat")
    return hlo.reverse(x, chosen)


@family("BroadcastTo", strings=True)
def broadcast_to(c: Call, x: Op, shape: Op) -> Op:
    return x.broadcast_to(c.sizes(shape))


@family("BroadcastArgs")
def broadcast_args(c: Call, first: Op, second: Op) -> Op:
    return c.result(broadcast_shapes(c.sizes(first), c.sizes(second)))


@family("BroadcastGradientArgs")
def axes_to_sum(c: Call, first: Op, second: Op) -> list[Op]:
    shapes = c.sizes(first), c.sizes(second)
    rank = len(broadcast_shapes(*shapes))
    if shapes[0] == shapes[1]:
        return [c.result(())] * 2
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return [c.result([axis for axis, size in enumerate(shape) if size == 1]) for shape in padded]


@family("Tile", strings=True)
def tile(c: Call, x: Op, multiples: Op) -> Op:
    counts = c.sizes(multiples)
    require(len(counts) == x.rank, f"{x.type} needs {x.rank} multiples, not {list(counts)}")
    pairs = list(zip(counts, x.shape, strict=True))
    spread = x.broadcast([size for pair in pairs for size in pair], range(1, 2 * x.rank, 2))
    return spread.reshape([count * size for count, size in pairs])


@family("ConcatV2", "Concat", strings=True)
def concatenate(c: Call, *inputs: Op) -> Op:
    axis, parts = (inputs[-1], inputs[:-1]) if c.node.op == "ConcatV2" else (inputs[0], inputs[1:])
    return hlo.concatenate(parts, axis_in(c.integer(axis), parts[0].rank))


@family("ConcatOffset")
def concat_offsets(c: Call, dimension: Op, *shapes: Op) -> list[Op]:
    sizes = [c.sizes(shape) for shape in shapes]
    axis = axis_in(c.integer(dimension), len(sizes[0]))
    require(len({(len(s), replaced(s, axis)) for s in sizes}) == 1, f"the shapes may differ only along axis {axis}")
    starts = np.cumsum([0, *(shape[axis] for shape in sizes[:-1])])
    return [c.result(replaced([0] * len(sizes[0]), axis, start)) for start in starts]


@family("Pack", strings=True)
def stack(c: Call, *parts: Op) -> Op:
    return hlo.stack(parts, axis_in(c["axis"], parts[0].rank + 1))


@family("Unpack", strings=True)
def unstack(c: Call, x: Op) -> list[Op]:
    axis = axis_in(c["axis"], x.rank)
    require(x.shape[axis] == c["num"], f"axis {axis} of {x.type} must have size {c['num']}")
    return hlo.unstack(x, axis)


def _cut(x: Op, axis: int, sizes: Sequence[int]) -> list[Op]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=-1) < 0:
        raise BuildError(f"cannot split axis {axis} of {x.type} into {len(sizes)} parts of sizes {list(sizes)}")
    return [hlo.take_range(x, axis, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


@family("Split", strings=True)
def split(c: Call, dimension: Op, x: Op) -> list[Op]:
    axis = axis_in(c.integer(dimension), x.rank)
    return _cut(x, axis, [x.shape[axis] // c["num_split"]] * c["num_split"])


@family("SplitV", strings=True)
def split_by_sizes(c: Call, x: Op, size_splits: Op, dimension: Op) -> list[Op]:
    axis, sizes = axis_in(c.integer(dimension), x.rank), c.ints(size_splits)
    if -1 in sizes:
        sizes = replaced(sizes, sizes.index(-1), x.shape[axis] - sum(sizes) - 1)
    return _cut(x, axis, sizes)


def _paddings(c: Call, x: Op, paddings: Op) -> list[list[int]]:
    require(paddings.shape == (x.rank, 2), f"{x.type} needs paddings of shape [{x.rank},2], not {paddings.type}")
    widths: list[list[int]] = c.constant(paddings).tolist()
    require(all(min(pair) >= 0 for pair in widths), f"the paddings {widths} must not be negative")
    return widths


@family("Pad", "PadV2", strings=True)
def pad(c: Call, x: Op, paddings: Op, value: Op | None = None) -> Op:
    return hlo.pad(x, [(low, high, 0) for low, high in _paddings(c, x, paddings)], value)


@family("MirrorPad", strings=True)
def mirror_pad(c: Call, x: Op, paddings: Op) -> Op:
    skip = int(c.node.text("mode") == "REFLECT")
    for axis, (low, high) in enumerate(_paddings(c, x, paddings)):
        if low or high:
            size, mirror = x.shape[axis], hlo.reverse(x, [axis])
            require(max(low, high) <= size - skip, f"axis {axis} is too short to mirror {max(low, high)} elements")
            before = hlo.take_range(mirror, axis, size - skip - low, size - skip)
            x = hlo.concatenate([before, x, hlo.take_range(mirror, axis, skip, skip + high)], axis)
    return x


@family("MirrorPadGrad")
def mirror_pad_gradient(c: Call, x: Op, paddings: Op) -> Op:
    skip = int(c.node.text("mode") == "REFLECT")
    for axis, (low, high) in enumerate(_paddings(c, x, paddings)):
        size = x.shape[axis] - low - high
        before, total, after = _cut(x, axis, [low, size, high])
        for edge, start in ((before, skip), (after, size - skip - high)):
            if edge.size:
                width = (start, size - start - edge.shape[axis], 0)
                total += hlo.pad(hlo.reverse(edge, [axis]), [width if i == axis else (0, 0, 0) for i in range(x.rank)])
        x = total
    return x


@family("Roll", strings=True)
def roll(c: Call, x: Op, shifts: Op, axes: Op) -> Op:
    hlo.require_same_shape(shifts, axes)
    for shift, dimension in zip(hlo.unstack(shifts.reshape([shifts.size])), c.ints(axes), strict=True):
        axis = axis_in(dimension, x.rank)
        size = max(x.shape[axis], 1)
        start = (size - shift % size) % size
        x = hlo.dynamic_slice(
            hlo.concatenate([x, x], axis), [start if i == axis else 0 for i in range(x.rank)], x.shape
        )
    return x


@family("DepthToSpace", "SpaceToDepth", strings=True)
def shuffle_blocks(c: Call, x: Op) -> Op:
    require_rank(x, 4, 4)
    channels_first, n = c.node.text("data_format") == "NCHW", c["block_size"]
    x = hlo.move_axis(x, 1, 3) if channels_first else x
    batch, height, width, depth = x.shape
    if c.node.op == "DepthToSpace":
        blocks, shape = (height, width, n, n, depth // n**2), (height * n, width * n, depth // n**2)
    else:
        blocks, shape = (height // n, n, width // n, n, depth), (height // n, width // n, depth * n**2)
    require(batch * math.prod(shape) == x.size, f"{x.type} does not divide into blocks of size {n}")
    x = hlo.transpose(x.reshape((batch, *blocks)), (0, 1, 3, 2, 4, 5)).reshape((batch, *shape))
    return hlo.move_axis(x, 3, 1) if channels_first else x
