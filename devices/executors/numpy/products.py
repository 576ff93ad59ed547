"""Dot products and convolutions, as calls of BLAS."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tpusim.devices.executors.numpy.conversion import converter
from tpusim.devices.executors.numpy.kernel import Kernel, Op, inverse, other_axes
from tpusim.devices.executors.numpy.movement import padded, strided, window_edges
from tpusim.devices.hlo.elements import DType, bit_width, kind, working_dtype
from tpusim.devices.hlo.types import Array, ArrayType

# A convolution copies out about this many elements at a time, to stay in the cache, but enough rows to suit BLAS.
_PATCH_ELEMENTS, _PATCH_ROWS_MIN = 2**17, 256


def _accumulator(op: Op, terms: int) -> DType:
    """The type to sum in. Integers go through BLAS where a float holds every sum exactly."""
    left, right, result = op.operands[0].dtype, op.operands[1].dtype, op.result.dtype
    if kind(result) in "fc":
        return np.result_type(*(working_dtype(each) for each in (left, right, result) if kind(each) in "fc"))
    if "f" in (kind(left), kind(right)):
        return working_dtype(result)
    bits = bit_width(left) + bit_width(right) + terms.bit_length()
    return np.dtype(np.float32 if bits <= 24 else np.float64) if bits <= 53 else working_dtype(result)


def _finisher(accumulator: DType, result: DType) -> Kernel:
    if accumulator == result:
        return lambda x: x
    if kind(result) in "iu":
        return lambda x: x.astype(np.int64).astype(result)  # Integers wrap.
    return converter(accumulator, result)


def _for_blas(x: Array) -> Array:
    """A stack of matrices with a unit stride on one side, which is what BLAS takes."""
    rows, columns = x.strides[-2:]
    by_rows = columns == x.itemsize and rows >= x.shape[-1] * x.itemsize
    by_columns = rows == x.itemsize and columns >= x.shape[-2] * x.itemsize
    return x if by_rows or by_columns else np.ascontiguousarray(x)


def _matmul(left: Array, right: Array) -> Array:
    if left.shape[-1] == 1:
        return np.multiply(left, right)
    if left.shape[-2] == right.shape[-1] and np.may_share_memory(left, right):
        right = right.copy("K")  # NumPy has another routine, with other bits, for a matrix and its own transpose.
    return np.matmul(_for_blas(left), _for_blas(right))  # type: ignore[no-any-return]


def _dot(op: Op, numbers: Mapping[str, Any], shapes: tuple[tuple[int, ...], tuple[int, ...]]) -> Kernel:
    left, right = shapes
    left_batch, left_sum = numbers["lhs_batch_dimensions"], numbers["lhs_contracting_dimensions"]
    right_batch, right_sum = numbers["rhs_batch_dimensions"], numbers["rhs_contracting_dimensions"]
    left_free, right_free = other_axes(len(left), left_batch, left_sum), other_axes(len(right), right_batch, right_sum)
    left_order, right_order = (*left_batch, *left_free, *left_sum), (*right_batch, *right_sum, *right_free)
    batch, terms = [left[axis] for axis in left_batch], math.prod(left[axis] for axis in left_sum)
    rows, columns = [left[axis] for axis in left_free], [right[axis] for axis in right_free]
    # Batch axes stay apart: merging them would often need a copy.
    left_shape, right_shape = (*batch, math.prod(rows), terms), (*batch, terms, math.prod(columns))
    shape, accumulator = (*batch, *rows, *columns), _accumulator(op, terms)
    finish = _finisher(accumulator, op.result.dtype)

    def run(x: Array, y: Array) -> Any:
        x = x.astype(accumulator, copy=False).transpose(left_order).reshape(left_shape)
        y = y.astype(accumulator, copy=False).transpose(right_order).reshape(right_shape)
        return finish(_matmul(x, y)).reshape(shape)

    return run


class _Stored(NamedTuple):
    """How row-major operands hold the matrices that `_dot` would hand to BLAS."""

    x_shape: tuple[int, ...]
    y_shape: tuple[int, ...]
    x_is_swapped: bool
    y_is_swapped: bool
    is_square: bool


def _stored(op: Op) -> _Stored | None:
    """None if BLAS cannot take them as they are."""
    numbers, shapes, swaps, free_sizes = op.attrs["dot_dimension_numbers"], [], [], []
    for side, operand in zip(("lhs", "rhs"), op.operands, strict=True):
        batch, summed = numbers[f"{side}_batch_dimensions"], numbers[f"{side}_contracting_dimensions"]
        free = other_axes(operand.rank, batch, summed)
        rows, columns = (free, summed) if side == "lhs" else (summed, free)
        terms, is_swapped = _size(operand, summed), _is_swapped(operand.shape, batch, rows, columns)
        is_plain = operand.dtype == op.result.dtype == _accumulator(op, terms)
        if is_swapped is None or not is_plain or terms == 1 or not operand.size:
            return None
        matrix = _size(operand, rows), _size(operand, columns)
        shapes.append((*(operand.shape[axis] for axis in batch), *(matrix[::-1] if is_swapped else matrix)))
        swaps.append(is_swapped)
        free_sizes.append(_size(operand, free))
    return _Stored(shapes[0], shapes[1], swaps[0], swaps[1], free_sizes[0] == free_sizes[1])


def _size(type_: ArrayType, axes: Sequence[int]) -> int:
    return math.prod(type_.shape[axis] for axis in axes)


def _is_swapped(shape: Sequence[int], batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]) -> bool | None:
    """Whether a row-major array holds these matrices column by column. None if it holds them in neither way."""
    for is_swapped, order in ((False, (*batch, *rows, *columns)), (True, (*batch, *columns, *rows))):
        if (long := [axis for axis in order if shape[axis] != 1]) == sorted(long):
            return is_swapped
    return None


def dot(op: Op) -> Kernel:
    general = _dot(op, op.attrs["dot_dimension_numbers"], (op.operands[0].shape, op.operands[1].shape))
    if (stored := _stored(op)) is None:
        return general
    (x_shape, y_shape, x_is_swapped, y_is_swapped, is_square), shape = stored, op.result.shape

    def run(x: Array, y: Array) -> Any:
        if not (x.flags.c_contiguous and y.flags.c_contiguous) or (is_square and np.may_share_memory(x, y)):
            return general(x, y)
        x, y = x.reshape(x_shape), y.reshape(y_shape)
        return np.matmul(x.mT if x_is_swapped else x, y.mT if y_is_swapped else y).reshape(shape)

    return run


def stacked_dot(op: Op) -> Kernel | None:
    """For row-major operands, of which either or both are stacks. NumPy calls BLAS for each matrix by itself."""
    if (stored := _stored(op)) is None:
        return None
    x_shape, y_shape, shape = (-1, *stored.x_shape), (-1, *stored.y_shape), (-1, *op.result.shape)

    def run(x: Array, y: Array) -> Any:
        if stored.is_square and np.may_share_memory(x, y):
            y = y.copy()
        x, y = x.reshape(x_shape), y.reshape(y_shape)
        return np.matmul(x.mT if stored.x_is_swapped else x, y.mT if stored.y_is_swapped else y).reshape(shape)

    return run


def ragged_dot(op: Op) -> Kernel:
    """One product for each group. The ragged axis may be a free, a contracting or a batch axis of the left side."""
    ragged = op.attrs["ragged_dot_dimension_numbers"]
    numbers, (axis,) = ragged["dot_dimension_numbers"], ragged["lhs_ragged_dimensions"]
    left, right, sizes = op.operands
    batch, summed = numbers["lhs_batch_dimensions"], numbers["lhs_contracting_dimensions"]
    if axis in batch:
        whole = _dot(op, numbers, (left.shape, right.shape))
        return lambda x, y, _: whole(x, y)
    free = other_axes(left.rank, batch, summed)
    group_axes = ragged["rhs_group_dimensions"]
    # The axes of the left side that the group sizes vary along, then the ragged one.
    inner = summed if axis in summed else free
    layout = (*(*batch, *inner[: inner.index(axis)])[: sizes.rank - 1], axis)
    product = _dot(op, numbers, (left.shape, tuple(1 if i in group_axes else n for i, n in enumerate(right.shape))))

    def spread(mask: Array, axes: tuple[int, ...], rank: int) -> Array:
        return mask.reshape(*mask.shape, *[1] * (rank - len(axes))).transpose(inverse((*axes, *other_axes(rank, axes))))

    def paired(left_axis: int) -> int:
        """The right side's axis for a batch or contracting axis of the left."""
        right_axes = (*numbers["rhs_batch_dimensions"], *numbers["rhs_contracting_dimensions"])
        return int(right_axes[(*batch, *summed).index(left_axis)])

    def run(x: Array, y: Array, counts: Array) -> Array:
        ends, position = np.cumsum(counts, -1, np.int64), np.arange(left.shape[axis])
        result, zero = np.zeros(op.result.shape, op.result.dtype), np.zeros((), x.dtype)
        for group in range(sizes.shape[-1]):
            end = ends[..., group, None]
            member = (position < end) & (position >= end - counts[..., group, None])
            if axis in summed:  # Both sides are masked, or an infinity in one group would make NaNs in the others.
                own = np.where(spread(member, tuple(map(paired, layout)), right.rank), y, np.zeros((), y.dtype))
                result[group] = product(np.where(spread(member, layout, left.rank), x, zero), own)
            elif member.any():
                part = product(x, y.take([group], group_axes[0])).reshape(result.shape)
                result_axes = tuple((*batch, *free).index(each) for each in layout)
                np.copyto(result, part, where=spread(member, result_axes, result.ndim))
        return result

    return run


def channels_last_orders(numbers: Mapping[str, Any]) -> tuple[tuple[int, ...], ...]:
    """The transposes that put the features last in a convolution's input, filter and output."""
    images, result = (
        (numbers[f"{s}_batch_dimension"], *numbers[f"{s}_spatial_dimensions"], numbers[f"{s}_feature_dimension"])
        for s in ("input", "output")
    )
    features = numbers["kernel_input_feature_dimension"], numbers["kernel_output_feature_dimension"]
    return images, (*numbers["kernel_spatial_dimensions"], *features), result


def convolution(op: Op) -> Kernel:
    """Copies each window into a row, and multiplies the rows by the filter, group by group."""
    numbers, dimensions = op.attrs["convolution_dimension_numbers"], op.attrs["window"]["dimensions"]
    feature_groups, batch_groups = op.attrs.get("feature_group_count") or 1, op.attrs.get("batch_group_count") or 1
    input_order, filter_order, output_order = channels_last_orders(numbers)
    if op.result.size == 0 or op.operands[1].size == 0:
        return lambda *_: np.zeros(op.result.shape, op.result.dtype)
    batch, *places, outputs = (op.result.shape[axis] for axis in output_order)
    *window, inputs, _ = (op.operands[1].shape[axis] for axis in filter_order)
    groups, terms = feature_groups * batch_groups, math.prod(window) * inputs
    edges = [(0, 0, 0), *map(window_edges, dimensions), (0, 0, 0)]
    flips = tuple(slice(None, None, -1 if each["window_reversal"] else 1) for each in dimensions)
    accumulator = _accumulator(op, terms)
    finish = _finisher(accumulator, op.result.dtype)
    chunk = max(1, max(_PATCH_ROWS_MIN, _PATCH_ELEMENTS // (groups * terms)) // math.prod(places))

    def run(x: Array, weights: Array) -> Any:
        x = np.ascontiguousarray(padded(x.astype(accumulator, copy=False).transpose(input_order), 0, edges))
        weights = weights.astype(accumulator, copy=False).transpose(filter_order)[flips]
        filters = _for_blas(weights.reshape(terms, groups, outputs // groups).transpose(1, 0, 2))
        example, *steps, feature = x.strides
        patches = strided(
            x,
            (groups, batch, *places, *window, inputs),
            (
                example * batch if batch_groups > 1 else feature * inputs,
                example,
                *(step * each["stride"] for step, each in zip(steps, dimensions, strict=True)),
                *(step * each["window_dilation"] for step, each in zip(steps, dimensions, strict=True)),
                feature,
            ),
        )
        result = np.empty((batch, *places, outputs), accumulator)
        for start in range(0, batch, chunk):
            rows = patches[:, start : start + chunk].reshape(groups, -1, terms)
            target = result[start : start + chunk].reshape(-1, groups, outputs // groups)
            target[...] = _matmul(rows, filters).transpose(1, 0, 2)
        if terms == 1:
            result += 0  # A sum starts from +0, so a lone product of -0 gives +0.
        return finish(result).transpose(inverse(output_order))

    return run
