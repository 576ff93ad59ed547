"""The shape rules of opcodes that move elements without computing with them."""

import math
from collections.abc import Sequence

from tpusim.devices.hlo.elements import kind
from tpusim.devices.hlo.shapes.rule import (
    S32,
    Given,
    ShapeError,
    bundle,
    common_shape,
    only_axis,
    other_sizes,
    permuted,
    require,
    require_equal,
    require_kind,
    require_one_each,
    require_signature,
    scalar,
    sizes,
)
from tpusim.devices.hlo.types import MAX_ELEMENTS, ArrayType, Type


def broadcast(op: Given, x: ArrayType) -> Type:
    result, axes = op.array, op.attrs["dimensions"]
    require(min(result.shape, default=0) >= 0, "the shape {} has a negative size", result.shape)
    if axes or x.shape:  # Most are of a scalar, which fits any shape.
        fits = len(axes) == x.rank and all(a in (1, b) for a, b in zip(x.shape, sizes(result, axes), strict=True))
        require(fits, "cannot broadcast {} to {}", x, result.shape)
    return result if result.dtype == x.dtype else ArrayType(x.dtype, result.shape)


def reshape(op: Given, x: ArrayType, *_: ArrayType) -> Type:
    result, size = op.array, x.size
    fits = result.size == size and min(result.shape, default=0) >= 0
    require(fits, "cannot reshape {}, which has {} elements, to {}", x, size, result.shape)
    return result if result.dtype == x.dtype else ArrayType(x.dtype, result.shape)


def transpose(op: Given, x: ArrayType) -> Type:
    return ArrayType(x.dtype, permuted(x, op.attrs["dimensions"]))


def reverse(op: Given, x: ArrayType) -> Type:
    sizes(x, op.attrs["dimensions"])
    return x


def iota(op: Given) -> Type:
    only_axis(op, op.array)
    return op.stated


def get_dimension_size(op: Given, x: ArrayType) -> Type:
    only_axis(op, x)
    return S32


def set_dimension_size(op: Given, x: ArrayType, size: ArrayType) -> Type:
    only_axis(op, x)
    _require_index(size)
    return x


def concatenate(op: Given, first: ArrayType, *others: ArrayType) -> Type:
    axis = only_axis(op, first)
    before, length, after = first.shape[:axis], first.shape[axis], first.shape[axis + 1 :]
    for part in others:
        fits = part.dtype == first.dtype and axis < part.rank and part.shape == (*before, part.shape[axis], *after)
        require(fits, "cannot join {} and {}, which may differ only along axis {}", first, part, axis)
        length += part.shape[axis]
    return ArrayType(first.dtype, (*before, length, *after))


def static_slice(op: Given, x: ArrayType) -> Type:
    slices, shape = op.attrs["slice_dimensions"], []
    require_one_each("ranges", slices, x)
    for each, size in zip(slices, x.shape, strict=True):
        if not 0 <= each["start"] <= each["limit"] <= size:
            raise ShapeError(f"the slice [{', '.join('{start}:{limit}'.format(**s) for s in slices)}] is outside {x}")
        require(each["stride"] > 0, "a stride must be positive, not {}", each["stride"])
        shape.append(len(range(each["start"], each["limit"], each["stride"])))
    return ArrayType(x.dtype, tuple(shape))


def _require_index(x: ArrayType) -> None:
    require(not x.shape and kind(x.dtype) in "iu", "expected an integer scalar, not {}", x)


def _window_in(x: ArrayType, shape: Sequence[int]) -> ArrayType:
    fits = len(shape) == x.rank and all(0 <= size <= limit for size, limit in zip(shape, x.shape, strict=True))
    require(fits, "a slice of shape {} does not fit in {}", shape, x)
    return ArrayType(x.dtype, tuple(shape))


def _require_starts(x: ArrayType, starts: Sequence[ArrayType]) -> None:
    require_one_each("start indices", starts, x)
    for start in starts:
        _require_index(start)


def dynamic_slice(op: Given, x: ArrayType, *starts: ArrayType) -> Type:
    _require_starts(x, starts)
    return _window_in(x, op.attrs["dynamic_slice_sizes"])


def dynamic_update_slice(_: Given, x: ArrayType, update: ArrayType, *starts: ArrayType) -> Type:
    require_equal("the update", update, _window_in(x, update.shape))
    _require_starts(x, starts)
    return x


def padded_size(size: int, low: int, high: int, interior: int) -> int:
    return low + high + size + max(0, size - 1) * interior


def pad(op: Given, x: ArrayType, value: ArrayType) -> Type:
    config = op.attrs["padding_config"]["dimensions"]
    widths = [(each["edge_padding_low"], each["edge_padding_high"], each["interior_padding"]) for each in config]
    require_equal("the padding value", value, scalar(x))
    require_one_each("paddings", widths, x)
    require(all(between >= 0 for _, _, between in widths), "interior padding must not be negative, as in {}", widths)
    shape = tuple(padded_size(size, *each) for size, each in zip(x.shape, widths, strict=True))
    require(
        all(0 <= size <= MAX_ELEMENTS for size in shape), "padded sizes must be 0 to {}, not {}", MAX_ELEMENTS, shape
    )
    return ArrayType(x.dtype, shape)


def _index_batch(
    x: ArrayType,
    indices: ArrayType,
    vector_axis: int,
    indexed: Sequence[int],
    own: Sequence[int],
    theirs: Sequence[int],
) -> tuple[int, ...]:
    """The shape of the indices without their vector axis. `own` and `theirs` are the batching axes of the two."""
    sizes(x, (*indexed, *own))
    require_kind(indices, "iu")
    require(vector_axis not in theirs, "the batching axes {} must not have the vector axis {}", theirs, vector_axis)
    require_equal("the batching sizes of the indices", sizes(indices, theirs), sizes(x, own))
    vectors = ArrayType(indices.dtype, (*indices.shape, 1)) if vector_axis == indices.rank else indices
    require_equal("the length of an index", sizes(vectors, [vector_axis])[0], len(indexed))
    return other_sizes(vectors, [vector_axis])


def gather(op: Given, x: ArrayType, indices: ArrayType) -> Type:
    numbers, window = op.attrs["gather_dimension_numbers"], _window_in(x, op.attrs["gather_slice_sizes"])
    paired = numbers["operand_batching_dims"], numbers["start_indices_batching_dims"]
    batch = _index_batch(x, indices, numbers["index_vector_dim"], numbers["start_index_map"], *paired)
    dropped, offsets = (*numbers["collapsed_slice_dims"], *paired[0]), numbers["offset_dims"]
    collapses = math.prod(sizes(window, dropped)) == 1 or x.size == 0
    require(collapses, "the axes {} of the slice {} must have size 1 to be dropped", dropped, window)
    kept = other_sizes(window, dropped)
    rank = len(batch) + len(kept)
    others = [axis for axis in range(rank) if axis not in offsets]
    fits = len(offsets) == len(kept) and len(others) == len(batch)
    require(fits, "its offset_dims must be {} distinct axes below {}, not {}", len(kept), rank, offsets)
    placed = dict(zip((*offsets, *others), (*kept, *batch), strict=True))
    return ArrayType(x.dtype, tuple(placed[axis] for axis in range(rank)))


def scatter(op: Given, *operands: ArrayType) -> Type:
    count, numbers = len(operands) // 2, op.attrs["scatter_dimension_numbers"]
    arrays, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    common_shape(arrays)
    scalars = tuple(map(scalar, arrays))
    require_equal("the elements of the updates", tuple(map(scalar, updates)), scalars)
    common_shape(updates)
    require_signature(op.called[0], scalars * 2, bundle(scalars))
    x, axes = arrays[0], numbers["update_window_dims"]
    paired = numbers["input_batching_dims"], numbers["scatter_indices_batching_dims"]
    batch = _index_batch(x, indices, numbers["index_vector_dim"], numbers["scatter_dims_to_operand_dims"], *paired)
    room = ArrayType(x.dtype, other_sizes(x, (*numbers["inserted_window_dims"], *paired[0])))
    _window_in(room, sizes(updates[0], axes))
    require_equal("the sizes of the updates outside their window", other_sizes(updates[0], axes), batch)
    return bundle(arrays)
